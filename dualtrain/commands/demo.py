"""`dualtrain.demo`: the whole job on generated pictures, with no network."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from dualtrain.backends.selection import choose_launcher
from dualtrain.commands.pack import pack
from dualtrain.commands.predict import PredictResult, predict
from dualtrain.commands.train import RunResult, train
from dualtrain.data.shards import MANIFEST
from dualtrain.errors import RunError, UserError
from dualtrain.inference.destination import PREDICTIONS
from dualtrain.notebook_display import Shown
from dualtrain.planning.planner import closest_phase
from dualtrain.recipe.loading import load_recipe
from dualtrain.system.outputs import Written, check_output, write_text
from dualtrain.training.job import Job
from dualtrain.training.machines import agreed_target

_LINES = ("across", "down")
_SAMPLES, _SIDE = 120, 1024
_NARROW = {"layers": [1], "channels": [8], "stem_chs": 16}
_SHARE_OF_PLAIN_MEMORY = 0.7
"""Smaller budgets fit too, but this model then takes over twice the work."""
_MARKER, _KIND = ".dualtrain-demo", "a file of the demo"


@dataclass(frozen=True)
class DemoResult(Shown):
    """What `demo` made: its recipe, its run and its predictions."""

    recipe: Path
    run: RunResult
    predictions: PredictResult
    plain_bytes: int = 0
    """What a step would need of a device without activation checkpointing."""
    budget_bytes: int = 0
    extra_compute: float = 0
    """The estimated work that the checkpointing adds, as a share of a plain step."""


def demo(out: str | Path = "dualtrain-demo") -> DemoResult:
    """Learn which way lines of one pixel run in large pictures, with activation checkpointing. Safe to repeat."""
    folder = Path(out).expanduser().resolve()
    recipe = prepare_demo(folder)
    check_output(folder / "predictions.csv", PREDICTIONS)
    plain, budget, extra_compute = _choose_budget(recipe)
    run = train(recipe, {"hardware.memory": f"{budget}B"})
    if run.status != "finished":
        raise RunError(f"The demo stopped at step {run.step}. The same command again finishes it.")
    predictions = predict(run.dir, folder / "images", folder / "predictions.csv")
    return DemoResult(recipe, run, predictions, plain, budget, extra_compute)


def _choose_budget(path: Path) -> tuple[int, int, float]:
    """The bytes of a plain step, a smaller budget that fits, and the extra work under it."""
    recipe = load_recipe(path)
    phase_model, target = Job.prepare(recipe).phase_models[0], choose_launcher(recipe.hardware).launch(agreed_target)
    plain = closest_phase(phase_model, target, target.capacity_bytes)
    budget = target.predicted_bytes(int(plain.tensor_bytes * _SHARE_OF_PLAIN_MEMORY))
    plan = closest_phase(phase_model, target, budget)
    return plain.predicted_bytes, max(budget, plan.predicted_bytes), plan.extra_compute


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
            pack(_draw_data_set(folder), folder / "shards", part="1/1")  # All of it, also in a Slurm job array.
        write_text(recipe, yaml.safe_dump(_recipe(folder), sort_keys=False), _KIND)
    return recipe


def _recipe(folder: Path) -> dict[str, object]:
    return {
        "data": {"path": str(folder / "shards"), "validation": {"column": "split", "value": "val"}},
        "model": {"name": "resnetv2_18", "pretrained": False, "args": _NARROW},
        "augment": {"crop_scale": [1.0, 1.0], "flip": "both"},
        "train": {"image_size": _SIDE, "batch_size": 8, "epochs": 3, "lr": 2e-2, "warmup_epochs": 0.5},
        "run": {"dir": str(folder / "run")},
    }


def _draw_data_set(folder: Path) -> Path:
    random = np.random.default_rng(0)
    (folder / "images").mkdir(exist_ok=True)
    table = folder / "labels.csv"
    written = Written(folder)
    with written.replacing(table, _KIND) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", "split"])
        for index in range(_SAMPLES):
            name, lines = f"{index:04d}.png", _LINES[index % 2]
            with written.replacing(folder / "images" / name, _KIND) as image:
                _draw(lines, random).save(image, compress_level=1)
            writer.writerow([name, lines, "val" if index % 5 == 0 else "train"])
    return table


def _draw(lines: str, random: np.random.Generator) -> Image.Image:
    """Clouds, and a soft patch in which every other line is brighter. Shrinking the picture averages those away."""
    clouds = Image.fromarray(random.integers(70, 180, (16, 16), np.uint8)).resize(
        (_SIDE, _SIDE), Image.Resampling.BICUBIC
    )
    y, x = np.ogrid[:_SIDE, :_SIDE]
    middle = random.uniform(0.3, 0.7, 2) * _SIDE
    patch = np.exp(-((((y - middle[0]) ** 2 + (x - middle[1]) ** 2) / (0.25 * _SIDE) ** 2) ** 2))
    pattern = ((y if lines == "across" else x) + random.integers(2)) % 2 - 0.5
    pixels = np.asarray(clouds) + 60 * patch * pattern + random.normal(0, 3, patch.shape)
    return Image.fromarray(pixels.round().astype(np.uint8))
