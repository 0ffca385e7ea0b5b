import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dualtrain.layers import winograd
from dualtrain.layers.checkpointing import recompute


def error(found, exact):
    return float(((found - exact).norm() / exact.norm()).detach())


def operators(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return {str(name): flops for name, flops in counter.get_flop_counts()["Global"].items()}


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(
    "shape", [(2, 8, 4, 4), (3, 5, 7, 5), (1, 1, 1, 1), (2, 16, 1, 9), (2, 3, 14, 2), (5, 4, 61, 64), (2, 2, 100, 101)]
)
def test_output_and_gradients_equal_a_convolution_in_float64(shape, layout, monkeypatch):
    monkeypatch.setattr(winograd, "_KERNELS_AT_ONCE", 20)  # So that the six outputs come in one part, or in several.
    torch.manual_seed(0)
    x, weight = (torch.randn(size).to(memory_format=layout).requires_grad_() for size in (shape, (6, shape[1], 3, 3)))
    bias = torch.randn(6, requires_grad=True)
    exact, found = F.conv2d(x.double(), weight.double(), bias.double(), padding=1), winograd.convolve(x, weight, bias)
    arriving = torch.randn(exact.shape).to(memory_format=layout)
    gradients = [torch.autograd.grad(output, (x, weight, bias), arriving) for output in (found, exact)]
    assert max(error(found, exact), *map(error, *gradients)) < 1e-5


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_the_planner_sees_the_shapes_that_a_real_pass_makes(wanted):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 5, 6, 7), torch.randn(4, 5, 3, 3)
    arguments = x.requires_grad_(wanted[0]), weight.requires_grad_(wanted[1]), None
    assert set(torch.library.opcheck(winograd.convolve, arguments).values()) == {"SUCCESS"}


def test_a_resnet_gives_the_same_logits_under_the_same_names():
    torch.manual_seed(0)
    plain = timm.create_model("resnet10t", zero_init_last=False).eval()
    model, images = copy.deepcopy(plain), torch.randn(4, 3, 160, 128)
    winograd.use_winograd(model)
    assert "dualtrain.convolve" in operators(lambda: model(images))
    assert error(model(images), plain(images)) < 1e-5
    assert list(model.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize(
    ("options", "side", "taken"),
    [
        ({}, 16, True),
        ({"padding": "same"}, 16, False),
        ({}, 2, False),
        ({"stride": 2}, 16, False),
        ({"dilation": 2}, 16, False),
        ({"groups": 2}, 16, False),
        ({"padding": 0}, 16, False),
        ({"padding_mode": "reflect"}, 16, False),
    ],
)
def test_only_a_plain_convolution_with_enough_work_is_replaced(options, side, taken):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(128, 128, 3, **{"padding": 1} | options), torch.randn(4, 128, side, side)
    exact = layer(x)
    winograd.use_winograd(layer)
    assert ("dualtrain.convolve" in operators(lambda: layer(x))) == taken
    assert error(layer(x), exact) < 3e-6


@pytest.mark.parametrize(("keep_products", "passes"), [(True, 1), (False, 2)])
def test_recomputing_norms_does_not_repeat_the_convolution(keep_products, passes, monkeypatch):
    calls, kernels = [], winograd._kernels
    monkeypatch.setattr(winograd, "_kernels", lambda weight: calls.append(1) or kernels(weight))
    layer, x = nn.Conv2d(128, 128, 3, padding=1), torch.ones(4, 128, 16, 16)
    winograd.use_winograd(layer)
    recompute(lambda x: layer(x).sin(), x, keep_products=keep_products).sum().backward()
    assert len(calls) == passes


def test_autocast_narrows_the_layer_as_it_does_any_other():
    layer = nn.Conv2d(128, 128, 3, padding=1)
    winograd.use_winograd(layer)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(4, 128, 16, 16)).dtype == torch.bfloat16
