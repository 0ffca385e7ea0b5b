import copy

import pytest
import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torchvision.ops import stochastic_depth

from dualtrain.memory.apply.chunking_check import separable_operators
from dualtrain.memory.apply.policy import BLOCK, NORMS, CheckpointPolicy, apply_policy
from dualtrain.memory.own_model import EagerRecomputer
from tests.support.own_models import Applying, UNet, after_passes, assert_same


class Rescaled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient / gradient.norm())


ONE_BY_ONE = {
    "nothing": lambda x: x,
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x, 0.3, inplace=True),
    "dropout with channels last": lambda x: F.dropout(x.contiguous(memory_format=torch.channels_last), 0.3),
    "dropout of windows": lambda x: F.dropout(x.reshape(-1, 4, 4), 0.3).view(x.shape),
    "dropout of channels": lambda x: F.dropout2d(x, 0.3),
    "timm's stochastic depth": DropPath(0.5),
    "torchvision's": lambda x: stochastic_depth(x, 0.5, "row"),
    "transformers'": lambda x: x * (0.5 + torch.rand((len(x), 1, 1, 1), dtype=x.dtype)).floor(),
    "noise": lambda x: x + torch.randn_like(x),
    "a norm of one value an image": lambda x: (
        x * F.batch_norm(x.mean((2, 3)), None, None, training=True)[..., None, None]
    ),
    "instance norm": F.instance_norm,
    "group norm": lambda x: F.group_norm(x, 4),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "pooling": lambda x: F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear"),
}
TOGETHER = {
    "the batch's mean": lambda x: x - x.mean(0),
    "the largest of all": lambda x: x / x.max(),
    "a softmax over samples": lambda x: x.softmax(0),
    "a flip": lambda x: x + x.flip(0),
    "a roll": lambda x: x + x.roll(1),
    "a shuffle": lambda x: x + x[torch.randperm(len(x))],
    "the first sample": lambda x: x + x[:1],
    "pairs": lambda x: x * (x.flatten(1) @ x.flatten(1).T).mean(1).view(-1, 1, 1, 1),
    "attention across samples": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 2)] * 3).transpose(0, 2),
    "the batch's size": lambda x: x / len(x),
    "its root": lambda x: x / len(x) ** 0.5,
    "its parity": lambda x: x if len(x) % 2 else -x,
    "a backward pass by hand": Rescaled.apply,
    "a sample's place": lambda x: x * torch.arange(len(x)).view(-1, 1, 1, 1),
    "one draw for all": lambda x: x * torch.rand(1),
    "a draw that can't be cut": lambda x: x * torch.bernoulli(x.detach().sigmoid()),
    "dropout in attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    "a norm by hand": lambda x: (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True),
    "another's weight": lambda x: x * torch.ones(1, requires_grad=True),
}


def saving(model, policy):
    model = copy.deepcopy(model)
    apply_policy(model, policy, EagerRecomputer())
    return model


def images(count=5):
    return (torch.randn(count, 3, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 3,)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ONE_BY_ONE)
def test_a_block_in_batch_chunks_has_the_plain_results_masks_and_statistics(name, size):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), Applying(ONE_BY_ONE[name])).double()
    in_parts = saving(model, CheckpointPolicy({"1": f"parts-{size}"}))
    assert_same(after_passes(in_parts, images()), after_passes(model, images()))


@pytest.mark.parametrize("name", [*ONE_BY_ONE, *TOGETHER])
def test_only_what_treats_samples_one_by_one_is_separable(name):
    with FakeTensorMode():
        block = Applying((ONE_BY_ONE | TOGETHER)[name])
        operators = separable_operators(block, [block], lambda count: ((torch.empty(count, 3, 8, 8),), {}), (1, 5))
    assert (operators is not None) == (name in ONE_BY_ONE)


@pytest.mark.parametrize(
    "policy",
    [
        CheckpointPolicy({"": "parts-2"}),
        CheckpointPolicy({"": BLOCK, "downs.0": "parts-1", "downs.1": NORMS, "joins.0": BLOCK, "joins.1": "parts-3"}),
        CheckpointPolicy(runs=((("downs.2", "dropout"), BLOCK), (("downs.2.0", "downs.2.1", "downs.2.2"), "parts-2"))),
    ],
)
@pytest.mark.parametrize("momentum", [0.3, None])
def test_nested_policies_count_each_batch_once(policy, momentum):
    model = UNet().double()
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.momentum = momentum
    model.downs[0][0].weight.requires_grad_(False)
    model.joins[1][1].eval()
    assert_same(after_passes(saving(model, policy), images()), after_passes(model, images()))


@pytest.mark.parametrize("first", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("second", [torch.contiguous_format, torch.channels_last])
def test_one_image_has_the_right_gradient_in_any_layout(first, second):
    class Relaid(nn.BatchNorm2d):
        def forward(self, x):
            x = super().forward(x.contiguous(memory_format=first).view(x.shape))
            return x.view(x.shape).contiguous(memory_format=second).sin()

    model = nn.Sequential(nn.Conv2d(3, 3, 1), Relaid(3)).double()
    assert_same(
        after_passes(saving(model, CheckpointPolicy({"1": "parts-1"})), images()), after_passes(model, images())
    )


def test_a_part_is_all_that_the_layers_see_with_gradients_or_without():
    lengths = set()
    model = saving(Applying(lambda x: lengths.add(len(x)) or x).double(), CheckpointPolicy({"": "parts-2"}))
    model(*images()).sum().backward()
    with torch.no_grad():
        model.eval()(*images())
    assert lengths == {2, 1}


def test_under_autocast_every_weight_gets_its_gradient():
    def cast(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x.float()).float()

    model = Applying(nn.Dropout(0.2))
    found, plain = (
        after_passes(each, images(), 1, cast) for each in (saving(model, CheckpointPolicy({"": "parts-2"})), model)
    )
    for name in ("first.weight", "norm.weight", "last.weight"):
        assert (found["gradients"][name] - plain["gradients"][name]).norm() < 0.05 * plain["gradients"][name].norm()


def test_a_weights_hook_is_applied_once():
    def halving(model, x):
        model.first.weight.register_hook(lambda gradient: gradient / 2)
        return model(x)

    model = Applying(nn.Identity()).double()
    assert_same(
        *(
            after_passes(each, images(), 1, halving)
            for each in (saving(model, CheckpointPolicy({"": "parts-2"})), model)
        )
    )


def test_attention_that_takes_one_tensor_thrice_can_be_recomputed_within_a_recomputation():
    model, inputs = nn.TransformerEncoderLayer(8, 2, 8).double(), (images()[0][:, 0],)
    assert_same(
        after_passes(saving(model, CheckpointPolicy({"": BLOCK, "self_attn": BLOCK})), inputs),
        after_passes(model, inputs),
    )


def test_a_hook_within_sees_the_whole_batch():
    model, seen = saving(Applying(nn.Identity()).double(), CheckpointPolicy({"": "parts-1"})), []
    model.norm.register_forward_hook(lambda *call: seen.append(len(call[2])))
    model(*images())
    assert seen == [5]
