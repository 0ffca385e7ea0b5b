"""What crops keep of real leaves, and what regions and patches gain where the class lies in a fine detail.

    python benchmarks/regions.py DATA [KEY=VALUE ...]

DATA holds images/ and masks/, in which all that is not black is leaf. The second part generates its images: a disc
somewhere on black, whose class is the direction of stripes 2 px wide. Every contestant gets 256 x 256 px a sample.
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import dualtrain
from dualtrain import Roi
from dualtrain.data.shards import ShardSet

MIN_KEPT_SHARE, MIN_GAIN = 0.99, 0.2
SIDE, DISC, STRIPE_PERIOD = 2048, 240, 4
TRAINING, VALIDATION = 128, 128
CONTESTANTS = {
    "whole image": ({"size": 256}, 256),
    "foreground crop": ({"size": 256, "roi": Roi(foreground=True)}, 256),
    "4 patches": ({"roi": Roi(foreground=True, patches=4, patch_size=128)}, 128),
}


def corner_of(crop: np.ndarray, image: np.ndarray) -> tuple[int, int]:
    """Where a stored crop lies, found by its pixels alone."""
    height, width = crop.shape[:2]
    middle = crop[height // 2].tobytes()
    for top in range(len(image) - height + 1):
        left = image[top + height // 2].tobytes().find(middle) // 3
        if left >= 0 and np.array_equal(image[top : top + height, left : left + width], crop):
            return top, left
    sys.exit("A crop is not a part of its image.")


def crop_leaves(data: Path, out: Path, name: str, roi: Roi) -> bool:
    packed = dualtrain.pack(data / "images", out, format="png", roi=roi)
    shards, kept, areas = ShardSet(packed.path), [], []
    for index, file in enumerate(shards.ids.to_pylist()):
        crop = np.asarray(Image.open(io.BytesIO(shards.read(index))))
        leaf = np.asarray(Image.open(data / "masks" / f"{Path(file).stem}.png").convert("RGB")).any(axis=2)
        top, left = corner_of(crop, np.asarray(Image.open(data / "images" / file)))
        inside = leaf[top : top + crop.shape[0], left : left + crop.shape[1]]
        kept.append(inside.sum() / leaf.sum())
        areas.append(inside.size / leaf.size)
    print(
        f"{name}: the worst of {len(kept)} crops keeps {min(kept):.2%} of its leaf. They take {np.mean(areas):.0%} of "
        f"the image ({min(areas):.0%} to {max(areas):.0%}); {packed.kept_whole} kept whole",
        flush=True,
    )
    return min(kept) >= MIN_KEPT_SHARE and not packed.kept_whole


def write_discs(folder: Path) -> None:
    random = np.random.default_rng(0)
    rows, columns = np.mgrid[:DISC, :DISC]
    inside = np.hypot(rows - DISC / 2, columns - DISC / 2) < DISC / 2
    for index in range(TRAINING + VALIDATION):
        label, along = (("flat", rows), ("upright", columns))[index % 2]
        stripes = 20 * np.sin(2 * np.pi * (along / STRIPE_PERIOD + random.random()))
        disc = random.uniform(90, 160) + stripes + random.normal(0, 10, inside.shape)
        pixels, (top, left) = np.zeros((SIDE, SIDE), np.uint8), random.integers(SIDE - DISC, size=2)
        pixels[top : top + DISC, left : left + DISC] = (disc * inside).clip(0, 255)
        path = folder / ("train" if index < TRAINING else "val") / label / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, quality=95)


def accuracy(images: Path, work: Path, packing: dict, image_size: int, overrides: list[str]) -> float:
    shards = dualtrain.pack(images, work / "shards", **packing).path
    recipe = {
        "data": {"path": shards, "validation": {"column": "split", "value": "val"}},
        "model": {"name": "test_resnet", "pretrained": False},
        "train": {"image_size": image_size, "batch_size": 8, "epochs": 4, "lr": 3e-3},
        "run": {"dir": work / "run"},
    }
    return dualtrain.train(recipe, overrides).metrics["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        finders = {"masks": Roi(masks=arguments.data / "masks"), "foreground": Roi(foreground=True)}
        met = [crop_leaves(arguments.data, work / name, name, roi) for name, roi in finders.items()]
        write_discs(work / "discs")
        scores = {
            name: accuracy(work / "discs", work / name, *contestant, arguments.overrides)
            for name, contestant in CONTESTANTS.items()
        }
    for name, score in scores.items():
        print(f"{name:16} accuracy {score:.3f} on {VALIDATION} images")
    whole = scores.pop("whole image")
    if not all(met) or min(scores.values()) < whole + MIN_GAIN:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
