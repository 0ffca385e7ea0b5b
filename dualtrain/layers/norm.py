"""BatchNorm whose batch is `train.norm_batch` samples, however the hardware divides them."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dualtrain.errors import UserError
from dualtrain.layers.norm_kernels import normalise
from dualtrain.layers.sync_batchnorm import ReplicaGroup, sync_batch_norm

_KEEP_THEIR_INPUT = (nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh)
"""In place, each of these activations first clones its input for the backward pass."""
_ALIGNED_VALUES = 4
"""cuDNN's half-precision BatchNorm reads its fp32 statistics 16 bytes at a time, so each must start at a multiple."""


class NormKernels(Protocol):
    """What a device's own BatchNorm kernels do. A backend's `Traits` explains each."""

    @property
    def biased_norm_variance(self) -> bool: ...
    @property
    def frozen_norm_backward(self) -> bool: ...
    @property
    def sync_batch_norm_kernels(self) -> bool: ...


@dataclass(frozen=True)
class Grouping:
    """How normalisation groups lie on one replica's micro-batch."""

    groups: int = 1
    across: ReplicaGroup | None = None
    """Set when the micro-batch is only a part of one group."""


class Moments:
    """A layer's batch mean and unbiased variance from its last pass, summed over its groups.

    A recomputation writes the same values again, so no batch is counted twice.
    """

    def __init__(self) -> None:
        self.whole: tuple[Tensor, Tensor] | None = None
        """Compiled code only assigns this. Were it to look at what is there, a recomputation would compile again."""
        self.pieces: dict[int, tuple[Tensor, Tensor]] = {}
        """By first channel, where the layer is run on a few channels at a time."""
        self.zeros: tuple[Tensor, Tensor] | None = None
        """Room for this pass's, which saves the layer two launches."""

    def take(self) -> list[Tensor]:
        """All means, then all variances."""
        pieces = [self.whole] if self.whole else [self.pieces[first] for first in sorted(self.pieces)]
        self.whole, self.pieces, self.zeros = None, {}, None
        return [mean for mean, _ in pieces] + [variance for _, variance in pieces]


class GroupedNorm(nn.Module):
    """Stands in for a BatchNorm layer, or timm's fused one, under the same state names.

    It never writes its running statistics: `RunningStatistics` moves them once per optimizer step.
    """

    weight: Any
    bias: Any
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, layer: _BatchNorm, traits: NormKernels) -> None:
        super().__init__()
        self.register_parameter("weight", layer.weight)
        self.register_parameter("bias", layer.bias)
        for name, buffer in layer.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self.drop = getattr(layer, "drop", nn.Identity())
        self.act = getattr(layer, "act", nn.Identity())
        if isinstance(self.act, _KEEP_THEIR_INPUT):
            self.act.inplace = False
        self.num_features, self.eps = layer.num_features, layer.eps
        self.momentum = 0.1 if layer.momentum is None else layer.momentum
        self.frozen, self.grouping, self.moments = False, Grouping(), Moments()
        self._biased_kernel = traits.biased_norm_variance
        self._frozen_kernel = traits.frozen_norm_backward
        self._joining_kernels = traits.sync_batch_norm_kernels

    def forward(self, x: Tensor, channels: slice | None = None) -> Tensor:
        """`x` holds only `channels` of the layer's input, if they are given."""
        weight, bias, mean, variance = (
            tensor if tensor is None or channels is None else tensor[channels]
            for tensor in (self.weight, self.bias, self.running_mean, self.running_var)
        )
        if self.training and not self.frozen:
            x, mean, variance = self._with_batch_statistics(x, weight, bias, channels)
            if channels is None:
                self.moments.whole = (mean, variance)
            else:
                self.moments.pieces[channels.start] = (mean, variance)
        elif self._frozen_kernel or not x.requires_grad:
            x = F.batch_norm(x, mean, variance, weight, bias, training=False, eps=self.eps)
        else:
            x = normalise(x, mean, (variance + self.eps).rsqrt(), weight, bias)
        return self.act(self.drop(x))

    def _with_batch_statistics(self, x: Tensor, weight: Any, bias: Any, channels: slice | None) -> tuple[Tensor, ...]:
        compiling = torch.compiler.is_compiling()
        if (group := self.grouping.across) is not None:
            return sync_batch_norm(
                x, weight=weight, bias=bias, eps=self.eps, group=group, kernels=self._joining_kernels
            )
        if self.grouping.groups == 1:
            return self._native(x, weight, bias, None if compiling or channels else self.moments.zeros)
        outputs, means, variances = zip(
            *(self._native(group, weight, bias, None) for group in x.chunk(self.grouping.groups)), strict=True
        )
        return torch.cat(outputs), torch.stack(means).sum(0), torch.stack(variances).sum(0)

    def _native(self, x: Tensor, weight: Any, bias: Any, zeros: tuple[Tensor, Tensor] | None) -> tuple[Tensor, ...]:
        # With a momentum of 1 the kernel leaves this batch's statistics in the two scratch tensors.
        mean, variance = zeros or (self.running_mean.new_zeros(x.shape[1]), self.running_mean.new_zeros(x.shape[1]))
        output = F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=1.0, eps=self.eps)
        if self._biased_kernel:
            count = x.numel() // x.shape[1]
            variance = variance * (count / (count - 1))
        return output, mean, variance


