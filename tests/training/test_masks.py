"""Segmentation gives one result on every layout."""

import pytest

import dualtrain
from tests.support.masks import mask_recipe, pack_scenes
from tests.support.results import largest_difference, read_summary, read_weights
from tests.support.scenarios import observations, train_all

pytest.importorskip("segmentation_models_pytorch")
SHORT = {"train.optimizer": "sgd", "train.batch_size": 16, "train.norm_batch": 16}
SETTINGS = {
    "unet": SHORT,
    "fpn": SHORT | {"model.decoder": "fpn", "data.fit": "pad", "augment.rotate": 20},
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_replicas_learn_and_score_the_same_and_xla_does_not_fall_back(tmp_path, layout):
    shards = pack_scenes(tmp_path)
    recipes = {name: mask_recipe(shards, tmp_path / f"alone-{name}", keys) for name, keys in SETTINGS.items()}
    train_all(layout, tmp_path, recipes, replicas=2)
    for name, recipe in recipes.items():
        alone = dualtrain.train(recipe)
        assert largest_difference(read_weights(tmp_path / name), read_weights(alone.dir)) < 1e-3, name
        assert read_summary(tmp_path / name)["metrics"] == pytest.approx(alone.metrics, abs=0.01)
        assert layout != "xla" or observations(tmp_path, name)[0]["after"]["fallbacks"] == []
