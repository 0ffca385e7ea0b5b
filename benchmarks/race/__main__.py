"""dualtrain against the roofline, the bare step, a notebook's loop, timm's train.py and Lightning, on a GPU or a CPU.

Every run is a fresh process. Turns are interleaved, and each figure is a median with its range.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.race.contestants import NAMES, Contestant, lineup
from benchmarks.race.heat import Heat
from benchmarks.race.machine import CACHE, Machine
from benchmarks.race.processes import deadline_after
from benchmarks.race.table import table
from benchmarks.race.targets import targets_of, verdicts
from benchmarks.race.turns import race
from benchmarks.race.warm_up import warm_up
from benchmarks.race.workloads import WORKLOADS, draw_images, link_photos
from benchmarks.traffic.roofline import Card, limit_images_per_second
from dualtrain.units import parse_bytes, parse_seconds

_WARM_UP_SHARE = 0.45
"""Of a workload's time, at most."""


def parse() -> argparse.Namespace:
    parser, known = argparse.ArgumentParser(description=__doc__), ("limit", *NAMES)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all that can run")
    add("--only", type=lambda text: text.split(","), help=f"in the order of their first turn, of {','.join(known)}")
    add("--repeats", type=int, default=3)
    add("--budget", type=parse_seconds, help="end within this time, such as 9m, and name what did not fit")
    add("--cores", type=int, help="hold the host to this many")
    add("--memory", type=parse_bytes, default=0, help="hold the GPU to this much, such as 4.7GB")
    add("--compile", action="store_true", help="dualtrain and all peers use torch.compile")
    add("--warm-up", action=argparse.BooleanOptionalAction, help="first compile side by side, on all cores")
    add("--cache", type=Path, default=CACHE, help="for compiled code, plans and the trial's verdict")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an override of dualtrain's recipe")
    add("--model", help="in place of the workload's")
    add("--size", type=int, help="in place of the workload's")
    add("--clothing", type=Path, help="a folder with images/ and labels.csv (image, label, split)")
    add("--timm-script", type=Path, default=Path(".peers/train.py"))
    options = parser.parse_args()
    if unknown := set(options.only or ()) - set(known):
        parser.error(f"--only {', '.join(unknown)}: choose from {', '.join(known)}.")
    if any(count is not None and count < 1 for count in (options.repeats, options.cores, options.size)):
        parser.error("--repeats, --cores and --size must be at least 1.")
    available = [name for name, workload in WORKLOADS.items() if options.clothing or not workload.is_job]
    if unknown := set(options.workloads) - set(available):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(available)}, or give --clothing.")
    options.workloads = options.workloads or available
    return options


def entered(options: argparse.Namespace, workload: str, device: str) -> dict[str, Contestant]:
    """By default those that the targets need come first, and a CPU leaves out the rivals that compile."""
    everyone = lineup(options.timm_script)
    rivals = [target.rivals[0] for target in targets_of(workload, options.memory)]
    usual = [name for name in ("dualtrain", *rivals, *NAMES) if device == "cuda" or not name.endswith("compiled")]
    names = [name for name in options.only or usual if name != "limit"]
    if options.compile:
        names = [f"{name}-compiled" if f"{name}-compiled" in everyone else name for name in names]
    return {name: everyone[name] for name in names}


def first_heat(options: argparse.Namespace, machine: Machine, name: str, folder: Path) -> Heat:
    """dualtrain takes the path that a long run would, which on a GPU is the trial's."""
    workload = machine.sized(WORKLOADS[name])
    workload = replace(workload, model=options.model or workload.model, size=options.size or workload.size)
    overrides = ["hardware.trial=true"] * (machine.device == "cuda") + ["hardware.compile=true"] * options.compile
    heat = machine.heat(workload, folder, options.cache)
    return replace(heat, memory_bytes=options.memory, overrides=(*overrides, *options.set))


def roofline(heat: Heat, card: Card) -> float:
    workload = heat.workload
    limit = limit_images_per_second(workload.model, workload.size, workload.micro_batch, heat.precision, card)
    print(
        f"limit: {limit:.1f} images/s, from copies at {card.bytes_per_second / 1e9:.0f} GB/s and matrix products at "
        f"{card.matrix_flops / 1e12:.3g} TFLOP/s ({card.plain_flops / 1e12:.3g} in fp32)",
        flush=True,
    )
    return limit


def main() -> int:
    options, all_cores = parse(), os.sched_getaffinity(0)
    machine, end = Machine.held_to(options.cores), deadline_after(options.budget)
    card = machine.measure_card() if options.only is None or "limit" in options.only else None
    failed = False
    for done, name in enumerate(options.workloads):
        if (now := time.time()) >= end:
            print(f"\nDid not fit the budget: {', '.join(options.workloads[done:])}.")
            break
        seconds = (end - now) / (len(options.workloads) - done)
        with tempfile.TemporaryDirectory() as folder:
            heat, contestants = first_heat(options, machine, name, Path(folder)), entered(options, name, machine.device)
            print(f"\n{heat.workload} on {machine}\n", flush=True)
            limit, data = card and roofline(heat, card), Path(heat.data)
            link_photos(options.clothing, data) if heat.workload.is_job else draw_images(heat.workload, data)
            if options.warm_up:
                warm_up(heat, contestants, all_cores, now + _WARM_UP_SHARE * seconds)
            standings = race(heat, contestants, options.repeats, now + seconds)
        lines = "", *table(standings, limit, options.repeats), *verdicts(name, heat, standings.results, limit)
        print("\n".join(lines), flush=True)
        failed |= bool(standings.failed)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
