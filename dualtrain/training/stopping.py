"""Why a run ends early. Each replica votes, and the votes travel with the step's one reduction."""

import time
from collections.abc import Callable, Sequence
from enum import Enum

from dualtrain.host.budget import SHED_AT, STOP_AT
from dualtrain.host.watch import HostWatch

_EXIT_SECONDS = 5.0
ADVICE = {
    "signal": "To go on, run the same command again.",
    "time_limit": "To go on, run the same command again.",
    "stop_at_step": "To go on, raise run.stop_at_step or set it to null.",
    "host_memory": "Host RAM was nearly full. To go on, free some or raise hardware.host_memory, and run again.",
}
"""By the reason for a stop."""


class Vote(Enum):
    SIGNAL = "signal"
    TIME_LIMIT = "time_limit"
    HOST_MEMORY = "host_memory"
    SHED = "shed"
    """Not a stop: give up the prefetch."""


def cast(counts: Sequence[float]) -> list[Vote]:
    """The votes that any replica cast, from their sums."""
    return [vote for vote, count in zip(Vote, counts, strict=True) if count > 0]


class Limits:
    def __init__(
        self,
        deadline: float | None,
        interrupted: Callable[[], bool],
        watch: HostWatch,
        save_seconds: Callable[[], float],
    ) -> None:
        self._deadline, self._interrupted, self._watch = deadline, interrupted, watch
        self._save_seconds = save_seconds
        self._last_heard = time.time()
        self._longest_gap = 0.0
        self._gaps = 0
        self._shed_at: float | None = None
        self.reason: str | None = None
        """Set, on all replicas at once, when the run must stop."""

    def ballot(self) -> list[float]:
        # Going on means one more gap until votes are heard. Then a write under way ends, and ours follows.
        reserve = 2 * self._longest_gap + 2 * self._save_seconds() + _EXIT_SECONDS
        shedding_failed = self._shed_at is not None and self._watch.sampled_at > self._shed_at
        votes = {
            Vote.SIGNAL: self._interrupted(),
            Vote.TIME_LIMIT: self._deadline is not None and time.time() + reserve > self._deadline,
            Vote.HOST_MEMORY: shedding_failed and self._watch.pressure >= STOP_AT,
            Vote.SHED: self._shed_at is None and self._watch.pressure >= SHED_AT,
        }
        return [float(votes[vote]) for vote in Vote]

    def hear(self, votes: Sequence[Vote]) -> bool:
        """Take in the summed votes. True if the prefetch is to be given up now."""
        now = time.time()
        self._gaps += 1
        gap, self._last_heard = now - self._last_heard, now
        # The first two gaps end before step 1 and after it. That one includes compiling, which does not come again.
        self._longest_gap = gap if self._gaps <= 3 else max(gap, self._longest_gap)
        self.reason = self.reason or next((vote.value for vote in votes if vote is not Vote.SHED), None)
        if Vote.SHED not in votes or self._shed_at is not None:
            return False
        self._shed_at = now
        return True
