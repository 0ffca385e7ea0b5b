"""Host RAM of a whole run, seen from outside. Exits 1 if a target is missed.

    .venv/bin/python benchmarks/host_memory.py --backend cpu
    .venv-xla/bin/python benchmarks/host_memory.py --backend xla --replicas 2 --model tiny_norm_net

PSS falls and rises as unrelated processes map the same libraries. So differences are taken between
figures that count mapped files whole, and are set against the true PSS.
"""

import argparse
import contextlib
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import yaml
from PIL import Image

import dualtrain

BATCH, STEPS_PER_EPOCH, EPOCHS, VALIDATION = 8, 200, 10, 160
MAX_GROWTH = 0.05
BUDGET_BYTES = 3 * 10**9


@dataclass(frozen=True)
class Sample:
    step: int
    pss_bytes: int
    steady_bytes: int
    """Anonymous and shared memory by their share, mapped files whole."""
    processes: int
    open_files: int


def pack(folder: Path, training: int, side: int) -> Path:
    """Links to 64 generated JPEGs of mixed sizes."""
    (folder / "images").mkdir(parents=True)
    random = np.random.default_rng(0)
    for index in range(64):
        colours = Image.fromarray(random.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        colours.resize(tuple(random.integers(side // 2, side + 1, 2).tolist())).save(folder / f"{index}.jpg")
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", "split"])
        for index in range(training + VALIDATION):
            os.link(folder / f"{index % 64}.jpg", folder / "images" / f"{index:07d}.jpg")
            writer.writerow([f"{index:07d}.jpg", index % 4, "train" if index < training else "val"])
    return dualtrain.pack(folder / "labels.csv", folder / "shards", images=folder / "images").path


def look(root: psutil.Process, run: Path) -> Sample:
    rows = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
    tree, pss, steady = [root, *root.children(recursive=True)], 0, 0
    for process in tree:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
        size = {line.split(":")[0]: 1024 * int(line.split()[1]) for line in lines}
        pss += size["Pss"]
        steady += size["Pss_Anon"] + size["Rss"] - size["Anonymous"]
    step = json.loads(rows[-1])["step"] if rows else 0
    return Sample(step, pss, steady, len(tree), sum(process.num_fds() for process in tree))


def train(shards: Path, options: argparse.Namespace, steps: int) -> list[Sample]:
    run = shards.with_name("run")
    recipe = {
        "data": {"path": str(shards), "validation": {"column": "split", "value": "val"}},
        "model": {"name": options.model, "pretrained": False},
        "augment": {"crop_scale": [0.5, 1], "flip": "horizontal"},
        "train": {"image_size": 32, "batch_size": BATCH, "norm_batch": 4, "epochs": EPOCHS},
        "hardware": {"backend": options.backend, "host_memory": f"{BUDGET_BYTES}B"},
        "run": {"dir": str(run), "checkpoint_every": "5s", "stop_at_step": steps},
    }
    shards.with_name("recipe.yaml").write_text(yaml.safe_dump(recipe))
    command = [sys.executable, "-m", "tests.support.entry", "train", str(shards.with_name("recipe.yaml"))]
    variables = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(options.replicas), "OMP_NUM_THREADS": "1"}
    process, samples = psutil.Popen(command, env=os.environ | variables, cwd=Path(__file__).parents[1]), []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, KeyError):  # A process ended meanwhile.
            samples.append(look(process, run))
        time.sleep(0.25)
    if process.returncode or json.loads((run / "summary.json").read_text())["step"] != steps:
        raise subprocess.SubprocessError(f"The run did not reach step {steps}.")
    return samples


def between(samples: list[Sample], first_step: int, last_step: int, figure: str) -> list[int]:
    return [getattr(sample, figure) for sample in samples if first_step < sample.step < last_step]


def flat_and_in_budget(folder: Path, options: argparse.Namespace) -> bool:
    steps = EPOCHS * STEPS_PER_EPOCH
    samples = train(pack(folder, BATCH * STEPS_PER_EPOCH, 512), options, steps)
    # The baseline is the first reading once the first epoch has been validated and the second has begun.
    base = next(sample for sample in samples if sample.step > STEPS_PER_EPOCH)
    growth = (max(between(samples, STEPS_PER_EPOCH, steps, "steady_bytes")) - base.steady_bytes) / base.pss_bytes
    peak = max(sample.pss_bytes for sample in samples)
    for name, figure, unit in (("MB, mapped files whole", "steady_bytes", 1e6), ("open files", "open_files", 1)):
        epochs = [between(samples, step, step + STEPS_PER_EPOCH, figure) for step in range(0, steps, STEPS_PER_EPOCH)]
        print(f"Median by epoch, {name}: {' '.join(f'{statistics.median(epoch) / unit:.0f}' for epoch in epochs)}")
    print(f"PSS after epoch 1: {base.pss_bytes / 1e6:.0f} MB in {base.processes} process(es)")
    print(f"Largest growth up to step {steps}: {growth:.1%} (target: under {MAX_GROWTH:.0%})")
    print(f"Peak PSS: {peak / 1e6:.0f} MB (budget: {BUDGET_BYTES / 1e6:.0f} MB)")
    return growth < MAX_GROWTH and peak < BUDGET_BYTES


def samples_cost_their_index(folder: Path, options: argparse.Namespace) -> bool:
    held, index = [], []
    for count in (options.samples, 10 * options.samples):
        shards = pack(folder / str(count), count, 32)
        held.append(statistics.median(between(train(shards, options, 200), 50, 200, "steady_bytes")))
        # Each process holds the table, and each replica an epoch's order and the arrays that it is drawn from.
        processes = 2 if options.backend == "xla" else 1
        index.append(processes * (pq.read_table(shards / "index.parquet").nbytes + 28 * count))
        index[-1] += options.replicas * 8 * count
    added, allowed = held[1] - held[0], index[1] - index[0]
    print(f"{options.samples} to {10 * options.samples} samples: {added / 1e6:+.1f} MB (index: {allowed / 1e6:.1f} MB)")
    return added <= allowed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=["cpu", "xla"], default="cpu")
    parser.add_argument("--replicas", type=int, default=1, help="XLA replicas, on XLA's CPU device")
    parser.add_argument("--model", default="test_resnet", help="a timm model, or the tests' tiny_norm_net")
    parser.add_argument("--samples", type=int, default=10_000, help="the smaller of the two compared data sets")
    parser.add_argument("--only", choices=["growth", "samples"])
    options = parser.parse_args()
    parts = {"growth": flat_and_in_budget, "samples": samples_cost_their_index}
    with tempfile.TemporaryDirectory() as name:
        met = [part(Path(name, key), options) for key, part in parts.items() if options.only in (None, key)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
