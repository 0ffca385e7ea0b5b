"""The wide front of an inverted-residual block, a few channels at a time.

Expansion, BatchNorm, activation and depthwise convolution all separate by channel, so this is exact, and the
expanded tensor never exists whole.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timm.layers import Conv2dSame
from torch import Tensor, nn

from dualtrain.console import warn_of_change
from dualtrain.layers.blocks import pass_on
from dualtrain.layers.norm import GroupedNorm

_CHANNEL_MULTIPLE = 8  # Anything else leaves a GPU's fast kernels.


def separable_front(block: nn.Module) -> list[Any]:
    """The block's first layers, which it calls in this order, if they separate by channel."""
    try:
        from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual

        fronts = {InvertedResidual: ("conv_pw", "bn1", "conv_dw", "bn2"), DepthwiseSeparableConv: ("conv_dw", "bn1")}
        layers = [getattr(block, name) for name in fronts.get(type(block), ())]
    except (ImportError, AttributeError):
        warn_of_change("timm", "no block is run in channel chunks, and the smallest plans are larger")
        return []
    if not layers:
        return []
    convolutions, norms = layers[::2], layers[1::2]
    separable = (
        all(type(conv) in (nn.Conv2d, Conv2dSame) for conv in convolutions)
        and all(conv.groups == 1 for conv in convolutions[:-1])
        and convolutions[-1].groups == convolutions[-1].in_channels == convolutions[-1].out_channels
        and all(isinstance(norm, GroupedNorm) and not list(norm.act.parameters()) for norm in norms)
    )
    return layers if separable else []


def chunked_forwards(block: nn.Module, chunks: int, recompute: Callable[..., Any]) -> dict[nn.Module, Any]:
    """Forward functions by which the front's last layer does the work of all, so timm's own `forward` stays."""
    layers = separable_front(block)
    channels = layers[-1].num_features
    width = -(-channels // (chunks * _CHANNEL_MULTIPLE)) * _CHANNEL_MULTIPLE
    slices = [slice(start, start + width) for start in range(0, channels, width)]

    def front(x: Tensor) -> Tensor:
        inputs = [x] * len(slices) if len(layers) == 4 else x.split(width, dim=1)
        return torch.cat(
            [recompute(partial(_run, layers, s), chunk) for s, chunk in zip(slices, inputs, strict=True)], 1
        )

    return {layer: front if layer is layers[-1] else pass_on for layer in layers}


def _run(layers: list[Any], channels: slice, x: Tensor) -> Tensor:
    for conv, norm in zip(layers[::2], layers[1::2], strict=True):
        chunk = copy.copy(conv)
        chunk._parameters = {name: None if p is None else p[channels] for name, p in conv._parameters.items()}
        chunk.groups = min(conv.groups, len(chunk.weight))
        x = GroupedNorm.forward(norm, type(conv).forward(chunk, x), channels)
    return x
