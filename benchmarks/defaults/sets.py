"""Six public data sets, each cut down to a few hundred small images."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

Labelled = list[tuple[Path, str]]


@dataclass(frozen=True)
class Scale:
    side: int = 128
    """The images' longer side."""
    train: int = 600
    test: int = 400

    def __str__(self) -> str:
        return f"{self.train}-{self.test}-{self.side}px"


def _by_folder(*folders: Path) -> Labelled:
    return sorted((path, path.parent.name) for folder in folders for path in folder.glob("*/*.jpg"))


def _halves(images: Labelled) -> tuple[Labelled, Labelled]:
    random.Random(0).shuffle(images)
    return images[: len(images) // 2], images[len(images) // 2 :]


def _clothing(root: Path) -> tuple[Labelled, Labelled]:
    return _by_folder(root / "train"), _by_folder(root / "validation", root / "test")


def _leaves(root: Path) -> tuple[Labelled, Labelled]:
    symptoms = root / "classification/dataset/symptom"
    return _by_folder(symptoms / "train"), _by_folder(symptoms / "val", symptoms / "test")


def _stress(root: Path) -> tuple[Labelled, Labelled]:
    folder = root / "classification/dataset"
    with (folder / "dataset.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return _halves([(folder / f"leaf/{row['id']}.jpg", f"stress-{row['predominant_stress']}") for row in rows])


def _blood(root: Path) -> tuple[Labelled, Labelled]:
    """Without the four basophils."""
    images = []
    for name in ("Dataset 1", "Dataset 2"):
        with (root / f"Class Labels of {name}.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.reader(file))[1:]
        images += [(root / name / f"{int(number):03d}.bmp", f"type-{kind}") for number, kind in rows if kind != "5"]
    return _halves(images)


@dataclass(frozen=True)
class PublicSet:
    repository: str
    """On GitHub."""
    split: Callable[[Path], tuple[Labelled, Labelled]]


SETS = {
    "clothing": PublicSet("alexeygrigorev/clothing-dataset-small", _clothing),
    "leaves": PublicSet("esgario/lara2018", _leaves),
    "stress": PublicSet("esgario/lara2018", _stress),
    "aerial": PublicSet("palewithout/RSSCN7", lambda root: _halves(_by_folder(root))),
    "mri": PublicSet(
        "SartajBhuvaji/Brain-Tumor-Classification-DataSet", lambda root: _halves(_by_folder(root / "Training"))
    ),
    "blood": PublicSet("zxaoyou/segmentation_WBC", _blood),
}


def prepare(name: str, repositories: Path, folder: Path, scale: Scale) -> None:
    """Write the set's sample as `folder`/train/CLASS/N.png and `folder`/test/CLASS/N.png, unless it is there."""
    if folder.exists():
        return
    partial, public = folder.with_suffix(".partial"), SETS[name]
    parts = public.split(repositories / public.repository.split("/")[1])
    for part, images, count in zip(("train", "test"), parts, (scale.train, scale.test), strict=True):
        if not images:
            raise SystemExit(f"Clone github.com/{public.repository} into {repositories}.")
        for number, (path, label) in enumerate(random.Random(0).sample(images, min(count, len(images)))):
            with Image.open(path) as image:
                size = [max(1, round(side * scale.side / max(image.size))) for side in image.size]
                (partial / part / label).mkdir(parents=True, exist_ok=True)
                small = image.convert("RGB").resize((size[0], size[1]), Image.Resampling.LANCZOS)
                small.save(partial / part / label / f"{number}.png")
    partial.rename(folder)
