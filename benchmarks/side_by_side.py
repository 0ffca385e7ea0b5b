"""Four folds on two devices against four folds on one, as whole commands: python -m benchmarks.side_by_side

Without two GPUs, CPU replicas with a core each stand in. The target is at most 0.55 of the time on one.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

import dualtrain

TARGET, IMAGES, SIDE = 0.55, 256, 128


def write_recipe(folder: Path, epochs: int) -> Path:
    random = np.random.default_rng(0)
    for index in range(IMAGES):
        (place := folder / "images" / ("dark", "light")[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 200, (SIDE, SIDE, 3)) + 20 * (index % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{index}.jpg")
    recipe = {
        "data": {
            "path": dualtrain.pack(folder / "images", folder / "shards").address,
            "validation": {"folds": 4, "fold": "all"},
        },
        "model": {"name": "resnet18", "pretrained": False},
        "train": {"image_size": SIDE, "batch_size": 16, "norm_batch": 8, "epochs": epochs},
    }
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return path


def seconds_on(devices: int, recipe: Path, name: str, *overrides: str) -> float:
    """With caches of its own. On the CPU it is held to one core for each device."""
    on_gpus, run = torch.cuda.device_count() >= 2, recipe.with_name(name)
    cores = sorted(os.sched_getaffinity(0))[: None if on_gpus else devices]
    keys = [f"run.dir={run}", f"hardware.cache_dir={run}-cache", f"hardware.replicas={devices}", *overrides]
    command = [
        sys.executable,
        "-m",
        "dualtrain",
        "train",
        str(recipe),
        f"hardware.backend={'cuda' if on_gpus else 'cpu'}",
    ]
    variables = os.environ if on_gpus else os.environ | {"OMP_NUM_THREADS": "1"}
    load, started = os.getloadavg()[0], time.perf_counter()
    pin = partial(os.sched_setaffinity, 0, cores)
    done = subprocess.run([*command, *keys], env=variables, preexec_fn=pin, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    print(f"{name}: {seconds:.1f} s. The load was {load:.1f} before, and {os.getloadavg()[0]:.1f} after.", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help="of each fold")
    parser.add_argument("--ddp", action="store_true", help="also train the folds in turn on both devices")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        recipe = write_recipe(folder := Path(name), options.epochs)
        one, two = seconds_on(1, recipe, "one-device"), seconds_on(2, recipe, "side-by-side")
        if options.ddp:
            print(f"In turn on both: {seconds_on(2, recipe, 'ddp', 'hardware.side_by_side=false') / one:.3f}")
        same = len({(folder / run / "predictions.csv").read_text() for run in ("one-device", "side-by-side")}) == 1
    print(f"Side by side: {two / one:.3f} of the time on one device. The target is {TARGET}.")
    print(f"The out-of-fold predictions are {'the same' if same else 'not the same, as on GPUs they need not be'}.")
    sys.exit(two / one > TARGET)


if __name__ == "__main__":
    main()
