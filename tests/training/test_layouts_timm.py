"""Real networks amplify rounding, so their layouts are measured against what fp32 itself costs."""

import os
from functools import cache

import pytest
import torch

from tests.support.reference import train_plainly
from tests.support.results import read_summary, read_weights
from tests.support.scenarios import train_all
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe

pytestmark = pytest.mark.slow

SIDE = 33  # The least that leaves the last feature map more than one pixel.
SMALL_MULTIPLE = 4
# Rounding can tip a ReLU or a max-pool, which is a jump in the gradient and no error of the layout. So both are smooth.
ARGS = {"resnet18": {"act_layer": "silu", "replace_stem_pool": True}, "efficientnet_b0": {}}
# Of a batch of 16 in groups of 8: one group a pass, two, and groups that span the replicas.
MICRO_BATCHES = {"single": (8, 16), "ranks": (4,), "xla": (4,)}


def distance(weights, others, names):
    return torch.cat([(weights[name].double() - others[name].double()).flatten() for name in names]).norm().item()


@pytest.fixture(scope="module")
def recipe_of(tmp_path_factory):
    shards = pack_tiny(tmp_path_factory.mktemp("data"), 32, 1, pixels=lambda index: tiny_pixels(index, SIDE))
    keys = {"train.image_size": SIDE, "train.norm_batch": 8, "train.epochs": 1, "train.clip_grad": 1, "train.lr": 0.01}

    def recipe(model, more=()):
        return tiny_recipe(shards, "unused", {"model.name": model, "model.args": ARGS[model], **keys, **dict(more)})

    return recipe


@pytest.fixture(scope="module")
def plain(recipe_of):
    return cache(lambda model, dtype: train_plainly(recipe_of(model), dtype).weights)


@pytest.mark.parametrize(
    ("layout", "models"),
    [
        ("single", ["resnet18", "efficientnet_b0"]),
        ("ranks", ["resnet18", "efficientnet_b0"]),
        pytest.param("xla", ["resnet18"], marks=pytest.mark.xla),  # One model and 2 replicas: tracing is slow.
    ],
)
def test_layouts_differ_by_a_small_multiple_of_fp32s_own_error(recipe_of, plain, layout, models, tmp_path):
    def multiple(model, size):
        single, double = (plain(model, dtype) for dtype in (torch.float32, torch.float64))
        weights = read_weights(tmp_path / f"{model}-{size}")
        statistics = {key for key in single if "running_" in key}
        parts = (statistics, single.keys() - statistics)
        return max(distance(weights, single, keys) / distance(single, double, keys) for keys in parts)

    cases = [(model, size) for model in models for size in MICRO_BATCHES[layout]]
    recipes = {f"{model}-{size}": recipe_of(model, {"hardware.micro_batch": size}) for model, size in cases}
    optimised = os.environ["XLA_FLAGS"].replace("level=0", "level=2")  # With so many weights, that pays.
    train_all(layout, tmp_path, recipes, replicas=2, env={"XLA_FLAGS": optimised})
    for model, size in cases:
        assert multiple(model, size) < SMALL_MULTIPLE, (model, size)
    for name in recipes:
        assert len(set(read_summary(tmp_path / name)["replica_checksums"])) == 1
