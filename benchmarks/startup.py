"""How long dualtrain takes to start, against its targets. Exits with 1 if a median misses one.

    python -m benchmarks.startup CLOTHING

It times the refusal of a mistyped key, the first line, and the first optimizer step beside the notebook loop's, from
each process's start. Turns are interleaved. Packing and a first turn, which warms the caches, are left out.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from benchmarks.race import contestants
from benchmarks.race.heat import Heat, read_clock, timed
from benchmarks.race.machine import Machine
from benchmarks.race.processes import Failed, run
from benchmarks.race.table import spread
from benchmarks.race.workloads import WORKLOADS, draw_images, link_photos

REFUSAL_SECONDS, FIRST_LINE_SECONDS, LAG_SECONDS = 1.0, 1.0, 2.0
_COMMANDS = {
    "train": [],
    "plan": [],
    "find-lr": [],
    "probe": ["--features", "features.parquet", "--out", "predictions.csv"],
    "inspect": [],
}


def refusal_seconds(command: list[str]) -> float:
    started = time.perf_counter()
    result = subprocess.run([*command, "train.epoch=3"], capture_output=True, text=True)
    if result.returncode != 2 or "unknown key train.epoch" not in result.stderr:
        raise Failed(f"{' '.join(command)} did not refuse the key: {result.stderr[-1500:]}")
    return time.perf_counter() - started


def first_line_seconds(command: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        line = next((line for line in process.stderr if not line.startswith("Warning: ")), "")
        seconds = time.perf_counter() - started
        process.kill()
    if not line.startswith("Loading"):
        raise Failed(f"{' '.join(command)} began with {line!r}")
    return seconds


def first_step_seconds(heat: Heat, command: list[str]) -> tuple[float, float]:
    """On the wall's clock, and on the CPU's."""
    shutil.rmtree(Path(heat.out, "run"), ignore_errors=True)
    started = time.time()
    run(timed(heat, command), Path(heat.out, "log.txt"), heat.cache)
    clock = read_clock(heat)
    return clock["steps"][0] - started, clock["first_cpu_seconds"]


def judged(title: str, seconds: list[float], target: float) -> bool:
    is_met = statistics.median(seconds) <= target
    print(f"{title}: {spread(seconds, 2)} s, target {target:g}, {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def answers_at_once(heat: Heat, repeats: int) -> bool:
    refusals, lines = defaultdict(list), defaultdict(list)
    for _ in range(repeats):
        for name, options in _COMMANDS.items():
            command = [sys.executable, "-m", "dualtrain", name, str(Path(heat.out, "recipe.yaml")), *options]
            refusals[name].append(refusal_seconds(command))
            lines[name].append(first_line_seconds(command))
    met = [judged(f"{name} refuses a mistyped key", seconds, REFUSAL_SECONDS) for name, seconds in refusals.items()]
    return all(met + [judged(f"{name}'s first line", seconds, FIRST_LINE_SECONDS) for name, seconds in lines.items()])


def steps_in_time(heat: Heat, training: list[str], repeats: int) -> bool:
    one_step = replace(heat, workload=replace(heat.workload, steps=1, epochs=1))
    commands = {"dualtrain": [*training, "run.stop_at_step=1"], "notebook": contestants.notebook(one_step)[0]}
    walls, cpus = defaultdict(list), defaultdict(list)
    for turn in range(1 + repeats):
        for name in list(commands)[:: -1 if turn % 2 else 1]:
            wall, cpu = first_step_seconds(heat, commands[name])
            if turn:
                walls[name].append(wall)
                cpus[name].append(cpu)
    for name in commands:
        print(f"{name}'s first step: {spread(walls[name], 2)} s, and {spread(cpus[name], 2)} CPU seconds")
    lags = [ours - theirs for ours, theirs in zip(walls["dualtrain"], walls["notebook"], strict=True)]
    return judged("dualtrain's comes later by", lags, LAG_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clothing", type=Path, nargs="?", help="a folder with images/ and labels.csv, as for the race")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cores", type=int, help="hold the host to this many")
    options = parser.parse_args()
    if options.repeats < 1 or (options.cores is not None and options.cores < 1):
        parser.error("--repeats and --cores must be at least 1.")
    if options.clothing and not (options.clothing / "labels.csv").is_file():
        parser.error(f"{options.clothing} holds no labels.csv.")
    machine, met = Machine.held_to(options.cores), []
    for name in ["clothing"] * bool(options.clothing) + ["b2-1024"]:
        with tempfile.TemporaryDirectory() as folder:
            heat = machine.heat(machine.sized(WORKLOADS[name]), Path(folder), Path(folder, "cache"))
            print(f"\n{heat.workload} on {machine}\n", flush=True)
            data = Path(heat.data)
            link_photos(options.clothing, data) if heat.workload.is_job else draw_images(heat.workload, data)
            packing, training = contestants.dualtrain(heat)
            run(packing, Path(folder, "log.txt"), heat.cache)
            met += [answers_at_once(heat, options.repeats), steps_in_time(heat, training, options.repeats)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
