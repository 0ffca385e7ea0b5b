"""A user's model under `train`: the plan must not change its result."""

import pytest
import torch
from timm.models import register_model
from torch import nn

import dualtrain
from dualtrain.backends.protocol import Traits
from dualtrain.layers.norm import Grouping, RunningStatistics, regroup_norms
from dualtrain.memory.apply.policy import BLOCK, CheckpointPolicy, apply_policy
from dualtrain.memory.own_model import EagerRecomputer
from dualtrain.planning.batch_dependence import depends_on_batch
from tests.memory.test_batch_chunking import ONE_BY_ONE, TOGETHER
from tests.support.habits import Renorm
from tests.support.network import TinyNormNet
from tests.support.own_models import Applying, assert_same

MIXING = ["the batch's mean", "a flip", "a shuffle", "the first sample", "pairs", "the batch's size", "its parity"]
APART = ["dropout", "noise", "timm's stochastic depth", "a backward pass by hand", "one draw for all", "attention"]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return x


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Applying(nn.Identity())

    def forward(self, x):
        return self.block(self.block(x))


@register_model
def net_with_a_habit(habit, num_classes=3, **_):
    habits = {"mixes": lambda: Applying(lambda x: x - x.mean(0)), "counts": Counting}
    model = TinyNormNet(num_classes)
    model.stem = nn.Sequential(Renorm(3) if habit == "renormalises" else habits[habit](), model.stem)
    return model


def keys(habit):
    return {"model.name": "net_with_a_habit", "model.args": {"habit": habit}, "train.epochs": 1}


@pytest.mark.parametrize("name", [*MIXING, *APART])
def test_mixing_is_told_from_chance(name):
    function = (ONE_BY_ONE | TOGETHER)[name]
    assert depends_on_batch(nn.Identity, lambda _, images: function(images), 3, (8, 8)) == (name in MIXING)


def test_a_model_that_mixes_gets_one_group_in_each_pass(recipe):
    own = keys("mixes") | {"train.batch_size": 8, "train.norm_batch": 4}
    assert dualtrain.plan(recipe, own).to_json()["stages"][0]["micro_batch"] == 4
    with pytest.raises(dualtrain.UserError, match=r"mixes the samples.*set train\.norm_batch=8"):
        dualtrain.train(recipe, own | {"hardware.micro_batch": 8})


def test_a_batch_norm_with_its_own_forward_is_refused(recipe):
    with pytest.raises(dualtrain.UserError, match=r"stem\.0 is a Renorm"):
        dualtrain.train(recipe, keys("renormalises"))


def test_the_rehearsal_leaves_a_models_buffers_alone(recipe):
    run = dualtrain.train(recipe, keys("counts") | {"run.stop_at_step": 2, "train.norm_batch": "auto"})
    assert dualtrain.load(run.dir).module.stem[0].calls == 2


def test_a_block_that_is_called_twice_leaves_the_same_statistics_when_it_is_recomputed():
    found = []
    for policy in (CheckpointPolicy(), CheckpointPolicy({"block": BLOCK})):
        torch.manual_seed(0)
        regroup_norms(model := Twice().double(), Traits("fp32"))
        apply_policy(model, policy, EagerRecomputer(), checked=True)
        (statistics := RunningStatistics(model, Grouping())).make_room()
        model(torch.randn(4, 3, 8, 8, dtype=torch.float64)).sum().backward()
        found.append(statistics.collect())
    assert_same(*found)
