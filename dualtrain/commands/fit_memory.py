"""`dualtrain.fit_memory`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from dualtrain.errors import UserError
from dualtrain.memory.own_model import Inputs, plan_own_model
from dualtrain.memory.tensors import tensors_in
from dualtrain.units import format_bytes, parse_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """The activation checkpointing that `fit_memory` applied, with its memory and its extra work."""

    tensor_bytes: int
    """The peak of a forward and backward pass: inputs, weights, gradients and activations."""
    plain_bytes: int
    """The same without activation checkpointing."""
    extra_compute: float
    """What recomputation adds to a pass's time, as an estimated share."""
    _recomputed: str = field(repr=False)
    _undo: Callable[[], None] = field(repr=False)

    def undo(self) -> None:
        """Make the model plain again."""
        self._undo()

    def __str__(self) -> str:
        size = f"{format_bytes(self.tensor_bytes)} of tensors, without the optimizer's"
        if not self._recomputed:
            return f"{size}. Nothing is recomputed."
        return (
            f"{size}, where the plain model takes {format_bytes(self.plain_bytes)}. It recomputes "
            f"{self._recomputed}, for about {self.extra_compute:.0%} more work."
        )


def fit_memory(
    model: nn.Module,
    example_inputs: tuple[Any, ...] | Mapping[str, Any],
    memory: int | str | Literal["min"],
    *,
    example_kwargs: Mapping[str, Any] | None = None,
) -> MemoryPlan:
    """Change `model` in place, so that training it on `model(*example_inputs)` takes at most `memory`.

    That is a number of bytes, a text such as "4GB", or "min". Call it under the autocast that you train with.
    A mapping as `example_inputs` holds keyword arguments, and `example_kwargs` holds those that follow a tuple.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"fit_memory needs an nn.Module, and got a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel):
        raise UserError("fit_memory can't serve nn.DataParallel, which copies the model. Use DistributedDataParallel.")
    inputs = _inputs(example_inputs, example_kwargs or {})
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    if isinstance(getattr(model, "_orig_mod", None), nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UserError("fit_memory needs the plain model, and this one is compiled or scripted.")
    if any(tensor.device.type == "xla" for tensor in (*model.parameters(), *tensors_in(inputs))):
        raise UserError("fit_memory can't foresee what XLA's compiler keeps. On a TPU, train with a recipe.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("The model has lazy layers without weights yet. Call it once before fit_memory.")
    budget = _budget(memory)
    plan = plan_own_model(model, inputs, budget)
    if (needed := plan.tensor_bytes) > budget > 0:
        least = math.ceil(needed / 1e5) * 1e5 if needed < 1e9 else math.ceil(needed / 1e7) * 1e7
        raise UserError(
            f"{type(model).__name__} needs at least {format_bytes(least)} ({needed} bytes) for these inputs, and "
            f"memory is {format_bytes(budget)}. Give it more, or use a smaller batch or smaller images."
        )
    return MemoryPlan(needed, plan.plain_bytes, plan.extra_compute, plan.describe(), plan.apply(model))


def _inputs(given: Any, keywords: Any) -> Inputs:
    args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
    if not isinstance(keywords, Mapping):
        raise UserError('example_kwargs must be a dict of keyword arguments, such as {"labels": masks}.')
    if not isinstance(args, tuple) or not tensors_in((args, {**kwargs, **keywords})):
        raise UserError(
            "example_inputs must be a tuple of the model's arguments, or a dict of its keyword arguments, with a "
            'tensor in it: (images,) or {"pixel_values": images}.'
        )
    return args, {**kwargs, **keywords}


def _budget(memory: Any) -> int:
    """0 for the smallest plan."""
    if isinstance(memory, str):
        try:
            return 0 if memory.strip().lower() == "min" else parse_bytes(memory)
        except ValueError as error:
            raise UserError(f'memory is {memory!r}: {error}, or "min".') from None
    if isinstance(memory, bool) or not isinstance(memory, int | float) or not 1000 <= memory < math.inf:
        raise UserError(f'memory is {memory!r}: give a number of bytes, a text such as "4GB", or "min".')
    return int(memory)
