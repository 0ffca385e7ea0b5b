"""Images a second through one albumentations pipeline: dualtrain's loader, and a DataLoader with as many workers.

    python -m benchmarks.transforms DATA [--workers 2]

DATA is as for benchmarks/loader.py. Both give uint8 batches of 1024 px, and their workers are started beforehand.
"""

import argparse
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import dualtrain
from benchmarks.loader import BATCH, SIZE, spread, write_squares
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.data.shards import ShardSet
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import TrainingRequests
from dualtrain.loading.sampler import SampleOrder, Share
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.schema import Hardware

EXAMPLE = Path(__file__).parents[1] / "examples/plugins/albumentations_transform.py"
IMAGES, BATCHES, TURNS = 64, 32, 5


class Photos(Dataset[np.ndarray]):
    def __init__(self, files: list[Path], pipeline: Callable[..., np.ndarray]) -> None:
        self.files, self.pipeline = files, pipeline

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> np.ndarray:
        image = cv2.imread(str(self.files[index % len(self.files)]), cv2.IMREAD_COLOR_RGB)
        return self.pipeline(image, np.random.default_rng(index))


def rate(batches: Iterator[object]) -> float:
    """Whatever was made ahead of the first batch is made again ahead of the last."""
    for _ in islice(batches, 6):
        pass
    started = time.perf_counter()
    return sum(BATCH for _ in islice(batches, BATCHES)) / (time.perf_counter() - started)


def with_dualtrain(shards: ShardSet, workers: int, backend: Backend) -> float:
    cropping = Cropping((SIZE, SIZE), "crop", Augment(transforms=["pipeline"]))
    order = SampleOrder(np.arange(len(shards)), BATCH, seed=0)
    requests = TrainingRequests(order, cropping, shards.shapes.sizes, {}, seed=0)
    with closing(Loader(shards, cropping, workers=workers, prefetch=4, allocate=backend.staging, warn=print)) as loader:
        return rate(loader.batches(requests.between(0, 1000, Share(0, 1, BATCH))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    pipeline, launcher = runpy.run_path(str(EXAMPLE))["pipeline"], choose_launcher(Hardware(backend="cpu"))
    with tempfile.TemporaryDirectory() as name:
        photos = Photos(write_squares(arguments.data, Path(name) / "photos", IMAGES, 8), pipeline)
        shards = ShardSet(dualtrain.pack(Path(name) / "photos", Path(name) / "shards").path)
        turns = [
            (
                launcher.launch(partial(with_dualtrain, shards, arguments.workers)),
                rate(iter(DataLoader(photos, BATCH, num_workers=arguments.workers))),
            )
            for _ in range(TURNS)
        ]
    ours, theirs = np.array(turns).T
    print(f"dualtrain: {spread(ours)}\nDataLoader: {spread(theirs)}\nRatio: {np.median(ours / theirs):.2f}")
    if np.median(ours / theirs) < 1:
        sys.exit("The target is missed: at least as fast as the DataLoader.")


if __name__ == "__main__":
    main()
