"""One run of the recipe that `init` writes, by whichever dualtrain is imported. It uses public functions only."""

import csv
import shutil
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
import yaml
from PIL import Image
from timm.models import get_pretrained_cfg
from torch.utils.flop_counter import FlopCounterMode

import dualtrain

_QUIET = ["data.validation=null", "run.trackers=[]", "run.report=false"]


@cache
def forward_flops(model: str, height: int, width: int) -> int:
    """Of one image. A training step counts as three times as many."""
    size = {"img_size": (height, width)} if get_pretrained_cfg(model).fixed_input_size else {}
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        timm.create_model(model, num_classes=0, **size).eval()(torch.empty(1, 3, height, width))
    return counter.get_total_flops()


def padding(images: Path, frame: Sequence[int], fit: str) -> float:
    """The share of the input's pixels that are black bars."""
    if fit != "pad":
        return 0.0
    shares = []
    for path in images.glob("*/*.png"):
        with Image.open(path) as image:
            ratio = (image.height / image.width) / (frame[0] / frame[1])
        shares.append(1 - min(ratio, 1 / ratio))
    return sum(shares) / len(shares)


def run(data: Path, seed: int, overrides: Sequence[str] = (), budget: float | None = None) -> dict[str, Any]:
    """Train on `data`/train and score `data`/test. With `budget`, train for as many epochs as fit in so many FLOPs."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        recipe = dualtrain.init(dualtrain.pack(data / "train", work / "shards").path, work / "recipe.yaml")
        settings = [*_QUIET, f"run.dir={work / 'run'}", f"run.seed={seed}", *overrides]
        if budget is not None:
            dualtrain.train(recipe, [*settings, "run.stop_at_step=1"])
            epochs = int(budget // _flops_per_epoch(work / "run", data))
            shutil.rmtree(work / "run")
            settings.append(f"train.epochs={max(1, epochs)}")
        if dualtrain.train(recipe, settings).status != "finished":
            raise SystemExit("Stopped. The same command goes on.")
        with dualtrain.predict(work / "run", data / "test", work / "test.csv").path.open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        stored = _stored(work / "run")
        truth = [Path(row["id"]).parent.name for row in rows]
        return {
            "error": sum(row["prediction"] != label for row, label in zip(rows, truth, strict=True)) / len(rows),
            "flops": stored["train"]["epochs"] * _flops_per_epoch(work / "run", data),
            "padding": padding(data / "train", stored["train"]["image_size"], stored["data"]["fit"]),
            "recipe": stored,
            "predictions": rows,
        }


def _stored(run: Path) -> dict[str, Any]:
    return yaml.safe_load((run / "recipe.yaml").read_text(encoding="utf-8"))


def _flops_per_epoch(run: Path, data: Path) -> int:
    recipe, images = _stored(run), len(list(data.glob("train/*/*.png")))
    seen = images - images % recipe["train"]["batch_size"]
    return 3 * seen * forward_flops(recipe["model"]["name"], *recipe["train"]["image_size"])
