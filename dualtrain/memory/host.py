"""The host RAM policy: a budget for all replicas of a machine, and what keeps a run inside it."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware
from dualtrain.units import format_bytes, parse_bytes

SHED_AT, STOP_AT = 0.85, 0.95
"""Shares of the budget at which a run gives up its prefetch, and at which it saves and stops."""
_WATCH_SECONDS = 2.0
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _cgroup_files(name: str, controller: str) -> Iterator[Path]:
    """A control file in this process's cgroup and in each one above it. Version 2 names no controller."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                for folder in (Path(group), *Path(group).parents):
                    path = _CGROUP_ROOT / controllers / folder.relative_to("/") / name
                    if path.is_file():
                        yield path


def _memory_limits() -> Iterator[tuple[int, Path]]:
    for path in (*_cgroup_files("memory.max", ""), *_cgroup_files("memory.limit_in_bytes", "memory")):
        limit = path.read_text().strip()
        if limit.isdecimal():
            yield int(limit), path.parent


def host_limit_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def host_budget_bytes(hardware: Hardware) -> int:
    return host_limit_bytes() if hardware.host_memory == "auto" else parse_bytes(hardware.host_memory)


def machine_pressure() -> float:
    """The share of the nearest limit that anything here holds and the kernel can't reclaim."""
    shares = [psutil.virtual_memory().percent / 100]
    for limit, folder in _memory_limits():
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        names = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")
        shares.append(sum(int(counts.get(name, 0)) for name in names) / limit)
    return max(shares)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [path.read_text().split() for path in _cgroup_files("cpu.max", "")]
    for path in _cgroup_files("cpu.cfs_quota_us", "cpu"):
        quotas.append([path.read_text().strip(), path.with_name("cpu.cfs_period_us").read_text()])
    return min([cores, *(-(-int(quota) // int(period)) for quota, period in quotas if quota.isdecimal())])


def resident_bytes(pids: Sequence[int]) -> int:
    """PSS, which counts a page that the processes share once."""
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            info = psutil.Process(pid).memory_full_info()
            total += getattr(info, "pss", info.rss)
    return total


@dataclass(frozen=True)
class LoaderPlan:
    workers: int
    prefetch: int
    host_bytes: int
    """For all replicas of the machine."""


def plan_loader(
    hardware: Hardware,
    *,
    replicas: int,
    micro_batch: int,
    accumulation: int,
    image_bytes: int,
    taken_bytes: int,
) -> LoaderPlan:
    """Workers and prefetch for each of a machine's `replicas`, in the budget beyond `taken_bytes`."""
    budget = host_budget_bytes(hardware)

    def plan(workers: int, prefetch: int) -> LoaderPlan:
        # Beside those decoded ahead: the batch in use and the one on its way. Pinned blocks round up to
        # a power of two, and a worker holds an image in both of its forms.
        batch_bytes = 2 ** (micro_batch * image_bytes - 1).bit_length()
        return LoaderPlan(workers, prefetch, replicas * ((prefetch + 2) * batch_bytes + 2 * workers * image_bytes))

    workers = min(16, max(1, usable_cores() // replicas)) if hardware.workers == "auto" else hardware.workers
    prefetch = max(2, min(accumulation, 8), -(-2 * workers // micro_batch))
    room = (SHED_AT * budget - taken_bytes) / 2  # The other half is for compilers and checkpoints.
    while plan(workers, prefetch).host_bytes > room and prefetch > 1:
        prefetch -= 1
    if hardware.workers == "auto":
        workers = min(workers, (prefetch + 1) * micro_batch)
    chosen = plan(workers, prefetch)
    if taken_bytes + chosen.host_bytes > STOP_AT * budget:
        raise UserError(
            f"{replicas} replica(s) need {format_bytes(taken_bytes)} of host RAM and {format_bytes(chosen.host_bytes)} "
            f"more for loading, which does not fit {STOP_AT:.0%} of {format_bytes(budget)}. Raise "
            "hardware.host_memory or the container's limit, or pack the images smaller."
        )
    return chosen


class HostWatch:
    """Samples a machine's replica processes in the background, so that the step never waits for it."""

    def __init__(self, pids: Sequence[int], budget_bytes: int) -> None:
        self._pids, self._budget_bytes = pids, budget_bytes
        self.peak_bytes, self.pressure, self.sampled_at = 0, 0.0, 0.0

    def sample(self) -> None:
        now, used = time.time(), resident_bytes(self._pids)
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


@contextmanager
def settled_heap() -> Iterator[None]:
    """Keep set-up's million objects out of later collections, each of which would stall one replica."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_memory() -> None:
    """Collect garbage and hand freed pages back to the system, which glibc otherwise keeps per thread."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
