"""What the protocol offers beyond the shipped tasks: named targets that move with their image, and a decoder."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import dualtrain
from dualtrain.backends.protocol import Traits
from dualtrain.data.tables.numbers import numbers
from dualtrain.evaluation.evaluator import Evaluator, SampleRows
from dualtrain.evaluation.metric import Metric
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.draws import draw
from dualtrain.loading.loader import empty_batch
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.task import TaskKind
from dualtrain.tasks.base import Task
from dualtrain.tasks.kinds import task_types
from dualtrain.tasks.predictions import Predictions
from dualtrain.transforms.augment import augmented
from dualtrain.transforms.geometry import Geometry
from dualtrain.transforms.resample import resample
from tests.support.tables import write_table

MOVES = {"crop_scale": (0.7, 1), "flip": "both", "quarter_turns": True, "rotate": 30, "shear": 10, "shift": 0.05}


def test_the_recipe_knows_the_kind_of_each_task():
    assert set(get_args(TaskKind)) == set(task_types())


def test_only_tasks_and_the_recipe_name_a_kind_of_task():
    root, named = Path(dualtrain.__file__).parent, re.compile(rf"""["']({"|".join(task_types())})["']""")
    files = {path.relative_to(root).as_posix() for path in root.rglob("*.py") if named.search(path.read_text("utf-8"))}
    # In these two, "segmentation" is a user's folder and a key of COCO's JSON.
    homonyms = {"packing/folders.py", "packing/masks/polygons.py"}
    assert {name.partition("/")[0] for name in files - homonyms} == {"tasks", "recipe", "migrations.py"}


@pytest.mark.parametrize(("size", "turns"), [((64, 64), True), ((48, 80), False)])
def test_points_and_masks_move_with_their_image(size, turns):
    augment, count, (height, width) = Augment(**MOVES | {"quarter_turns": turns}), 16, (60, 90)
    batch = empty_batch(Canvas(1, height, width), count, lambda shape, dtype: torch.zeros(shape, dtype=dtype))
    batch.pixels[..., 22:26, 50:54] = 255
    batch.sizes[:] = torch.tensor([height, width])
    sizes = np.tile([height, width], (count, 1))
    batch.windows[:, 0] = torch.from_numpy(Cropping(size, "pad", augment).augmented(sizes, 0, 0, np.arange(count)))
    batch.draws[:] = torch.from_numpy(draw(augment, size, 0, 0, count, 1))
    images = augmented(resample(batch, size, torch.float32), batch, augment)
    geometry = Geometry(batch, size, augment, Traits("fp32"))
    assert torch.allclose(geometry.masks(batch.pixels[:, 0] / 255), images, atol=1e-4)
    y, x = torch.meshgrid(*((torch.arange(side) + 0.5) / side for side in size), indexing="ij")
    centres = torch.stack([(images[:, 0] * each).sum((1, 2)) / images.sum((1, 2, 3)) for each in (x, y)], 1)
    points = geometry.points(torch.tensor([52 / width, 24 / height]).expand(count, 1, 2))
    assert centres.std(0).min() > 0.05 and torch.allclose(points[:, 0], centres, atol=0.004)


class HeatMap(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.layer, self.wanted = nn.Conv2d(channels, 1, 1), [0]

    def forward(self, feature_maps, images):
        return self.layer(feature_maps[0])


@dataclass(frozen=True)
class Spot(Task):
    """Finds a bright spot. It takes regression's name, since a recipe accepts only those of the package."""

    kind, metrics, default_metrics = "regression", {"error": Metric(lower_is_better=True)}, ["error"]

    @classmethod
    def read(cls, columns):
        return cls(["x", "y"]), np.stack([numbers(columns.table, name, columns.key) for name in columns.names], 1)

    @property
    def target_shapes(self):
        return {"point": (1, 2), "brightness": ()}

    def transform(self, targets, geometry):
        return targets | {"point": geometry.points(targets["point"])}

    def decoder(self, feature_maps, channels, settings):
        return HeatMap(feature_maps[0].channels)

    def loss(self, options):
        return lambda outputs, targets: (
            F.l1_loss(self.activate(outputs.flatten(1)), targets["point"][:, 0], reduction="none").sum(1)
            * targets["brightness"]
        )

    def activate(self, outputs):
        chances, centres = outputs.softmax(1).view(-1, 16, 16), (torch.arange(16) + 0.5) / 16
        return torch.stack([chances.sum(1) @ centres, chances.sum(2) @ centres], 1)

    def unflipped(self, activations, axes):
        return torch.where(torch.tensor([3 in axes, 2 in axes]), 1 - activations, activations)

    def evaluator(self, settings, cases):
        return SpotEvaluator(settings, cases, self)

    def describe(self, truth):
        return [f"{x:.2f} {y:.2f}" for x, y, *_ in truth]

    def predictions(self, settings, ids, scores, threshold):
        return Predictions(ids, self.describe(scores), self.names, scores)


class SpotEvaluator(Evaluator):
    def losses(self, scores, thresholds):
        return np.abs(scores - self.cases.truth[:, :2]).mean(1)

    def sample_rows(self, tables, best, thresholds):
        texts = map(self.task.describe, (self.cases.truth, tables[best]))
        return SampleRows(*texts, self.losses(tables[best], thresholds), {})


@pytest.mark.slow
def test_a_task_with_a_decoder_and_moving_targets_trains_predicts_and_is_evaluated(tmp_path, monkeypatch):
    monkeypatch.setitem(task_types(), "regression", Spot)
    rows, random = [], np.random.default_rng(0)
    for number in range(80):
        (x, y), pixels = random.integers(8, 24, 2), random.integers(60, size=(32, 32, 3), dtype=np.uint8)
        pixels[y - 2 : y + 2, x - 2 : x + 2] = 255
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        rows.append({"image": f"{number}.png", "x": x / 32, "y": y / 32, "brightness": 1})
    shards = dualtrain.pack(write_table(tmp_path / "labels.csv", rows), tmp_path / "shards").path
    recipe = {
        "data": {"path": str(shards), "label": ["x", "y", "brightness"], "validation": {"folds": 5}, "fit": "pad"},
        "task": {"kind": "regression"},
        "model": {"name": "test_resnet", "pretrained": False},
        "augment": MOVES,
        "train": {"image_size": 32, "batch_size": 8, "epochs": 4, "lr": 0.03},
        "run": {"dir": str(tmp_path / "run"), "report": False},
    }
    result = dualtrain.train(recipe)
    assert result.metrics["error"] < 0.04  # The centre would be 0.125 off.
    assert dualtrain.evaluate(result.dir).metrics["error"].value == pytest.approx(result.metrics["error"])
    found = dualtrain.load(result.dir, flips="both")([tmp_path / row["image"] for row in rows[:8]])
    assert np.abs(found - [[row["x"], row["y"]] for row in rows[:8]]).mean() < 0.04
