"""A contestant's command in a process of its own, which ends by a deadline."""

import math
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

_MEMORY_EVERY_SECONDS = 2.0


class Failed(Exception):
    pass


class OutOfTime(Exception):
    """With the end of the output, if the command was started."""


def deadline_after(budget_seconds: float | None) -> float:
    """A `time.time()`, counted from this process's start."""
    return math.inf if budget_seconds is None else psutil.Process().create_time() + budget_seconds


def run(command: list[str], log: Path, cache: str, deadline: float = math.inf) -> int:
    """Runs a module with its arguments, and keeps its compiled code in `cache`. Returns its processes' highest PSS."""
    if time.time() >= deadline:
        raise OutOfTime
    peak, variables = 0, os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(Path(cache, "inductor"))}
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=output, stderr=output, env=variables)
        root = psutil.Process(process.pid)
        try:
            while process.poll() is None:
                if time.time() >= deadline:
                    raise OutOfTime(log.read_text(errors="replace")[-600:].strip() or "nothing")
                with suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_full_info().pss for each in _family(root)))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(_MEMORY_EVERY_SECONDS, deadline - time.time()))
        finally:
            if process.returncode is None:
                _kill_family(root)
                process.wait()
    if process.returncode:
        raise Failed(log.read_text(errors="replace")[-1500:])
    return peak


def _family(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def _kill_family(root: psutil.Process) -> None:
    """Loaders, compilers and trials run in children, which would otherwise slow the next contestant down."""
    for each in _family(root):
        with suppress(psutil.NoSuchProcess):
            each.kill()
