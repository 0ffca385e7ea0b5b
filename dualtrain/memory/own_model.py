"""A user's own model for the planner, which leaves its weights, its state and the random generators as they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from dualtrain.backends.eager.recompute import recompute
from dualtrain.backends.protocol import Target, Traits
from dualtrain.errors import UserError, one_line
from dualtrain.memory.fused import FusingBackend
from dualtrain.memory.ladder import climb
from dualtrain.memory.live import tensors_in
from dualtrain.memory.meter import total_bytes
from dualtrain.memory.rerun import OwnCheckpoints, casts_uncached
from dualtrain.memory.savings import Savings
from dualtrain.memory.shadows import lift_all
from dualtrain.memory.shapes import Shape
from dualtrain.memory.snapshot import Snapshot, swap_tensors
from dualtrain.memory.trace import Subject, Tracer

# Its fake tensors lie on the model's own device, so no other device's rules are acted out.
_AS_IT_IS = Target("this device", 1, 0, Traits("fp32"), shares_host_memory=True)


class EagerSaver:
    """It holds nothing, so a model can be copied with it."""

    recompute = staticmethod(recompute)

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        return function


def plan_own_model(model: nn.Module, inputs: tuple[Any, ...], budget: int) -> tuple[Savings, int, int, float]:
    """The savings for the budget, or the smallest. With their bytes, the plain bytes, and the share of extra work."""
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
            rung = climb(tracer, budget - beside, beside)
            break
    extra = round(rung.cost.work / max(tracer.plain.work, 1) - 1, 3)
    return rung.savings, rung.cost.peak_bytes + beside, tracer.plain.peak_bytes + beside, extra


@contextmanager
def _subject(model: nn.Module, inputs: tuple[Any, ...], fake: bool) -> Iterator[Subject]:
    mode, before = FakeTensorMode(allow_non_fake_inputs=True), Snapshot(model.modules())
    gpus = {tensor.device.index for tensor in (*model.parameters(), *tensors_in(inputs)) if tensor.is_cuda}

    def twin(tensor: Tensor) -> Tensor:
        if fake:
            return Shape.of(tensor).empty()
        return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()

    def given(tensor: Tensor) -> Tensor:
        return twin(tensor).requires_grad_(tensor.requires_grad)

    try:
        lift_all(model)
        model.train()  # A backbone comes from a hub in eval mode.
        for layer in (layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)):
            vars(layer)["forward"] = partial(_BatchNorm.forward, layer)  # It would wait for the other ranks.
        with mode if fake else nullcontext():
            swap_tensors(model.modules(), twin)
            twins = tree_map_only(Tensor, given, inputs)

        def forward() -> Any:
            result = model(*tree_map_only(Tensor, lambda tensor: tensor, twins))
            return vars(result) if is_dataclass(result) else result

        with torch.random.fork_rng(sorted(gpus)), casts_uncached():
            yield Subject(model, forward, FusingBackend(_AS_IT_IS), mode, fake, given=tensors_in(twins))
    finally:
        before.restore()
