"""What one run of one contestant is given, and how it is measured."""

import csv
import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks.race.workloads import Workload

_WARM_STEPS = 3
_MEMORY_EVERY_SECONDS = 2.0


@dataclass(frozen=True)
class Heat:
    workload: Workload
    data: str
    out: str
    device: str
    precision: str
    cores: int
    seed: int
    compile: bool
    memory_bytes: int
    """On a GPU, or 0 for no limit. Under one, the peers recompute every block."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Heat":
        fields = json.loads(text)
        return cls(**fields | {"workload": Workload(**fields["workload"])})


@dataclass(frozen=True)
class Result:
    images_per_second: float
    first_step_seconds: float
    seconds: float
    device_gb: float | None
    host_gb: float
    accuracy: float | None


class Failed(Exception):
    pass


def measure(heat: Heat, commands: list[list[str]]) -> Result:
    """Each command is a module or script with its arguments. The last one trains."""
    out, workload = Path(heat.out), heat.workload
    *preparing, training = commands
    timed = ["benchmarks.race.stopwatch", str(out / "clock.json"), str(heat.memory_bytes), *training]
    started = time.time()
    host_bytes = max([_run(command, out / "log.txt") for command in (*preparing, timed)])
    seconds, clock = time.time() - started, json.loads((out / "clock.json").read_text())
    stamps = clock["steps"]
    if len(stamps) != workload.steps * workload.epochs:
        raise Failed(f"it took {len(stamps)} steps, not {workload.steps * workload.epochs}")
    # Between epochs lie validation and checkpoints, which count in the whole run alone.
    gaps = [stamps[step] - stamps[step - 1] for step in range(_WARM_STEPS, len(stamps)) if step % workload.steps]
    device_gb = clock["device_bytes"] and clock["device_bytes"] / 1e9
    accuracy = _accuracy(out) if workload.is_job else None
    speed = workload.batch * len(gaps) / sum(gaps)
    return Result(speed, stamps[0] - started, seconds, device_gb, host_bytes / 1e9, accuracy)


def _run(command: list[str], log: Path) -> int:
    """Returns the highest PSS of its processes."""
    peak = 0
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=output, stderr=subprocess.STDOUT)
        root = psutil.Process(process.pid)
        while process.returncode is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in (root, *root.children(recursive=True))))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_MEMORY_EVERY_SECONDS)
    if process.returncode:
        raise Failed(log.read_text()[-1500:])
    return peak


def _accuracy(out: Path) -> float | None:
    if (out / "run/summary.json").exists():
        return json.loads((out / "run/summary.json").read_text())["metrics"]["accuracy"]
    if not (out / "run/summary.csv").exists():
        return None
    with (out / "run/summary.csv").open() as file:
        return float(list(csv.DictReader(file))[-1]["eval_top1"]) / 100
