import pytest
import timm
import torch

import dualtrain
from dualtrain.models.freezing import frozen_names
from tests.support.network import TinyNormNet
from tests.support.reference import initial_model
from tests.support.results import read_weights


@pytest.mark.parametrize(
    ("freeze", "expected"),
    [
        (0, []),
        (3, ["stem.weight", "plain.weight", "plain.bias"]),
        (0.25, ["stem.weight", "plain.weight"]),
        (["conv", "flat.bias"], ["conv.weight", "flat.bias"]),
    ],
)
def test_counts_fractions_and_names_choose_their_tensors(freeze, expected):
    assert frozen_names(TinyNormNet(), freeze) == expected


def test_a_module_name_is_not_a_prefix_of_its_neighbours():
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(12)))
    assert frozen_names(model, ["1"]) == ["1.weight", "1.bias"]


@pytest.mark.parametrize(
    ("name", "head"), [("resnet18", {"fc"}), ("deit_tiny_distilled_patch16_224", {"head", "head_dist"})]
)
def test_the_backbone_is_all_but_the_classifiers(name, head):
    with torch.device("meta"):
        model = timm.create_model(name)
    trained = dict(model.named_parameters()).keys() - set(frozen_names(model, "backbone"))
    assert trained == {f"{module}.{kind}" for module in head for kind in ("weight", "bias")}


def test_a_frozen_backbones_weights_and_buffers_stay_bit_identical(recipe):
    before = initial_model(recipe).state_dict()
    after = read_weights(dualtrain.train(recipe, ["train.freeze=backbone", "train.weight_decay=0.1"]).dir)
    assert {name for name in before if not torch.equal(before[name], after[name])} == {"head.weight", "head.bias"}
