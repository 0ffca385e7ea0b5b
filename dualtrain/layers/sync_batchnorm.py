"""SyncBatchNorm: BatchNorm over several replicas' micro-batches, with one exchange each way.

It keeps only its input for the backward pass.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from dualtrain.layers.norm_kernels import normalise, other_axes, per_channel, stand_in_off_the_gpu


class ReplicaGroup(Protocol):
    """Neighbouring replicas that share normalisation statistics."""

    size: int
    slot: Tensor
    """bool [size], true at this replica. It is data, so that all replicas trace one graph."""

    def sum(self, tensor: Tensor) -> Tensor: ...


def sync_batch_norm(x: Tensor, *, weight: Any, bias: Any, eps: float, group: ReplicaGroup, kernels: bool) -> Any:
    """Like `F.batch_norm`, it lets a torch function mode take its place."""
    if torch.compiler.is_compiling():
        return SyncBatchNormByFormula.apply(x, weight, bias, eps, group)
    if has_torch_function_unary(x):
        return handle_torch_function(
            sync_batch_norm, (x,), x, weight=weight, bias=bias, eps=eps, group=group, kernels=kernels
        )
    return (SyncBatchNormByKernels if kernels else SyncBatchNormByFormula).apply(x, weight, bias, eps, group)


def of_each_replica(own: Tensor, group: ReplicaGroup) -> tuple[Tensor, ...]:
    """Each row of `own` as [replicas, channels]. Summing raw squares instead would lose digits to cancellation."""
    return group.sum(torch.where(group.slot.view(-1, 1, 1), own, 0)).unbind(1)


class SyncBatchNormByFormula(torch.autograd.Function):
    """SyncBatchNorm for a compiler to fuse. Uncompiled, it would move nine times a native norm's bytes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float, group: ReplicaGroup) -> Any:
        ctx.group, ctx.count = group, x.numel() // x.shape[1] * group.size
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        own_mean = wide.mean(other_axes(x))
        own = torch.stack([own_mean, (wide - per_channel(own_mean, x)).square_().mean(other_axes(x))])
        del wide
        means, variances = of_each_replica(own, group)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        inverse_std = (variance + eps).rsqrt()
        unbiased = variance * (ctx.count / (ctx.count - 1))
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.mark_non_differentiable(mean, unbiased)
        return normalise(x, mean, inverse_std, weight, bias), mean, unbiased

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> Any:
        x, weight, mean, inverse_std = ctx.saved_tensors
        unit = (x - per_channel(mean, x)).mul_(per_channel(inverse_std, x))
        bias_gradient = gradient.sum(other_axes(x), dtype=unit.dtype)
        weight_gradient = (gradient * unit).sum(other_axes(x))
        shift, slope = (ctx.group.sum(torch.stack([bias_gradient, weight_gradient])) / ctx.count).unbind()
        result = unit.mul_(per_channel(-slope, x)).sub_(per_channel(shift, x)).add_(gradient)
        result *= per_channel(inverse_std if weight is None else inverse_std * weight, x)
        return _wanted(ctx, result.to(x.dtype), weight_gradient, bias_gradient)


class SyncBatchNormByKernels(torch.autograd.Function):
    """SyncBatchNorm on the two halves of CUDA's own norm, which move the same bytes as the whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float, group: ReplicaGroup) -> Any:
        if not x.is_cuda:
            stand_in_off_the_gpu()
        x = x.contiguous(memory_format=_layout(x))
        means, inverse_stds = of_each_replica(torch.stack(torch.batch_norm_stats(x, eps)), group)
        ctx.group, ctx.count = group, x.numel() // x.shape[1]
        # With a momentum of 1 the kernel leaves this batch's statistics in these two.
        own_mean, unbiased = means.new_zeros(2, x.shape[1]).unbind()
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, means, inverse_stds, own_mean, unbiased, 1.0, eps, means.new_full([group.size], ctx.count)
        )
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.mark_non_differentiable(own_mean, unbiased)
        ctx.set_materialize_grads(False)
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps), own_mean, unbiased

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> Any:
        x, weight, mean, inverse_std = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=_layout(x))
        parts = gradient, x, mean, inverse_std, weight
        *sums, weight_gradient, bias_gradient = torch.batch_norm_backward_reduce(
            *parts, True, *ctx.needs_input_grad[1:3]
        )
        total, centred = ctx.group.sum(torch.stack(sums)).unbind()
        counts = mean.new_full([ctx.group.size], ctx.count, dtype=torch.int32)
        result = torch.batch_norm_backward_elemt(*parts, total, centred, counts)
        return _wanted(ctx, result, weight_gradient, bias_gradient)


def _layout(x: Tensor) -> torch.memory_format:
    """The kernels take one of these two, and the same for all their tensors."""
    return torch.channels_last if x.dim() == 4 and x.stride(1) == 1 else torch.contiguous_format


def _wanted(ctx: Any, of_input: Tensor, of_weight: Tensor, of_bias: Tensor) -> Any:
    needs = ctx.needs_input_grad
    return of_input, of_weight if needs[1] else None, of_bias if needs[2] else None, None, None
