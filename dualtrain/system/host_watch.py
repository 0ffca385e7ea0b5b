"""How much host RAM a machine's replicas hold, and how near that is to a limit."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

from dualtrain.system.cgroups import Cgroups
from dualtrain.system.host_budget import SHED_AT

_WATCH_SECONDS = 1.0
_RECOUNT_SECONDS, _RECOUNT_SHARE = 15.0, 0.02
"""Counting PSS walks every page, for about 20 ms a GB. So it waits this long, or until RSS moves this much."""


def resident_bytes(pids: Sequence[int]) -> int:
    """PSS, which counts a page that the processes share once."""
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            info = psutil.Process(pid).memory_full_info()
            total += getattr(info, "pss", info.rss)
    return total


def _mapped_bytes(pids: Sequence[int]) -> int:
    """RSS, which the kernel keeps a count of."""
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def machine_pressure() -> float:
    """The share of the nearest limit that anything here holds and the kernel can't reclaim."""
    shares = [limit.held_bytes / limit.bytes for limit in Cgroups().memory_limits()]
    return max([psutil.virtual_memory().percent / 100, *shares])


class HostWatch:
    """Samples a machine's replica processes in the background, so that the step never waits for it."""

    def __init__(self, pids: Sequence[int], budget_bytes: int) -> None:
        self._pids, self._budget_bytes = pids, budget_bytes
        self.peak_bytes, self.pressure, self.sampled_at = 0, 0.0, 0.0
        self._counted = (0.0, 0, 0)
        """When, RSS and PSS."""

    def sample(self) -> None:
        now, mapped, (then, mapped_then, used) = time.time(), _mapped_bytes(self._pids), self._counted
        near_limit = self.pressure >= SHED_AT - 2 * _RECOUNT_SHARE
        if near_limit or now - then >= _RECOUNT_SECONDS or abs(mapped - mapped_then) > _RECOUNT_SHARE * used:
            used = resident_bytes(self._pids)
            self._counted = (now, mapped, used)
        self.peak_bytes = max(self.peak_bytes, used)
        self.pressure = max(used / self._budget_bytes, machine_pressure())
        self.sampled_at = now

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_WATCH_SECONDS):
                self.sample()

        if self._pids:
            self.sample()
            threading.Thread(target=watch, name="dualtrain-host-watch", daemon=True).start()
        try:
            yield
        finally:
            done.set()
