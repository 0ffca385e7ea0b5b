import json
import math
import re

import jsonschema
import numpy as np
import pytest
import yaml

import dualtrain
from dualtrain.backends.targets import TARGET_NAMES
from dualtrain.commands.init import speeds
from dualtrain.recipe.json_schema import schema_text
from dualtrain.units import parse_seconds
from tests.support.layouts import ROOT
from tests.support.scans import save_set

SCHEMA = json.loads(schema_text())


def as_an_editor_reads(text):
    """YAML 1.2 takes 1e-3 for a number."""
    return yaml.safe_load(re.sub(r"\b(\d)e-", r"\1.0e-", text))


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_is_copied_and_suits_the_schema(tmp_path, path):
    copy = dualtrain.init(path.stem, tmp_path / "mine.yaml")
    assert dualtrain.load_recipe(copy) == dualtrain.load_recipe(path) and "configs/" not in copy.read_text()
    jsonschema.validate(as_an_editor_reads(copy.read_text()), json.loads((tmp_path / "recipe.schema.json").read_text()))
    with pytest.raises(dualtrain.UserError, match="choose another name"):
        dualtrain.init(path.stem, copy)


def test_the_schema_is_current_and_flags_an_unknown_key():
    assert json.loads((ROOT / "configs/recipe.schema.json").read_text()) == SCHEMA, "run `make docs`"
    with pytest.raises(jsonschema.ValidationError, match="epoch"):
        jsonschema.validate({"data": {"path": "x"}, "model": {"name": "x"}, "train": {"epoch": 1}}, SCHEMA)


@pytest.mark.parametrize(("label", "kind"), [(None, "multiclass"), ("Secret", "binary"), ("soft_red", "regression")])
def test_a_recipe_from_shards_takes_their_label_and_split_and_trains(table_shards, tmp_path, label, kind):
    path = dualtrain.init(table_shards, tmp_path / "recipe.yaml", label=label)
    recipe = dualtrain.load_recipe(path)
    assert (recipe.task.kind, recipe.data.validation.column, recipe.data.validation.value) == (kind, "split", "val")
    small = {"model": {"name": "tiny_norm_net", "pretrained": False}, "train.epochs": 1, "run.report": False}
    assert dualtrain.train(path, small | {"run.dir": tmp_path / "run"}).status == "finished"


@pytest.fixture(scope="module")
def large_shards(tmp_path_factory):
    """100 images of 512x1024 px."""
    folder = tmp_path_factory.mktemp("large")
    images = [np.full((512, 1024), index, np.uint8) for index in range(100)]
    return dualtrain.pack(save_set(folder, images, label="ab" * 50), folder / "shards").path


def pixels_trained(recipe):
    return sum(stage.train.epochs * math.prod(stage.train.image_size) for stage in recipe.stage_recipes())


def test_more_hours_or_a_faster_card_buy_more_and_the_estimate_fits(large_shards, tmp_path, capsys):
    recipes = []
    for hours, target in ((0.037, "t4"), (0.04, "t4"), (0.04, "a100"), (8, "t4")):
        path = dualtrain.init(large_shards, tmp_path / f"{hours}-{target}.yaml", hours=hours, target=target)
        estimate = re.search(rf"Estimate: (\w+) on {target}.*RTX 3090", capsys.readouterr().err)[1]
        jsonschema.validate(as_an_editor_reads(path.read_text()), SCHEMA)
        recipes.append(recipe := dualtrain.load_recipe(path))
        assert parse_seconds(estimate) < parse_seconds(recipe.run.time_limit) == pytest.approx(hours * 3600)
        assert estimate in path.read_text() and not recipe.hardware.model_fields_set
    work = list(map(pixels_trained, recipes))
    assert work == sorted(set(work)) and recipes[-1].train.image_size == (512, 1024)


def test_every_target_has_a_speed():
    assert set(speeds.PEAKS) == set(TARGET_NAMES)


@pytest.mark.slow
def test_without_a_target_the_estimate_follows_steps_that_are_timed_here(tiny_shards, tmp_path, monkeypatch, capsys):
    timed = []

    def train_a_small_model(recipe, changes):
        timed.append(run := dualtrain.train(recipe, changes | {"model.name": "tiny_norm_net"}))
        return run

    monkeypatch.setattr(speeds, "train", train_a_small_model)
    recipe = dualtrain.load_recipe(dualtrain.init(tiny_shards, tmp_path / "recipe.yaml", hours=1))
    assert f"({timed[-1].summary['images_per_second']:,.1f} samples/s)" in capsys.readouterr().err
    assert recipe.train.epochs == 20 and not timed[-1].dir.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "t4"}, "give that too"),
        ({"hours": 0}, "above 0"),
        ({"hours": math.nan}, "above 0"),
        ({"hours": "8h"}, "must be a number"),
        ({"hours": 1, "target": "t5"}, "use one of p100, t4"),
        ({"hours": 0.001, "target": "t4"}, "Give at least 0.03"),
        ({"hours": 1, "source": "starter"}, "needs packed data"),
    ],
)
def test_hours_that_cannot_be_met_are_refused(tiny_shards, tmp_path, options, message):
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.init(**{"source": tiny_shards, "out": tmp_path / "recipe.yaml"} | options)
    assert not (tmp_path / "recipe.yaml").exists()
