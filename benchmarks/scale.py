"""Whether a step costs more in a larger data set, and how long a million samples take to open.

    python -m benchmarks.scale

The model is tiny, so that any cost which grows with the data shows. Turns differ by far more than the target's
3%, so there are many. Exits with 1 if a target is missed.
"""

import hashlib
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.stats import quantile_test

import dualtrain
from benchmarks.race.workloads import Workload, draw_images
from dualtrain.data.shards import INDEX, MANIFEST, ShardSet
from dualtrain.packing.writer import encode_index
from dualtrain.training.job import Job

SMALL, LARGE, TURNS = 100_000, 1_000_000, 80
RECIPE = {
    "data": {"validation": None},
    "model": {"name": "resnet18", "pretrained": False, "args": {"layers": [1, 1, 1, 1], "channels": [8] * 4}},
    "train": {"image_size": 32, "batch_size": 16, "epochs": 1},
    "run": {"stop_at_step": 200, "report": False},
}


def stretched(shards: Path, samples: int) -> Path:
    """A copy of a set with one tar, whose index names the same images over and over under new ids."""
    copy = Path(shutil.copytree(shards, shards.with_name(str(samples))))
    index = pq.read_table(shards / INDEX)
    index = index.take(np.arange(samples) % len(index))
    ids = pa.array([hashlib.sha256(bytes(str(row), "ascii")).hexdigest()[:32] for row in range(samples)])
    (copy / INDEX).write_bytes(encode_index(index.set_column(index.column_names.index("id"), "id", ids)))
    manifest = json.loads((copy / MANIFEST).read_text())
    manifest["index_sha256"] = hashlib.sha256((copy / INDEX).read_bytes()).hexdigest()
    manifest["shards"][0] |= {"samples": samples, "images": None}
    (copy / MANIFEST).write_text(json.dumps(manifest))
    return copy


def speed(shards: Path) -> float:
    with tempfile.TemporaryDirectory() as run:
        return dualtrain.train(RECIPE, {"data.path": shards, "run.dir": run}).summary["images_per_second"]


def slowdown(small: Path, large: Path, turn: int) -> float:
    speeds = {shards: speed(shards) for shards in (small, large)[:: -1 if turn % 2 else 1]}
    return speeds[small] / speeds[large]


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        draw_images(Workload("", 32, 16), Path(name))
        shards = dualtrain.pack(Path(name) / "train", Path(name) / "shards").path
        small, large = stretched(shards, SMALL), stretched(shards, LARGE)
        started = time.perf_counter()
        ShardSet(large)
        opened = time.perf_counter()
        Job.prepare(dualtrain.load_recipe(RECIPE, {"data.path": large}))
        opening, preparing = opened - started, time.perf_counter() - opened
        ratios = [slowdown(small, large, turn) for turn in range(TURNS)]
    ratio, (low, high) = statistics.median(ratios), quantile_test(ratios).confidence_interval()
    print(f"{LARGE:,} samples open in {opening:.2f} s; with their labels and the model's check, in {preparing:.2f} s")
    print(f"A step takes {ratio:.3f} times as long (95% interval {low:.3f} to {high:.3f}) as with {SMALL:,}")
    return int(opening >= 2 or ratio > 1.03)


if __name__ == "__main__":
    sys.exit(main())
