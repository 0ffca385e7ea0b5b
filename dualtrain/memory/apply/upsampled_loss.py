"""Cross-entropy on upsampled logits, without keeping them or their gradients whole.

A segmentation model that is given its masks enlarges its logits to the masks' size, and takes the loss there. With many
classes, the log-softmax and the two gradients of that size are most of its memory. They lie in the model's own code,
where no block could be checkpointed.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from dualtrain.memory.apply.patching import Forwards, method_of
from dualtrain.memory.apply.recompute import AutocastState

_STRIPS = 16
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


def forwards_with_lean_loss(model: nn.Module, names: Iterable[str]) -> Forwards:
    """A new `forward` for each module whose own code takes a cross-entropy of upsampled logits."""
    return {module: partial(_with_lean_loss, method_of(module)) for module in map(model.get_submodule, names)}


def _with_lean_loss(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _LeanLosses():
        return forward(*args, **kwargs)


@dataclass(frozen=True)
class _Upsampling:
    source: Tensor
    resize: Callable[[Tensor], Tensor]
    autocast_state: AutocastState
    versions: tuple[int, int]

    def still_explains(self, logits: Tensor) -> bool:
        """Whether nothing has changed its source or its result, or watches that result's gradient."""
        unchanged = (self.source._version, logits._version) == self.versions
        return unchanged and not (logits.retains_grad or logits._backward_hooks)


class _LeanLosses(TorchFunctionMode):
    """Takes over each `F.cross_entropy` of what `F.interpolate` gave."""

    def __init__(self) -> None:
        super().__init__()
        self._upsamplings = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy and torch.is_grad_enabled() and (loss := self._lean_loss(args, kwargs)) is not None:
            return loss
        result = func(*args, **kwargs)
        if func is F.interpolate and result.requires_grad and result.numel() > args[0].numel():
            source, resize = args[0], partial(F.interpolate, **kwargs)
            versions = source._version, result._version
            self._upsamplings[result] = _Upsampling(source, resize, AutocastState.now(source.device.type), versions)
        return result

    def _lean_loss(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        call = _CROSS_ENTROPY.bind(*args, **kwargs)
        call.apply_defaults()
        options = dict(call.arguments)
        logits, target, reduction = options.pop("input"), options.pop("target"), options.pop("reduction")
        upsampling = self._upsamplings.get(logits)
        usual = options["size_average"] is None and options["reduce"] is None and reduction in ("none", "sum", "mean")
        has_indices = target.shape == (len(logits), *logits.shape[2:])
        if not (upsampling and upsampling.still_explains(logits) and usual and has_indices):
            return None
        of_pixels = partial(F.cross_entropy, reduction="none", **options)
        losses = _PixelLosses.apply(upsampling.source, logits.detach(), target, upsampling, of_pixels)
        if reduction == "none":
            return losses
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        if reduction == "mean":
            counted, weight = target != options["ignore_index"], options["weight"]
            total = total / (counted if weight is None else weight[(target * counted).long()] * counted).sum()
        return total.to(losses.dtype)


class _PixelLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, logits: Tensor, target: Tensor, upsampling: _Upsampling, loss: Any) -> Tensor:
        ctx.save_for_backward(source, target)
        ctx.resize = partial(_under, upsampling.autocast_state, upsampling.resize)
        ctx.loss = partial(_under, AutocastState.now(source.device.type), loss)
        return torch.cat(list(map(loss, logits.chunk(_STRIPS, 2), target.chunk(_STRIPS, 1))), 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        source, target = ctx.saved_tensors
        if torch.is_grad_enabled():  # Gradients of gradients need the whole graph.
            (whole,) = torch.autograd.grad(ctx.loss(ctx.resize(source), target), source, gradient, create_graph=True)
        else:
            whole = torch.empty_like(source)
            for row in range(len(source)):
                rows = slice(row, row + 1)
                whole[rows] = _gradient_of_one(ctx, source[rows], target[rows], gradient[rows])
        return whole, None, None, None, None


def _gradient_of_one(ctx: Any, source: Tensor, target: Tensor, gradient: Tensor) -> Tensor:
    """The upsampled logits are overwritten with their own gradient, strip by strip."""
    with torch.enable_grad():
        logits = ctx.resize(source := source.detach().requires_grad_())
        strips = logits.detach().chunk(_STRIPS, 2), target.chunk(_STRIPS, 1), gradient.chunk(_STRIPS, 1)
        for strip, labels, seed in zip(*strips, strict=True):
            leaf = strip.clone().requires_grad_()
            strip.copy_(torch.autograd.grad(ctx.loss(leaf, labels), leaf, seed)[0])
    return torch.autograd.grad(logits, source, logits.detach())[0]


def _under(autocast_state: AutocastState, function: Callable[..., Tensor], *args: Tensor) -> Tensor:
    with autocast_state.casting():
        return function(*args)
