"""What each `model.view_pool` learns from generated bags.

    python benchmarks/heads.py order [--seeds 1]
    python benchmarks/heads.py needle [--slides 120]

`order`: each scan has 12 to 24 slices of noise, one with a bright square and one with stripes. Its label says which of
the two comes first, so no pooling that ignores the order can beat chance. The backbone is trained from scratch.

`needle`: each slide has 2,000 tiles of tissue, and in every other slide one tile has a dark spot. The backbone is
pretrained and frozen, and a step takes whole bags. `explain` then draws the positive validation slides.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

import dualtrain

SIDE, ROWS, COLUMNS = 16, 40, 50
SCANS, HELD_OUT_SCANS = 768, 256


def packed(folder: Path, count: int, held_out: int, **options: Any) -> Path:
    """The files are named by their number, whose last bit is the label."""
    rows = [(index, index % 2, "train" if index < count - held_out else "val") for index in range(count)]
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label", "split"), *rows])
    return dualtrain.pack(folder / "labels.csv", folder / "shards", **options).path


def scan(random: np.random.Generator, square_first: bool) -> np.ndarray:
    slices = random.integers(0, 100, (random.integers(12, 25), SIDE, SIDE, 1), dtype=np.uint8)
    first, second = np.sort(random.choice(len(slices), 2, replace=False))
    square, stripes = (first, second) if square_first else (second, first)
    slices[square, 4:12, 4:12] += 150
    slices[stripes, ::4] += 150
    return slices


def order(folder: Path, seeds: int) -> None:
    random = np.random.default_rng(0)
    for index in range(SCANS):
        np.save(folder / f"images/{index}.npy", scan(random, index % 2 == 1))
    shards = packed(folder, SCANS, HELD_OUT_SCANS, frames=True)
    for pool in ("mean", "gru", "transformer"):
        for seed in range(seeds):
            recipe = {
                "data": {"path": str(shards), "views": {"count": 24}},
                "model": {"name": "test_resnet", "pretrained": False, "view_pool": pool},
                "train": {"image_size": SIDE, "batch_size": 16, "epochs": 10, "lr": 1e-3},
                "run": {"dir": str(folder / f"{pool}-{seed}"), "seed": seed, "report": False},
            }
            started, accuracy = time.monotonic(), dualtrain.train(recipe).metrics["accuracy"]
            print(f"{pool}, seed {seed}: accuracy {accuracy:.3f} in {time.monotonic() - started:.0f} s", flush=True)


def write_slide(path: Path, random: np.random.Generator, marked: tuple[int, int] | None) -> None:
    """Tissue whose colour differs from tile to tile, with a tile of glass on every side."""
    colours = random.normal((215, 140, 180), 8, (ROWS, COLUMNS, 3)).repeat(SIDE, 0).repeat(SIDE, 1)
    tissue = colours + random.normal(0, 8, (*colours.shape[:2], 1))
    if marked:
        top, left = (SIDE * each + 4 for each in marked)
        tissue[top : top + 8, left : left + 8] = (90, 40, 140)
    pixels = np.pad(tissue.clip(0, 255).astype(np.uint8), ((SIDE, SIDE), (SIDE, SIDE), (0, 0)), constant_values=243)
    scale: dict[str, Any] = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, tile=(SIDE, SIDE), photometric="rgb", metadata=None, **scale)


def needle(folder: Path, slides: int) -> None:
    random, held_out = np.random.default_rng(0), slides // 3
    marks = {index: (int(random.integers(ROWS)), int(random.integers(COLUMNS))) for index in range(1, slides, 2)}
    for index in range(slides):
        write_slide(folder / f"images/{index}.tif", random, marks.get(index))
    shards = packed(folder, slides, held_out, mpp=0.5, tile_size=SIDE)
    for pool in ("mean", "gated_attention"):
        recipe = {
            "data": {"path": str(shards)},
            "model": {"name": "test_resnet.r160_in1k", "view_pool": pool},
            "train": {"image_size": SIDE, "batch_size": 4, "epochs": 20, "lr": 1e-3, "freeze": "backbone"},
            "hardware": {"cache_dir": str(folder / "cache")},
            "run": {"dir": str(folder / pool), "report": False},
        }
        print(f"{pool}: accuracy {dualtrain.train(recipe).metrics['accuracy']:.3f} on {held_out} slides", flush=True)
    shown = [index for index in marks if index >= slides - held_out][:10]
    (folder / "shown.csv").write_text("\n".join(["image", *map(str, shown)]))
    result = dualtrain.explain(folder / "gated_attention", folder / "shown.csv", folder / "maps")
    assert result.attention is not None
    tiles = result.attention.to_pylist()
    strongest = [max((row for row in tiles if row["id"] == str(n)), key=lambda row: row["attention"]) for n in shown]
    peaks = {"heat map": [each.peak for each in result.maps], "attention": [(row["x"], row["y"]) for row in strongest]}
    for name, places in peaks.items():
        hits = sum((y // SIDE - 1, x // SIDE - 1) == marks[n] for n, (x, y) in zip(shown, places, strict=True))
        print(f"The {name} peaks on the marked tile, one of {len(tiles) // len(shown)}, in {hits} of {len(shown)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["order", "needle"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--slides", type=int, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "images").mkdir()
        if arguments.task == "order":
            order(Path(scratch), arguments.seeds)
        else:
            needle(Path(scratch), arguments.slides)
