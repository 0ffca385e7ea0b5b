"""Starting all replicas again, from the last checkpoint and under a smaller plan, when one runs out of memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dualtrain.backends.eager.restarting import Restarts, can_restart, earlier_shortages, is_launched
from dualtrain.backends.protocol import Backend, Launcher
from dualtrain.console import warn
from dualtrain.errors import RunError, Shortage
from dualtrain.system.heap import release_memory
from dualtrain.training.job import Job

_AGAIN = "Starting again from the last checkpoint, with a smaller plan."
Work = Callable[[Backend], dict[str, Any]]


def launch_until_it_fits(launcher: Launcher, work: Work, jobs: list[Job], started: float) -> dict[str, Any]:
    """`work` trains the `jobs`. Each plan is smaller than the one before, so this ends."""
    shortages = earlier_shortages()
    while True:
        for job in jobs:
            job.shortages.update(shortages)
        try:
            return launcher.launch(partial(_as_a_launched_rank, work, started) if is_launched() else work)
        except Shortage as shortage:
            warn(f"{shortage} {_AGAIN}")
            shortages[shortage.phase] = shortage.tensor_bytes
        release_memory()


def _as_a_launched_rank(work: Work, started: float, backend: Backend) -> dict[str, Any]:
    """Under torchrun or accelerate, no process of ours is above the ranks."""
    if backend.replicas == 1:
        return work(backend)
    with Restarts(started) as restarts:
        try:
            return work(backend)
        except Shortage as shortage:
            if not can_restart():
                raise RunError(
                    f"{shortage} Run it again with a lower hardware.memory. `dualtrain train` would do so by itself."
                ) from shortage
            warn(f"{shortage} {_AGAIN}")
            restarts.call_for(shortage.phase, shortage.tensor_bytes)
