"""What the training recipes achieve on real photos. Exits with 1 if a target is missed.

    python benchmarks/recipes.py DATA progressive|find-lr

DATA holds images/ and labels.csv, with the columns image, label and split. Times are CPU seconds of whole runs.
`progressive` makes two runs at a time, with one thread each.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

import dualtrain

BASE = {
    "data": {"fit": "crop", "validation": {"column": "split", "value": "val"}},
    "model": {"name": "resnet18.a1_in1k"},
    "augment": {"crop_scale": [0.6, 1.0], "flip": "horizontal"},
    "train": {
        "image_size": 128,
        "epochs": 4,
        "lr": 4e-3,
        "weight_decay": 0.05,
        "schedule": "cosine",
        "warmup_epochs": 1,
        "clip_grad": None,
        "batch_size": 32,
        "label_smoothing": 0.1,
    },
    "run": {"report": False},
}
TUNED = {"train.freeze": 30, "train.batch_size": 16, "train.lr": 5e-3}
FIXED = {"train.image_size": "224x160", "train.epochs": 10}
PROGRESSIVE = {
    "stages": [
        # Small images take tighter crops, so that a garment keeps more of the size that it has in the last stage.
        {"epochs": 3, "image_size": "128x96", "batch_size": 32, "augment": {"crop_scale": [0.35, 0.7]}},
        {"epochs": 4, "image_size": "160x128", "augment": {"crop_scale": [0.45, 0.8]}},
        {"epochs": 3, "image_size": "224x160"},
    ]
}
SWEEP = (3e-4, 1e-3, 2e-3, 4e-3, 8e-3, 2e-2)


def train(shards: Path, settings: dict[str, Any]) -> tuple[float, float]:
    """The accuracy, and the seconds."""
    with tempfile.TemporaryDirectory() as run:
        started = time.process_time()
        accuracy = dualtrain.train(BASE, {"data.path": shards, "run.dir": run} | settings).metrics["accuracy"]
        seconds = time.process_time() - started
    print(f"{settings}: accuracy {accuracy:.3f} in {seconds:.0f} s", flush=True)
    return accuracy, seconds


def progressive(shards: Path, seeds: int) -> bool:
    settings = [TUNED | {"run.seed": seed} | each for seed in range(seeds) for each in (FIXED, PROGRESSIVE)]
    with ProcessPoolExecutor(2, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        results = list(pool.map(partial(train, shards), settings))
    (fixed, fixed_seconds), (staged, seconds) = (
        map(statistics.mean, zip(*runs, strict=True)) for runs in (results[::2], results[1::2])
    )
    print(f"Fixed {fixed:.3f}, progressive {staged:.3f}, in {seconds / fixed_seconds:.0%} of the time")
    return max(fixed, staged) >= 0.83 and staged >= fixed - 0.02 and seconds <= 0.7 * fixed_seconds


def find_lr(shards: Path, seeds: int) -> bool:
    small = {"train.image_size": 64}
    plot = shards.with_name("find-lr.png")
    found = [
        dualtrain.find_lr(BASE, small | {"data.path": shards, "run.seed": seed}, out=plot) for seed in range(seeds)
    ]
    means = {
        rate: statistics.mean(train(shards, small | {"train.lr": rate, "run.seed": seed})[0] for seed in range(seeds))
        for rate in SWEEP
    }
    best = max(means, key=lambda rate: means[rate])
    print(f"Suggested {[each.suggestion for each in found]}; the best is {best} of {means}")
    return all(each.suggestion and best / 3 <= each.suggestion <= 3 * best for each in found)


def main() -> int:
    parts = {"progressive": progressive, "find-lr": find_lr}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shards = dualtrain.pack(options.data / "labels.csv", Path(folder) / "shards", size=320).path
        return int(not parts[options.part](shards, options.seeds))


if __name__ == "__main__":
    sys.exit(main())
