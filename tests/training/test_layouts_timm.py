"""Real networks amplify rounding, so their layouts are measured against what fp32 itself costs."""

from functools import cache

import pytest
import torch

from tests.support.reference import train_plainly
from tests.support.results import read_summary, read_weights
from tests.support.scenarios import train_all
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe

MODELS = ("resnet18", "efficientnet_b0")
SIDE = 33  # The least that leaves the last feature map more than one pixel.
SMALL_MULTIPLE = 4
# Of a batch of 16 in groups of 8: one group a pass, two, and groups that span the replicas.
MICRO_BATCHES = {"single": (8, 16), "accelerate": (4,), "xla": (2,)}


def distance(weights, others, names):
    return torch.cat([(weights[name].double() - others[name].double()).flatten() for name in names]).norm().item()


@pytest.fixture(scope="module")
def recipe_of(tmp_path_factory):
    shards = pack_tiny(tmp_path_factory.mktemp("data"), 32, 1, pixels=lambda index: tiny_pixels(index, SIDE))
    keys = {"train.image_size": SIDE, "train.norm_batch": 8, "train.epochs": 1, "train.clip_grad": 1, "train.lr": 0.01}
    return lambda model, more=(): tiny_recipe(shards, "unused", {"model.name": model, **keys, **dict(more)})


@pytest.fixture(scope="module")
def plain(recipe_of):
    return cache(lambda model, dtype: train_plainly(recipe_of(model), dtype).weights)


@pytest.mark.parametrize("layout", ["single", "accelerate", pytest.param("xla", marks=pytest.mark.xla)])
def test_layouts_differ_by_a_small_multiple_of_fp32s_own_error(recipe_of, plain, layout, tmp_path):
    recipes = {
        f"{model}-{size}": recipe_of(model, {"hardware.micro_batch": size})
        for model in MODELS
        for size in MICRO_BATCHES[layout]
    }
    train_all(layout, tmp_path, recipes)
    for name, recipe in recipes.items():
        single, double = (plain(recipe.model.name, dtype) for dtype in (torch.float32, torch.float64))
        weights = read_weights(tmp_path / name)
        statistics = {key for key in single if "running_" in key}
        for keys in (statistics, single.keys() - statistics):
            assert distance(weights, single, keys) < SMALL_MULTIPLE * distance(single, double, keys), name
        assert len(set(read_summary(tmp_path / name)["replica_checksums"])) == 1
