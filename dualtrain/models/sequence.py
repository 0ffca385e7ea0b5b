"""The layers that let each image of a bag see the others: a bidirectional GRU, and a small transformer.

Both take [N, images, WIDTH] with a mask, in which a bag's images come first and the padding last. A long bag is cut
into blocks, and each block sees its two neighbours. So memory grows only with the bag's length, and the GRU's loop
stays short. Blocks count from a bag's first image, so padding never moves them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dualtrain.layers.scan import Scan, Tensors

WIDTH = 128
_GRU_BLOCK, _ATTENTION_BLOCK = 128, 256
_LAYERS, _HEADS, _OCTAVES = 2, 4, 12
_MASKED = -1e9
"""It is finite, so that a block of nothing but padding gives no NaN."""


class BidirectionalGru(nn.Module):
    """Equal to `nn.GRU` on a packed sequence, for a bag of up to two blocks.

    It is written out because cuDNN's has no backward pass in eval mode, and a packed sequence has no fixed shape.
    """

    width = 2 * WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.forwards, self.backwards = nn.GRUCell(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.scan = Scan()

    def forward(self, images: Tensor, present: Tensor, positions: Tensor) -> Tensor:
        count, length = present.shape
        ahead, behind = (F.linear(images, cell.weight_ih, cell.bias_ih) for cell in (self.forwards, self.backwards))
        mask, kept = present[..., None].float(), length
        masks = mask, mask
        if length > 2 * _GRU_BLOCK:  # Each direction first reads the block that it comes from.
            kept = _GRU_BLOCK
            ahead, behind = _blocks(ahead, kept, (-1, 0)), _blocks(behind, kept, (0, 1))
            masks = _blocks(mask, kept, (-1, 0)), _blocks(mask, kept, (0, 1))
        states = self._states(torch.stack([ahead, behind.flip(1)]), torch.stack([masks[0], masks[1].flip(1)]))
        both = torch.cat([states[0, :, -kept:], states[1, :, -kept:].flip(1)], 2)
        return both.reshape(count, -1, self.width)[:, :length]

    def _states(self, gates: Tensor, mask: Tensor) -> Tensor:
        """Run both directions at once. `gates` is [2, N, steps, 3 * WIDTH]. Padding leaves a state as it is."""
        cells = self.forwards, self.backwards
        weight = torch.stack([cell.weight_hh.T for cell in cells])
        bias = torch.stack([cell.bias_hh[None] for cell in cells])
        carried = gates.new_zeros(2, gates.shape[1], WIDTH), weight, bias
        return self.scan.loop(_gru_step, carried, (gates.movedim(2, 0), mask.movedim(2, 0)))[1].movedim(0, 2)


def _gru_step(carried: Tensors, given: Tensors) -> tuple[Tensors, Tensor]:
    (state, weight, bias), (gates, counts) = carried, given
    own_gates, own_new = gates.split(2 * WIDTH, 2)
    held_gates, held_new = (torch.bmm(state, weight) + bias).split(2 * WIDTH, 2)
    reset, keep = (own_gates + held_gates).sigmoid().split(WIDTH, 2)
    state = state + counts * (1 - keep) * ((own_new + reset * held_new).tanh() - state)
    return (state, weight, bias), state


class Transformer(nn.Module):
    """An encoder that is given sines and cosines of each image's `Batch.positions`."""

    width = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.tensor([0.5**octave for octave in range(_OCTAVES)]))
        self.position = nn.Linear(4 * _OCTAVES, WIDTH, bias=False)
        self.encoder = nn.ModuleList(_EncoderLayer() for _ in range(_LAYERS))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, images: Tensor, present: Tensor, positions: Tensor) -> Tensor:
        angles = (positions[..., None] * self.frequencies).flatten(2)
        images = images + self.position(torch.cat([angles.sin(), angles.cos()], 2))
        for layer in self.encoder:
            images = layer(images, present)
        return self.norm(images)


class _EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        # No bias: a softmax ignores that of the keys, so Adam would follow the rounding errors of its gradient.
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, images: Tensor, present: Tensor) -> Tensor:
        queries, keys, values = self.qkv(self.norm(images)).split(WIDTH, 2)
        images = images + self.out(_local_attention(queries, keys, values, present))
        return images + self.mlp(images)


def _local_attention(queries: Tensor, keys: Tensor, values: Tensor, present: Tensor) -> Tensor:
    """Each image attends to those of its own block, and of the blocks before and after it."""
    count, length = present.shape
    if torch.compiler.is_exporting():  # An export takes any length, so it can't branch on that.
        block = torch.arange(length, device=present.device) // _ATTENTION_BLOCK
        return _attention(queries, keys, values, present[:, None] & ((block[:, None] - block).abs() <= 1))
    if length <= 2 * _ATTENTION_BLOCK:
        return _attention(queries, keys, values, present[:, None])
    keys, values, mask = (
        _blocks(each, _ATTENTION_BLOCK, (-1, 0, 1)) for each in (keys, values, present[..., None].float())
    )
    attended = _attention(_blocks(queries, _ATTENTION_BLOCK, (0,)), keys, values, mask.transpose(1, 2) > 0)
    return attended.reshape(count, -1, WIDTH)[:, :length]


def _attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """`visible` is bool [N, 1 or queries, keys]."""
    queries, keys, values = (each.unflatten(2, (_HEADS, -1)).transpose(1, 2) for each in (queries, keys, values))
    bias = (~visible[:, None]).to(queries.dtype) * _MASKED
    return F.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2)


def _blocks(values: Tensor, size: int, offsets: tuple[int, ...]) -> Tensor:
    """From [N, length, C] to a row for each block, which joins those at these offsets. Zeros lie beyond the ends."""
    count, length, channels = values.shape
    blocks = -(-length // size)
    padded = F.pad(values, (0, 0, size, (blocks + 1) * size - length)).view(count, blocks + 2, size, channels)
    return torch.cat([padded[:, 1 + offset : 1 + offset + blocks] for offset in offsets], 2).flatten(0, 1)
