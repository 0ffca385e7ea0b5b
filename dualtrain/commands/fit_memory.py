"""`dualtrain.fit_memory`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from dualtrain.errors import UserError
from dualtrain.memory.live import tensors_in
from dualtrain.memory.own_model import EagerSaver, plan_own_model
from dualtrain.memory.savings import Savings, apply_savings
from dualtrain.memory.shadows import lift_all
from dualtrain.units import format_bytes, parse_bytes


@dataclass(frozen=True)
class MemoryPlan:
    tensor_bytes: int
    """The peak of a forward and backward pass: inputs, weights, gradients and activations."""
    plain_bytes: int
    """The same without savings."""
    extra_compute: float
    """What recomputation adds to a pass's time, as an estimated share."""
    _savings: Savings = field(repr=False)
    _undo: Callable[[], None] = field(repr=False)

    def undo(self) -> None:
        """Make the model plain again."""
        self._undo()

    def __str__(self) -> str:
        size = f"{format_bytes(self.tensor_bytes)} of tensors, without the optimizer's"
        if self._savings == Savings():
            return f"{size}. Nothing is recomputed."
        return (
            f"{size}, where the plain model takes {format_bytes(self.plain_bytes)}. It recomputes "
            f"{self._savings.describe()}, for about {self.extra_compute:.0%} more work."
        )


def fit_memory(model: nn.Module, example_inputs: tuple[Any, ...], memory: int | str | Literal["min"]) -> MemoryPlan:
    """Change `model` in place, so that training it on `model(*example_inputs)` takes at most `memory`.

    That is a number of bytes, a text such as "4GB", or "min". Call it under the autocast that you train with.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"fit_memory needs an nn.Module, and got a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel):
        raise UserError("fit_memory can't serve nn.DataParallel, which copies the model. Use DistributedDataParallel.")
    if not isinstance(example_inputs, tuple) or not tensors_in(example_inputs):
        raise UserError("example_inputs must be a tuple of the model's arguments, with a tensor in it: (images,).")
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    if isinstance(getattr(model, "_orig_mod", None), nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UserError("fit_memory needs the plain model, and this one is compiled or scripted.")
    if any(tensor.device.type == "xla" for tensor in (*model.parameters(), *tensors_in(example_inputs))):
        raise UserError("fit_memory can't foresee what XLA's compiler keeps. On a TPU, train with a recipe.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("The model has lazy layers without weights yet. Call it once before fit_memory.")
    budget = _budget(memory)
    savings, needed, plain, extra = plan_own_model(model, example_inputs, budget)
    if needed > budget > 0:
        least = math.ceil(needed / 1e5) * 1e5 if needed < 1e9 else math.ceil(needed / 1e7) * 1e7
        raise UserError(
            f"{type(model).__name__} needs at least {format_bytes(least)} ({needed} bytes) for these inputs, and "
            f"memory is {format_bytes(budget)}. Give it more, or use a smaller batch or smaller images."
        )
    lift_all(model)
    return MemoryPlan(needed, plain, extra, savings, apply_savings(model, savings, EagerSaver()))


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
