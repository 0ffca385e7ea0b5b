"""dualtrain against the bare step, a notebook's loop, timm's train.py and Lightning, on this machine's GPU or CPU.

Every run is a fresh process. Turns are interleaved, and each figure is a median with its range.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.race import contestants
from benchmarks.race.heat import Failed, Heat, Result, measure
from benchmarks.race.workloads import WORKLOADS, draw_images, link_photos
from dualtrain.backends.targets import cuda_traits
from dualtrain.units import parse_bytes

Entries = dict[str, Callable[[Heat], contestants.Commands]]
_CONTESTANTS = ("limit", "dualtrain", "notebook", "timm", "lightning")
_COLUMNS = {"Images/s": 1, "First step, s": 1, "Whole run, s": 1, "Device, GB": 2, "Host, GB": 2, "Accuracy": 3}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all that can run")
    parser.add_argument("--only", default=",".join(_CONTESTANTS), help="contestants, as in limit,dualtrain")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cores", type=int, help="hold the host to this many")
    parser.add_argument("--memory", type=parse_bytes, default=0, help="hold the GPU to this much, such as 4.7GB")
    parser.add_argument("--compile", action="store_true", help="all contestants use torch.compile")
    parser.add_argument("--clothing", type=Path, help="a folder with images/ and labels.csv (image, label, split)")
    parser.add_argument("--timm-script", type=Path, default=Path(".peers/train.py"))
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - set(_CONTESTANTS):
        parser.error(f"--only {', '.join(unknown)}: choose from {', '.join(_CONTESTANTS)}.")
    if options.repeats < 1 or (options.cores is not None and options.cores < 1):
        parser.error("--repeats and --cores must be at least 1.")
    available = [name for name, workload in WORKLOADS.items() if options.clothing or not workload.is_job]
    if unknown := set(options.workloads) - set(available):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(available)}, or give --clothing.")
    options.workloads = options.workloads or available
    return options


def race(first: Heat, entries: Entries, repeats: int) -> bool:
    """Prints a table. False if a contestant failed."""
    results: dict[str, list[Result]] = {name: [] for name in entries}
    for turn in range(repeats):
        for name in list(results)[:: -1 if turn % 2 else 1]:  # So that a drifting machine favours nobody.
            with tempfile.TemporaryDirectory() as out:
                heat = replace(first, out=out, seed=turn)
                try:
                    results[name].append(measure(heat, entries[name](heat)))
                    print(f"{name}: {results[name][-1]}", file=sys.stderr, flush=True)
                except Failed as error:
                    print(f"{name} failed: {error}", flush=True)
                    del results[name]
    print(f"| Contestant | {' | '.join(_COLUMNS)} |\n|{'---|' * (len(_COLUMNS) + 1)}")
    for name, turns in results.items():
        cells = map(_spread, zip(*map(astuple, turns), strict=True), _COLUMNS.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return len(results) == len(entries)


def _spread(values: tuple[float, ...], digits: int) -> str:
    if None in values:
        return ""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> int:
    options = parse()
    cores = sorted(os.sched_getaffinity(0))[: options.cores]
    os.sched_setaffinity(0, cores)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    precision = cuda_traits("auto", torch.cuda.get_device_capability()[0]).precision if device == "cuda" else "fp32"
    entries: Entries = {
        "limit": contestants.limit,
        "dualtrain": contestants.dualtrain,
        "notebook": contestants.notebook,
        "timm": partial(contestants.timm_script, options.timm_script),
        "lightning": contestants.lightning,
    }
    entries = {name: entries[name] for name in options.only.split(",")}
    where = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    complete = True
    for name in options.workloads:
        workload = WORKLOADS[name] if device == "cuda" else WORKLOADS[name].for_cpu()
        print(f"\n{workload} on {where}, {len(cores)} cores, {precision}, torch {torch.__version__}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder) / "data"
            link_photos(options.clothing, data) if workload.is_job else draw_images(workload, data)
            heat = Heat(workload, str(data), "", device, precision, len(cores), 0, options.compile, options.memory)
            complete &= race(heat, entries, options.repeats)
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
