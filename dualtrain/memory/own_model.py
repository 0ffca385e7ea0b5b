"""A user's own model for the planner, which leaves its weights, its state and the random generators as they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from dualtrain.errors import UserError, one_line
from dualtrain.layers.checkpointing import recompute
from dualtrain.memory.apply.patching import patch_methods, unpatch_all
from dualtrain.memory.apply.policy import CheckpointPolicy, apply_policy
from dualtrain.memory.apply.recompute import OwnCheckpoints, casts_uncached
from dualtrain.memory.apply.snapshot import Snapshot, swap_tensors
from dualtrain.memory.apply.upsampled_loss import forwards_with_lean_loss
from dualtrain.memory.solver.solve import solve
from dualtrain.memory.tensors import Shape, tensors_in
from dualtrain.memory.trace.fusion import SimulatedDevice
from dualtrain.memory.trace.meter import total_bytes
from dualtrain.memory.trace.tracer import Subject, Tracer

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's positional and keyword arguments."""


class EagerRecomputer:
    """A `Recomputer` for a user's own loop. It holds nothing, so a model can be copied with it."""

    recompute = staticmethod(recompute)

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        return function


@dataclass(frozen=True)
class OwnPlan:
    policy: CheckpointPolicy
    lean_losses: list[str]
    """The modules whose cross-entropy on upsampled logits is taken in strips."""
    tensor_bytes: int
    plain_bytes: int
    extra_compute: float

    def apply(self, model: nn.Module) -> Callable[[], None]:
        """Put the plan on the model, and return a function that undoes it."""
        unpatch_all(model)
        undo_losses = patch_methods(forwards_with_lean_loss(model, self.lean_losses))
        undo_policy = apply_policy(model, self.policy, EagerRecomputer(), checked=True)
        return partial(_in_turn, undo_policy, undo_losses)

    def describe(self) -> str:
        """What is recomputed. Empty if nothing is."""
        parts = [self.policy.describe()] if self.policy != CheckpointPolicy() else []
        return ", ".join([*parts, "the upsampled logits of its loss"] if self.lean_losses else parts)


def _in_turn(*functions: Callable[[], None]) -> None:
    for function in functions:
        function()


def plan_own_model(model: nn.Module, inputs: Inputs, budget: int) -> OwnPlan:
    """The cheapest plan for the budget, or the smallest."""
    beside = total_bytes([*model.parameters(), *model.buffers(), *set(tensors_in(inputs))])
    for fake in (True, False):
        with _subject(model, inputs, fake) as subject:
            try:
                tracer = Tracer(subject)
            except OwnCheckpoints:
                raise UserError(
                    f"{type(model).__name__} has gradient checkpointing, or hooks for saved tensors, of its own. Turn "
                    "that off: fit_memory does the same where it is needed."
                ) from None
            except Exception as error:
                if fake:  # It may read a value, as detectors do.
                    continue
                raise UserError(f"{type(model).__name__} fails on example_inputs: {one_line(error)}") from error
            if not tracer.plain.learns:
                raise UserError(
                    f"{type(model).__name__} returns no tensor with a gradient, by itself or in a tuple, list, dict or "
                    "dataclass. Is all of it frozen?"
                )
            plain = tracer.plain
            if losses := tracer.upsampled_losses if plain.peak_bytes + beside > budget else []:
                patch_methods(forwards_with_lean_loss(model, losses))
                tracer = Tracer(subject, tracer.segments)
            strategy = solve(tracer, budget - beside, beside)
            break
    extra = round(strategy.cost.work / max(plain.work, 1) - 1, 3)
    return OwnPlan(strategy.policy, losses, strategy.cost.peak_bytes + beside, plain.peak_bytes + beside, extra)


@contextmanager
def _subject(model: nn.Module, inputs: Inputs, fake: bool) -> Iterator[Subject]:
    mode, before = FakeTensorMode(allow_non_fake_inputs=True), Snapshot(model.modules())
    gpus = {tensor.device.index for tensor in (*model.parameters(), *tensors_in(inputs)) if tensor.is_cuda}

    def twin(tensor: Tensor) -> Tensor:
        if fake:
            return Shape.of(tensor).empty()
        return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()

    def given(tensor: Tensor) -> Tensor:
        return twin(tensor).requires_grad_(tensor.requires_grad)

    try:
        unpatch_all(model)
        model.train()  # A backbone comes from a hub in eval mode.
        for layer in (layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)):
            vars(layer)["forward"] = partial(_BatchNorm.forward, layer)  # It would wait for the other ranks.
        with mode if fake else nullcontext():
            swap_tensors(model.modules(), twin)
            twins = tree_map_only(Tensor, given, inputs)

        def forward() -> Any:
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor, twins)
            result = model(*args, **kwargs)
            return vars(result) if is_dataclass(result) else result

        with torch.random.fork_rng(sorted(gpus)), casts_uncached():
            yield Subject(model, forward, SimulatedDevice(), mode, fake, given=tensors_in(twins), checked=True)
    finally:
        before.restore()
