"""The backward pass of `F.interpolate` as two matrix products.

torch_xla lowers it for a TPU alone. On its other devices it would fall back to the CPU, which stops replaying.
"""

import threading
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

_LOCK = threading.Lock()


def lower_upsampling_backward() -> None:
    with _LOCK:  # Replicas may be threads.
        _registered()


@cache
def _registered() -> torch.library.Library:
    """The operators stay registered for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That they override torch_xla's own.
        library.impl("upsample_nearest2d_backward", _nearest, "XLA")
        library.impl("upsample_bilinear2d_backward", _bilinear, "XLA")
    return library


def _nearest(gradient: Tensor, output_size: Any, input_size: Any, *scales: float | None) -> Tensor:
    def weights(outputs: int, inputs: int, scale: float | None) -> Tensor:
        sources = (
            (_places(outputs, gradient) * (1 / scale if scale else inputs / outputs)).floor().clamp(max=inputs - 1)
        )
        return (sources[:, None] == _places(inputs, gradient)).float()

    return _summed(gradient, *map(weights, output_size, input_size[2:], (*scales, None, None)))


def _bilinear(gradient: Tensor, output_size: Any, input_size: Any, corners: bool, *scales: float | None) -> Tensor:
    def weights(outputs: int, inputs: int, scale: float | None) -> Tensor:
        places = _places(outputs, gradient)
        if corners:
            sources = places * ((inputs - 1) / max(outputs - 1, 1))
        else:
            sources = ((places + 0.5) * (1 / scale if scale else inputs / outputs) - 0.5).clamp(0, inputs - 1)
        return (1 - (sources[:, None] - _places(inputs, gradient)).abs()).relu()

    return _summed(gradient, *map(weights, output_size, input_size[2:], (*scales, None, None)))


def _places(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).float()


def _summed(gradient: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (rows.T @ gradient.float() @ columns).to(gradient.dtype)
