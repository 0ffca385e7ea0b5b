import copy

import pytest
import torch
from timm.layers import CondConv2d, Conv2dSame, Linear, ScaledStdConv2dSame, StdConv2d
from torch import nn

import dualtrain
from dualtrain.models.lora import add_lora, merged
from dualtrain.recipe.schema import Lora
from tests.support.own_models import assert_same


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 6)

    def forward(self, x):
        return x @ self.inner.weight


class Attending(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x[:, 0], x[:, 0], x[:, 0])[0]


class Routing(CondConv2d):
    def forward(self, x):
        return super().forward(x, x.new_ones(len(x), self.num_experts))


LAYERS = {
    "standardised": lambda: StdConv2d(4, 4, 3),
    "scaled and standardised": lambda: ScaledStdConv2dSame(4, 4, 3, stride=2),
    "padded as in TensorFlow": lambda: Conv2dSame(4, 4, 3, stride=2),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, groups=4),
    "reflecting": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 2, 2),
    "conditional": lambda: Routing(4, 4),
    "timm's linear": lambda: Linear(6, 6),
    "read and never called": Reading,
    "torch's attention": lambda: Attending(6, 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_named_layer_learns_and_merges_into_the_plain_model(name):
    torch.manual_seed(0)
    plain, images = nn.Sequential(LAYERS[name](), nn.PReLU()), torch.randn(2, 4, 6, 6, dtype=torch.float64)
    add_lora(model := copy.deepcopy(plain), Lora(rank=2, alpha=4, layers=["0"]), 0)
    plain, model = plain.double(), model.double()
    assert_same(model(images), plain(images))
    before = copy.deepcopy(plain.state_dict())
    model(images).sin().sum().backward()
    torch.optim.SGD([each for key, each in model.named_parameters() if "lora" in key], 0.1).step()
    plain.load_state_dict(merged(model.state_dict()))
    assert_same(model(images), plain(images))
    weights = [key for key, each in before.items() if key.endswith("weight") and each.dim() > 1]
    assert weights and not any(torch.equal(before[key], plain.state_dict()[key]) for key in weights)


def test_a_layer_without_one_weight_is_refused():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(dualtrain.UserError, match="0 is a ParametrizedLinear"):
        add_lora(model, Lora(), 0)
