import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dualtrain.models.heads import TaskHead
from dualtrain.models.sequence import WIDTH, BidirectionalGru, Transformer
from dualtrain.recipe.schema import Model
from tests.support.tiny import encoding_of


def mask_of(lengths, padded):
    return torch.arange(padded) < torch.tensor(lengths)[:, None]


def torchs_gru(ours):
    gru = nn.GRU(WIDTH, WIDTH, batch_first=True, bidirectional=True)
    cells = {"_l0": ours.forwards, "_l0_reverse": ours.backwards}
    gru.load_state_dict({name + end: each for end, cell in cells.items() for name, each in cell.state_dict().items()})
    return gru


@torch.no_grad()
def test_the_gru_equals_torchs_on_each_bag_without_its_padding():
    torch.manual_seed(0)
    gru, images, lengths = BidirectionalGru(), torch.randn(3, 300, WIDTH), [1, 200, 256]
    for own, found, length in zip(images, gru(images, mask_of(lengths, 300), None), lengths, strict=True):
        torch.testing.assert_close(found[:length], torchs_gru(gru)(own[:length])[0])


@torch.no_grad()
def test_in_a_long_bag_each_direction_starts_one_block_earlier():
    torch.manual_seed(0)
    gru, images = BidirectionalGru(), torch.randn(700, WIDTH)
    for cell in (gru.forwards, gru.backwards):
        cell.bias_hh[WIDTH : 2 * WIDTH] += 5  # So that it remembers where it began.
    found = gru(images[None], mask_of([700], 700), None)[0, 256:384]
    torch.testing.assert_close(found[:, :WIDTH], torchs_gru(gru)(images[128:384])[0][128:, :WIDTH])
    torch.testing.assert_close(found[:, WIDTH:], torchs_gru(gru)(images[256:512])[0][:128, WIDTH:])


@torch.no_grad()
@pytest.mark.parametrize("length", [9, 800])
def test_a_transformers_layer_equals_torchs_with_a_mask_of_neighbouring_blocks(length):
    torch.manual_seed(0)
    ours, images = Transformer().encoder[0], torch.randn(1, length, WIDTH)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0, F.gelu, batch_first=True, norm_first=True)
    layer.self_attn.in_proj_weight, layer.self_attn.out_proj, layer.norm1 = ours.qkv.weight, ours.out, ours.norm
    layer.norm2, layer.linear1, _, layer.linear2 = ours.mlp
    blocks = torch.arange(length) // 256
    expected = layer(images, (blocks[:, None] - blocks).abs() > 1)
    torch.testing.assert_close(ours(images, mask_of([length], length)), expected)


@pytest.mark.parametrize("pool", ["gated_attention", "gru", "transformer"])
def test_padding_changes_neither_the_result_nor_its_gradients(pool):
    torch.manual_seed(0)
    head, features = TaskHead(5, Model(name="x", view_pool=pool), encoding_of(2)), torch.randn(1100, 5)

    def result(length, padded):
        loss = head(head.features(features[:padded], mask_of([length], padded), None)).square().sum()
        return loss, torch.autograd.grad(loss, list(head.parameters()))

    for length in (3, 530):
        torch.testing.assert_close(result(length, 1100), result(length, length), rtol=1e-4, atol=1e-5)
