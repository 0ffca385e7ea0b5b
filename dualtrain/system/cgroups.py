"""The limits that control groups, of version 1 or 2, set on this process."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

LANES = "DUALTRAIN_LANES"


@dataclass(frozen=True)
class MemoryLimit:
    bytes: int
    held_bytes: int
    """What the group's processes hold and the kernel can't reclaim, so without the page cache."""


@dataclass(frozen=True)
class Cgroups:
    """A process's groups and those above them. What is absent or unreadable sets no limit."""

    membership: Path = Path("/proc/self/cgroup")
    mount: Path = Path("/sys/fs/cgroup")

    def memory_limits(self) -> Iterator[MemoryLimit]:
        for controller, name, held in (
            ("", "memory.max", ("anon", "shmem")),
            ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
        ):
            for folder in self._folders(controller):
                if (limit := _read(folder / name).strip()).isdecimal() and int(limit):
                    counts = dict(line.partition(" ")[::2] for line in _read(folder / "memory.stat").splitlines())
                    yield MemoryLimit(int(limit), sum(int(counts.get(kind, 0)) for kind in held))

    def core_limits(self) -> Iterator[int]:
        texts = [_read(folder / "cpu.max") for folder in self._folders("")]
        for folder in self._folders("cpu"):
            texts.append(f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}")
        for words in map(str.split, texts):
            if len(words) == 2 and words[0].isdecimal():
                yield -(-int(words[0]) // int(words[1]))

    def _folders(self, controller: str) -> Iterator[Path]:
        """Version 2 names no controller. A container may see its own group mounted as the root."""
        for line in _read(self.membership).splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                below = Path(group.lstrip("/"))
                yield from (self.mount / controllers / folder for folder in (below, *below.parents))


def lanes() -> int:
    """How many runs share this host's cores and RAM, because they train side by side."""
    return int(os.environ.get(LANES, 1))


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(allowed: set[int] | None = None) -> int:
    """This run's share of the `allowed` cores, which are by default those of this process."""
    return max(1, min([len(allowed or allowed_cores()), *Cgroups().core_limits()]) // lanes())


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
