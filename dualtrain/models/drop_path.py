"""Stochastic depth with its rate as data. As a number it differs in every block, and each would compile by itself."""

from functools import partial
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn


def forwards_with_rates_as_data(block: nn.Module) -> dict[nn.Module, Any]:
    """They draw the masks that timm's own would."""
    return {
        layer: partial(_dropped, layer, torch.tensor([1 - layer.drop_prob], dtype=torch.float64, device="cpu"))
        for layer in block.modules()
        if type(layer) is DropPath and layer.scale_by_keep and 0 < layer.drop_prob < 1
    }


def _dropped(layer: nn.Module, chance: Tensor, x: Tensor) -> Tensor:
    return x * _survivors(x.new_empty([len(x)] + [1] * (x.dim() - 1)), chance) if layer.training else x


@torch.library.custom_op("dualtrain::survivors", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _survivors(like: Tensor, chance: Tensor) -> Tensor:
    """`chance` lies on the host, so reading it waits for nothing."""
    return torch.empty_like(like).bernoulli_(chance.item()).div_(chance.item())


_survivors.register_fake(lambda like, chance: torch.empty_like(like))
