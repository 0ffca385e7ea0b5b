import json
import re

import jsonschema
import pytest
import yaml

import dualtrain
from dualtrain.recipe.json_schema import schema_text
from tests.support.layouts import ROOT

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
