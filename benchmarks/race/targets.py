"""How many times as fast as its rivals dualtrain aims to be on a GPU, and how it did."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.race.contestants import PEERS
from benchmarks.race.heat import Heat, Result
from benchmarks.race.workloads import WORKLOADS

_CORES, _MEMORY_BYTES = 4, 4_700_000_000


@dataclass(frozen=True)
class Target:
    ratio: float
    title: str
    rivals: tuple[str, ...]
    """The fastest of them counts."""


def targets_of(workload: str, memory_bytes: int) -> list[Target]:
    if workload == "b2-1024" and memory_bytes:
        return [Target(2, "timm's checkpointing", ("timm",))]
    if workload == "b2-1024":
        compiled_peers = tuple(f"{peer}-compiled" for peer in PEERS)
        return [Target(2, "the bare eager step", ("eager",)), Target(1.2, "the fastest compiled peer", compiled_peers)]
    return [] if memory_bytes or WORKLOADS[workload].is_job else [Target(1.3, "the bare eager step", ("eager",))]


def verdicts(workload: str, heat: Heat, results: dict[str, list[Result]], limit: float | None) -> Iterator[str]:
    speeds = {
        name: statistics.median(turn.images_per_second for turn in turns) for name, turns in results.items() if turns
    }
    if "dualtrain" in speeds and limit is not None:
        yield f"dualtrain reaches {speeds['dualtrain'] / limit:.0%} of the limit."
    targets = targets_of(workload, heat.memory_bytes)
    yield from (_verdict(target, speeds) for target in targets)
    as_meant = heat.workload == WORKLOADS[workload] and heat.memory_bytes in (0, _MEMORY_BYTES)
    if targets and not (as_meant and heat.device == "cuda" and heat.cores == _CORES):
        memory = " within 4.7 GB" * bool(heat.memory_bytes)
        yield f"This race does not decide them: the targets are for {workload} on a GPU{memory} with {_CORES} cores."


def _verdict(target: Target, speeds: dict[str, float]) -> str:
    raced = [name for name in target.rivals if name in speeds]
    if not raced or "dualtrain" not in speeds:
        return f"Against {target.title}: unmeasured, target {target.ratio:g}."
    fastest = max(raced, key=speeds.__getitem__)
    ratio, absent = speeds["dualtrain"] / speeds[fastest], [name for name in target.rivals if name not in speeds]
    outcome = "missed" if ratio < target.ratio else f"met, but without {', '.join(absent)}" if absent else "met"
    return f"Against {target.title} ({fastest}): {ratio:.2f} times, target {target.ratio:g}, {outcome}."
