"""Why a run ends early. Each replica raises its own flags, and they are summed in the step's one reduction."""

import math
import time
from collections.abc import Callable, Sequence
from enum import Enum

from dualtrain.system.host_budget import SHED_AT, STOP_AT
from dualtrain.system.host_watch import HostWatch

_EXIT_SECONDS = 5.0
ADVICE = {
    "signal": "To go on, run the same command again.",
    "time_limit": "To go on, run the same command again.",
    "stop_at_step": "To go on, raise run.stop_at_step or set it to null.",
    "host_memory": "Host RAM was nearly full. To go on, free some or raise hardware.host_memory, and run again.",
}
"""By the reason for a stop."""
ENDS_THE_COMMAND = ("signal", "time_limit", "host_memory")
"""The reasons after which no further run begins."""
OTHER_TASKS = "other_tasks"
"""The reason of a task of a job array that has done its share, while others have not."""


class Flag(Enum):
    SIGNAL = "signal"
    TIME_LIMIT = "time_limit"
    HOST_MEMORY = "host_memory"
    SHED = "shed"
    """Not a stop: give up the prefetch."""


class StopFlags:
    def __init__(
        self,
        deadline: float | None,
        interrupted: Callable[[], bool],
        watch: HostWatch,
        save_seconds: Callable[[], float],
    ) -> None:
        self._deadline, self._interrupted, self._watch = deadline, interrupted, watch
        self._save_seconds = save_seconds
        self._last_read = time.time()
        self._longest_gap = 0.0
        self._gaps = 0
        self._shed_at: float | None = None
        self.reason: str | None = None
        """Set, on all replicas at once, when the run must stop."""

    @property
    def seconds_left(self) -> float:
        return math.inf if self._deadline is None else self._deadline - time.time()

    def own(self) -> list[float]:
        """This replica's, as a 0 or 1 for each `Flag`."""
        # Going on means one more gap until flags are read. Then a write under way ends, and ours follows.
        reserve = 2 * self._longest_gap + 2 * self._save_seconds() + _EXIT_SECONDS
        shedding_failed = self._shed_at is not None and self._watch.sampled_at > self._shed_at
        flags = {
            Flag.SIGNAL: self._interrupted(),
            Flag.TIME_LIMIT: self._deadline is not None and time.time() + reserve > self._deadline,
            Flag.HOST_MEMORY: shedding_failed and self._watch.pressure >= STOP_AT,
            Flag.SHED: self._shed_at is None and self._watch.pressure >= SHED_AT,
        }
        return [float(flags[flag]) for flag in Flag]

    def read(self, sums: Sequence[float]) -> bool:
        """Take in all replicas' flags. True if the prefetch is to be given up now."""
        raised = [flag for flag, count in zip(Flag, sums, strict=True) if count > 0]
        now = time.time()
        self._gaps += 1
        gap, self._last_read = now - self._last_read, now
        # The first two gaps end before step 1 and after it. That one includes compiling, which does not come again.
        self._longest_gap = gap if self._gaps <= 3 else max(gap, self._longest_gap)
        self.reason = self.reason or next((flag.value for flag in raised if flag is not Flag.SHED), None)
        if Flag.SHED not in raised or self._shed_at is not None:
            return False
        self._shed_at = now
        return True
