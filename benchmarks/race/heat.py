"""What one run of one contestant is given, and how it is measured."""

import csv
import json
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.race.processes import Failed, run
from benchmarks.race.workloads import Workload

_WARM_STEPS = 3
_WAYS = ("compiled", "graphed", "autotuned")


@dataclass(frozen=True)
class Heat:
    workload: Workload
    data: str
    out: str
    device: str
    precision: str
    cores: int
    seed: int = 0
    compile: bool = False
    memory_bytes: int = 0
    """On a GPU, or 0 for no limit. Under one, the peers recompute every block."""
    cache: str = ""
    """For compiled code, plans and the trial's verdict. Turns share it, and so do later races."""
    overrides: tuple[str, ...] = ()
    """Of dualtrain's recipe."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Heat":
        fields = json.loads(text)
        return cls(**fields | {"workload": Workload(**fields["workload"]), "overrides": tuple(fields["overrides"])})


@dataclass(frozen=True)
class Result:
    images_per_second: float
    first_step_seconds: float
    seconds: float
    device_gb: float | None = None
    host_gb: float | None = None
    accuracy: float | None = None
    ways: str | None = None
    """The speed-ups in dualtrain's plan."""
    verdicts: tuple[str, ...] = ()
    """What its trial found of each."""


def measure(heat: Heat, commands: list[list[str]], deadline: float = math.inf) -> Result:
    """Each command is a module or script with its arguments. The last one trains."""
    out, workload = Path(heat.out), heat.workload
    *preparing, training = commands
    started = time.time()
    host_bytes = max([run(each, out / "log.txt", heat.cache, deadline) for each in (*preparing, timed(heat, training))])
    seconds, clock = time.time() - started, read_clock(heat)
    stamps = clock["steps"]
    if len(stamps) != workload.steps * workload.epochs:
        raise Failed(f"it took {len(stamps)} steps, not {workload.steps * workload.epochs}")
    # Between epochs lie validation and checkpoints, which count in the whole run alone.
    gaps = [stamps[step] - stamps[step - 1] for step in range(_WARM_STEPS, len(stamps)) if step % workload.steps]
    speed = workload.batch * len(gaps) / sum(gaps)
    summary = _read(out / "run/summary.json")
    # dualtrain restarts the allocator's count of its peak, so its own figure may be the higher one.
    device_gb = clock["device_bytes"] and max(clock["device_bytes"], summary.get("peak_device_bytes") or 0) / 1e9
    accuracy = _accuracy(out, summary) if workload.is_job else None
    plan = speedups_taken(out / "run"), trial_verdicts(out / "run")
    return Result(speed, stamps[0] - started, seconds, device_gb, host_bytes / 1e9, accuracy, *plan)


def timed(heat: Heat, command: list[str]) -> list[str]:
    return ["benchmarks.race.stopwatch", str(Path(heat.out, "clock.json")), str(heat.memory_bytes), *command]


def read_clock(heat: Heat) -> dict[str, Any]:
    return json.loads(Path(heat.out, "clock.json").read_text())


def speedups_taken(run_folder: Path) -> str | None:
    if not (stages := _read(run_folder / "plan.json").get("stages")):
        return None
    return ", ".join(way for way in _WAYS if any(stage.get(way) for stage in stages)) or "plain"


def trial_verdicts(run_folder: Path) -> tuple[str, ...]:
    lines = []
    for trial in filter(None, (stage.get("trial") for stage in _read(run_folder / "plan.json").get("stages", []))):
        lines.append(f"In the trial a plain pass took {1000 * trial['plain_seconds']:.1f} ms.")
        for way, verdict in trial["ways"].items():
            finding = verdict["fault"] or f"a pass took {1000 * verdict['seconds']:.1f} ms"
            lines.append(f"It {'took' if verdict['taken'] else 'dropped'} {way}: {finding}.")
    return tuple(lines)


def _accuracy(out: Path, summary: dict[str, Any]) -> float | None:
    if summary:
        return summary["metrics"]["accuracy"]
    if not (out / "run/summary.csv").exists():
        return None
    with (out / "run/summary.csv").open() as file:
        return float(list(csv.DictReader(file))[-1]["eval_top1"]) / 100


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}
