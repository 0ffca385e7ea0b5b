"""Where `run.time_limit` counts from, and when it ends. A notebook's quota has run since its kernel started."""

import os
import time
from contextlib import suppress

import psutil

from dualtrain.console import speaks_for_all
from dualtrain.system.notebooks import in_notebook
from dualtrain.system.slurm import job_end
from dualtrain.units import parse_seconds


def call_start() -> float:
    """The time from which `dualtrain.train` counts: now, unless this is a notebook."""
    return _kernel_start() or time.time()


def command_start() -> float:
    """The time at which the command or its launcher was started, unless a notebook's cell started that."""
    process = psutil.Process()
    launcher = process.parent() if "TORCHELASTIC_RUN_ID" in os.environ else None
    return _kernel_start() or (launcher or process).create_time()


def deadline(started: float, time_limit: str | None) -> float | None:
    """When a run must have ended: at its `time_limit` or with its Slurm job, whichever comes first."""
    ends = [] if time_limit is None else [started + parse_seconds(time_limit)]
    if speaks_for_all() and (end := job_end()) is not None:  # One rank's deadline stops all, so only one asks Slurm.
        ends.append(end)
    return min(ends, default=None)


def _kernel_start() -> float | None:
    process = psutil.Process()
    if in_notebook():
        return process.create_time()
    for ancestor in process.parents():
        with suppress(psutil.Error):
            if {"ipykernel", "ipykernel_launcher", "colab_kernel_launcher"} & set(ancestor.cmdline()[1:4]):
                return ancestor.create_time()
    return None