def regroup_norms(model: nn.Module, traits: NormKernels) -> None:
    """Replace every BatchNorm layer."""
    replacements: dict[nn.Module, GroupedNorm] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            if module not in replacements:
                replacements[module] = GroupedNorm(module, traits)
            model.set_submodule(name, replacements[module])
        elif not isinstance(module, GroupedNorm) and (
            isinstance(module, _BatchNorm) or "running_var" in module._buffers
        ):
            raise UserError(
                f"model.name: {name} is a {type(module).__name__} whose batch statistics train.norm_batch "
                "can't group. Choose another model."
            )


def mark_frozen_norms(model: nn.Module) -> None:
    """A layer is frozen if its weight is, or else the last weight before it."""
    frozen = False
    for module in model.modules():
        first = next(module.parameters(recurse=False), None)
        frozen = frozen if first is None else not first.requires_grad
        if isinstance(module, GroupedNorm):
            module.frozen = frozen


def live_norms(model: nn.Module) -> list[GroupedNorm]:
    """The layers that use batch statistics in training."""
    return [module for module in model.modules() if isinstance(module, GroupedNorm) and not module.frozen]


class RunningStatistics:
    """Gathers the layers' batch statistics pass by pass, and moves the running ones by their mean."""

    def __init__(self, model: nn.Module, grouping: Grouping) -> None:
        self._layers = live_norms(model)
        self._running = [buffer for layer in self._layers for buffer in (layer.running_mean, layer.running_var)]
        self.size = sum(len(buffer) for buffer in self._running)
        for layer in self._layers:
            layer.grouping, layer.moments = grouping, Moments()

    def make_room(self) -> None:
        """Zero all layers' scratch tensors in one launch, before a pass."""
        if self._layers:
            padded = [len(buffer) + -len(buffer) % _ALIGNED_VALUES for buffer in self._running]
            rooms = self._running[0].new_zeros(sum(padded)).split(padded)
            zeros = [room[: len(buffer)] for room, buffer in zip(rooms, self._running, strict=True)]
            for layer, mean, variance in zip(self._layers, zeros[::2], zeros[1::2], strict=True):
                layer.moments.zeros = (mean, variance)

    def collect(self) -> list[Tensor]:
        """The last pass's moments. Joined and averaged over all groups of the step, they go to `update`."""
        return [part for layer in self._layers for part in layer.moments.take() or _unmoved(layer)]

    def update(self, average: Tensor) -> None:
        if not self._layers:
            return
        targets = average.split([len(buffer) for buffer in self._running])
        torch._foreach_lerp_(self._running, targets, [layer.momentum for layer in self._layers for _ in range(2)])
        torch._foreach_add_([layer.num_batches_tracked for layer in self._layers], 1)

    def update_where(self, applies: Tensor, average: Tensor) -> None:
        """The same as one long vector, and only if `applies`."""
        if not self._layers:
            return
        running, sizes = torch.cat(self._running), [len(buffer) for buffer in self._running]
        momenta = {layer.momentum for layer in self._layers}
        momentum = (
            momenta.pop()
            if len(momenta) == 1
            else torch.cat(
                [layer.running_mean.new_full([2 * layer.num_features], layer.momentum) for layer in self._layers]
            )
        )
        moved = torch.where(applies, running + (average - running) * momentum, running)
        for buffer, part in zip(self._running, moved.split(sizes), strict=True):
            buffer.copy_(part)
        for layer in self._layers:
            layer.num_batches_tracked += applies.long()


def _unmoved(layer: GroupedNorm) -> list[Tensor]:
    """What a layer that did not run contributes."""
    return [layer.running_mean * layer.grouping.groups, layer.running_var * layer.grouping.groups]
