"""Where a training step's time goes, plain and tuned: the GPU's kernels by total time, and how long it idles.

    python -m benchmarks.kernels                                # EfficientNet-B2 at 1024 px, in 4 passes of 8
    python -m benchmarks.kernels resnet50 --set hardware.trial=false --set hardware.compile=true

Each is a real `train` with `hardware.profile`, on generated JPEGs. On a CPU, operators stand for the kernels.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.race import contestants
from benchmarks.race.heat import Heat, speedups_taken, trial_verdicts
from benchmarks.race.machine import CACHE, Machine
from benchmarks.race.processes import Failed, OutOfTime, deadline_after, run
from benchmarks.race.workloads import WORKLOADS, draw_images
from dualtrain.units import parse_seconds

_PLAIN = tuple(f"hardware.{key}=false" for key in ("trial", "compile", "autotune", "cuda_graph"))
_STEPS, _NAME_WIDTH = 6, 110


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", nargs="?", default=WORKLOADS["b2-1024"].model)
    add("--size", type=int, help="by default 1024, and a quarter of that on a CPU")
    add("--top", type=int, default=20, help="kernels to list")
    add("--budget", type=parse_seconds, help="end within this time, such as 9m")
    add("--cores", type=int, help="hold the host to this many")
    add("--cache", type=Path, default=CACHE, help="for compiled code and the trial's verdict, shared with the race")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an override of the tuned run's recipe")
    add("--out", type=Path, help="a folder for plain.json and tuned.json, which list all kernels")
    options = parser.parse_args()
    if any(count is not None and count < 1 for count in (options.size, options.top, options.cores)):
        parser.error("--size, --top and --cores must be at least 1.")
    return options


def profile(heat: Heat, deadline: float) -> Path:
    """Returns the run's folder."""
    Path(heat.out).mkdir()
    heat = replace(heat, overrides=(*heat.overrides, "hardware.profile=true", "run.report=false"))
    for command in contestants.dualtrain(heat):
        run(command, Path(heat.out, "log.txt"), heat.cache, deadline)
    return Path(heat.out, "run")


def lines(times: dict[str, Any], passes: int, top: int) -> Iterator[str]:
    kinds, kernels = dict(times["seconds_per_step"]), times["kernels"]
    whole, launches = kinds.pop("all"), sum(kernel["launches_per_step"] for kernel in kernels)
    idle = "" if times["idle_share"] is None else f", and the GPU idles for {times['idle_share']:.0%} of it"
    yield f"A traced step takes {1000 * whole:.1f} ms with {launches:.0f} launches in {passes} passes{idle}."
    yield "In ms: " + ", ".join(f"{kind} {1000 * seconds:.1f}" for kind, seconds in kinds.items()) + ".\n"
    yield "| ms a step | Share | Launches | Kernel |\n|---|---|---|---|"
    rows = [(kernel["name"], [kernel]) for kernel in kernels[:top]]
    for name, members in rows + [(f"{len(kernels) - top} others", kernels[top:])] * (len(kernels) > top):
        seconds, count = (sum(each[key] for each in members) for key in ("seconds_per_step", "launches_per_step"))
        yield f"| {1000 * seconds:.2f} | {seconds / whole:.1%} | {count:.0f} | {_short(name)} |"


def _short(name: str) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::"):
        name = name.replace(noise, "")
    return name[:_NAME_WIDTH]


def main() -> int:
    options = parse()
    machine, deadline, failed = Machine.held_to(options.cores), deadline_after(options.budget), False
    usual = machine.sized(WORKLOADS["b2-1024"])
    workload = replace(usual, model=options.model, size=options.size or usual.size, steps=_STEPS)
    print(f"{workload} on {machine}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        heat = machine.heat(workload, Path(folder), options.cache)
        draw_images(workload, Path(heat.data))
        for name, overrides in {"plain": _PLAIN, "tuned": ("hardware.trial=true", *options.set)}.items():
            try:
                run_folder = profile(replace(heat, out=str(Path(folder, name)), overrides=overrides), deadline)
            except (Failed, OutOfTime) as error:
                unfit = "did not fit the budget. Another call reuses the compiled code"
                print(f"\nThe {name} run {'failed' if isinstance(error, Failed) else unfit}.\n{error}", flush=True)
                failed = True
                continue
            times = json.loads((run_folder / "profile.json").read_text())
            print(f"\nThe {name} run ({speedups_taken(run_folder)})\n", *trial_verdicts(run_folder), sep="\n")
            print("\n".join(lines(times, workload.passes, options.top)), flush=True)
            if options.out:
                options.out.mkdir(parents=True, exist_ok=True)
                shutil.copy(run_folder / "profile.json", options.out / f"{name}.json")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
