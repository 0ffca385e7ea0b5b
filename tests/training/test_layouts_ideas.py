"""Every augmentation, a host transform and LoRA give one result on any layout, and across a stop."""

import shutil

import pytest

import dualtrain
from tests.support.layouts import ROOT
from tests.support.results import largest_difference, read_weights
from tests.support.scenarios import observations, train_all
from tests.support.tasks import EFFECTS
from tests.support.tiny import tiny_recipe

pytestmark = pytest.mark.slow

PLUGIN = ROOT / "examples/plugins/albumentations_transform.py"
KEYS = {
    "augment": EFFECTS | {"transforms": "pipeline"},
    "model.lora": {"layers": "*", "also_train": "*.bias"},
    "train.lr_scale": {"head": 2},
    "train.epochs": 3,
}


@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_a_run_begun_alone_and_resumed_on_replicas_equals_an_unbroken_one(tiny_shards, tmp_path, layout):
    pytest.importorskip("albumentations")
    recipe = tiny_recipe(tiny_shards, tmp_path / "alone", KEYS)
    alone = dualtrain.train(recipe, plugins=PLUGIN)
    dualtrain.train(recipe, {"run.dir": tmp_path / "resumed", "run.stop_at_step": 2}, plugins=PLUGIN)
    shutil.copy(PLUGIN, tmp_path)
    train_all(layout, tmp_path, {"resumed": recipe}, replicas=2)
    assert largest_difference(read_weights(tmp_path / "resumed"), read_weights(alone.dir)) < 1e-4
    if layout == "xla":
        seen = observations(tmp_path, "resumed")[0]
        assert seen["after"]["fallbacks"] == [] and len({each["compilations"] for each in seen["steps"][3:]}) == 1
