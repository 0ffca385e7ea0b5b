"""What the contestants train, and the files that they start from."""

import csv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Workload:
    model: str
    size: int
    micro_batch: int
    passes: int = 1
    steps: int = 24
    """In an epoch."""
    epochs: int = 1
    classes: int = 2
    is_job: bool = False
    """Real photos and pretrained weights, validated after each epoch, and timed from the raw files."""

    @property
    def batch(self) -> int:
        return self.micro_batch * self.passes

    def for_cpu(self) -> "Workload":
        """A quarter of the side, passes of 8, and fewer steps. The job stays as it is."""
        return self if self.is_job else replace(self, size=self.size // 4, micro_batch=8, steps=4 + 12 // self.passes)


WORKLOADS = {
    "b2-1024": Workload("efficientnet_b2", 1024, 8, passes=4),
    "resnet50-512": Workload("resnet50", 512, 32),
    "resnet50-1024": Workload("resnet50", 1024, 8),
    "convnext-512": Workload("convnext_tiny", 512, 32),
    "convnext-1024": Workload("convnext_tiny", 1024, 8),
    "clothing": Workload("resnet18.a1_in1k", 128, 32, steps=18, epochs=4, classes=10, is_job=True),
}
LR, WEIGHT_DECAY, SMOOTHING, CROP_SCALE = 4e-3, 0.05, 0.1, (0.6, 1.0)


def draw_images(workload: Workload, folder: Path) -> None:
    """Into folder/train/CLASS/."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_draw, folder / "train", workload.size), range(workload.steps * workload.batch)))


def _draw(folder: Path, size: int, index: int) -> None:
    """Smooth shapes under fine grain, which compress about as a photo does."""
    random = np.random.default_rng(index)
    shapes = Image.fromarray(random.integers(20, 235, (48, 48, 3), np.uint8)).resize((size, size), Image.BICUBIC)
    grain = random.integers(-7, 8, (size, size, 1), np.int16)
    (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
    pixels = (np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(folder / str(index % 2) / f"{index}.jpg", quality=90)


def link_photos(data: Path, folder: Path) -> None:
    """The table for dualtrain, and folder/SPLIT/CLASS/ for the peers, whose clock starts after this."""
    folder.mkdir()
    for name in ("labels.csv", "images"):
        (folder / name).symlink_to((data / name).resolve())
    with (data / "labels.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            link = folder / row["split"] / row["label"] / f"{row['image']}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder / "images" / link.name)
