"""What torch's CUDA kernels for a norm across devices compute, so that it can be planned and rehearsed with no GPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def stand_in_off_the_gpu() -> torch.library.Library:
    """torch has these operators for CUDA alone. They stay registered for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    for kernel in (_stats, _gather_stats_with_counts, _elemt, _backward_reduce, _backward_elemt):
        for device in ("CPU", "Meta"):
            library.impl(f"batch_norm{kernel.__name__}", kernel, device)
    return library


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def normalise(x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    output = x - per_channel(mean, x)
    output *= per_channel(inverse_std if weight is None else inverse_std * weight, x)
    if bias is not None:
        output += per_channel(bias, x)
    return output.to(x.dtype)


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(
    _: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    count = counts.sum()
    mean = (means * counts[:, None]).sum(0) / count
    squares = ((inverse_stds**-2 - eps + (means - mean).square()) * counts[:, None]).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(squares / (count - 1), momentum)
    return mean, (squares / count + eps).rsqrt()


def _elemt(x: Tensor, weight: Any, bias: Any, mean: Tensor, inverse_std: Tensor, _: float) -> Tensor:
    return normalise(x, mean, inverse_std, weight, bias)


def _backward_reduce(gradient: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, *_: Any) -> tuple[Tensor, ...]:
    total = gradient.sum(other_axes(x), dtype=mean.dtype)
    centred = (gradient * (x - per_channel(mean, x))).sum(other_axes(x))
    return total, centred, centred * inverse_std, total.clone()


def _backward_elemt(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Any,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    shift, slope = total / counts.sum(), centred / counts.sum() * inverse_std.square()
    result = gradient - per_channel(shift, x) - (x - per_channel(mean, x)) * per_channel(slope, x)
    return (result * per_channel(inverse_std if weight is None else inverse_std * weight, x)).to(x.dtype)
