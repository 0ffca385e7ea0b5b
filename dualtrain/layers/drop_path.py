"""Stochastic depth with its rate as data. As a number it differs in every block, and each would compile by itself."""

from types import MethodType
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn


def forwards_with_rates_as_data(block: nn.Module) -> dict[nn.Module, Any]:
    """A new `forward` for each stochastic depth layer. They draw the masks that timm's own would."""
    forwards: dict[nn.Module, Any] = {}
    for layer in block.modules():
        if type(layer) is DropPath and layer.scale_by_keep and 0 < layer.drop_prob < 1:
            # On the layer, since the compiler would tie its code to this very tensor if it were a partial's argument.
            layer.survival_chance = torch.tensor([1 - layer.drop_prob], dtype=torch.float64, device="cpu")
            forwards[layer] = MethodType(_dropped, layer)
    return forwards


def _dropped(layer: Any, x: Tensor) -> Tensor:
    if not layer.training:
        return x
    return x * _survivors(x.new_empty([len(x)] + [1] * (x.dim() - 1)), layer.survival_chance)


@torch.library.custom_op("dualtrain::survivors", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _survivors(like: Tensor, chance: Tensor) -> Tensor:
    """`chance` lies on the host, so reading it waits for nothing."""
    return torch.empty_like(like).bernoulli_(chance.item()).div_(chance.item())


_survivors.register_fake(lambda like, chance: torch.empty_like(like))
