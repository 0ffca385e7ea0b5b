"""`dualtrain.demo`: the whole job on generated pictures, with no network."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from PIL import Image, ImageDraw

from dualtrain.commands.pack import pack
from dualtrain.commands.predict import PredictResult, predict
from dualtrain.commands.train import RunResult, train
from dualtrain.data.shards import MANIFEST
from dualtrain.errors import RunError, UserError

_SHAPES = ("cross", "disc", "ring")
_SAMPLES = 640
_MARKER = ".dualtrain-demo"


@dataclass(frozen=True)
class DemoResult:
    recipe: Path
    run: RunResult
    predictions: PredictResult


def demo(out: str | Path = "dualtrain-demo") -> DemoResult:
    """Draw shapes, pack them, train a small model to tell them apart, and predict. Safe to repeat."""
    folder = Path(out).expanduser().resolve()
    recipe = prepare_demo(folder)
    run = train(recipe)
    if run.status != "finished":
        raise RunError(f"The demo stopped at step {run.step}. The same command again finishes it.")
    return DemoResult(recipe, run, predict(run.dir, folder / "images", folder / "predictions.csv"))


def prepare_demo(folder: Path) -> Path:
    """Write the pictures, the shards and the recipe, whose path is returned."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _MARKER).exists():
            raise UserError(f"{folder} holds files that are not the demo's. Choose another --out.")
        (folder / _MARKER).touch()
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Choose another --out.") from None
    recipe = folder / "recipe.yaml"
    if not recipe.exists():
        if not (folder / "shards" / MANIFEST).exists():
            pack(_draw_data_set(folder), folder / "shards", size=64)
        recipe.write_text(yaml.safe_dump(_recipe(folder), sort_keys=False), encoding="utf-8")
    return recipe


def _recipe(folder: Path) -> dict[str, object]:
    return {
        "data": {"path": str(folder / "shards"), "validation": {"column": "split", "value": "val"}},
        # Two blocks and small normalisation groups keep a rehearsal on 8 XLA replicas short.
        "model": {"name": "resnet18", "pretrained": False, "args": {"layers": [1, 1, 0, 0], "channels": [32] * 4}},
        "augment": {"crop_scale": [0.8, 1.0], "flip": "both"},
        "train": {"image_size": 32, "batch_size": 64, "norm_batch": 8, "epochs": 5, "lr": 1e-2, "warmup_epochs": 1},
        "run": {"dir": str(folder / "run")},
    }


def _draw_data_set(folder: Path) -> Path:
    random = np.random.default_rng(0)
    (folder / "images").mkdir(exist_ok=True)
    table = folder / "labels.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", "split"])
        for index in range(_SAMPLES):
            name, shape = f"{index:04d}.jpg", _SHAPES[index % len(_SHAPES)]
            _draw(shape, random).save(folder / "images" / name, quality=90)
            writer.writerow([name, shape, "val" if index % 5 == 0 else "train"])
    return table


def _draw(shape: str, random: np.random.Generator) -> Image.Image:
    height, width = random.integers(72, 97, 2)
    image = Image.fromarray(random.integers(0, 110, (height, width, 3), np.uint8))
    radius = int(random.integers(18, 28))
    x, y = (int(random.integers(radius, side - radius)) for side in (width, height))
    colour, box = (
        tuple(random.integers(150, 256, 3).tolist()),
        (x - radius, y - radius, x + radius, y + radius),
    )
    pen = ImageDraw.Draw(image)
    if shape == "cross":
        pen.line((x - radius, y, x + radius, y), colour, width=7)
        pen.line((x, y - radius, x, y + radius), colour, width=7)
    else:
        pen.ellipse(box, fill=colour if shape == "disc" else None, outline=colour, width=5)
    return image
