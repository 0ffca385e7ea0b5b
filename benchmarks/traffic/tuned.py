"""dualtrain's real training pass on fake tensors, with its compiled parts lowered for a described card."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.compile_fx import compile_fx
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.traffic.kernels import Counter, Kernel
from benchmarks.traffic.lowering import Chip, Lowered, act_out, lower
from dualtrain.backends.eager.compiling import Inductor, compile_block
from dualtrain.backends.protocol import Target
from dualtrain.backends.tracing import TracingBackend
from dualtrain.layers.blocks import compilable_blocks
from dualtrain.memory.apply.policy import apply_policy
from dualtrain.memory.tensors import LiveBytes
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.phase_trace import fake_model
from dualtrain.planning.plan import PhasePlan
from dualtrain.training.startup import new_state
from dualtrain.training.step import Step


@dataclass
class TunedPass:
    kernels: list[Kernel]
    graphs: list[Lowered]
    """The distinct ones."""
    peak_bytes: int
    """Of Inductor's buffers and all other tensors, as a plan's `tensor_bytes` counts them."""


class _PassingCounter(Counter):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch would not compile while it is active.


class _PassingLiveBytes(LiveBytes):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@dataclass(frozen=True)
class _Lowering(Inductor):
    chip: Chip
    counter: Counter
    graphs: list[Lowered] = field(compare=False)

    def build(self, graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
        return compile_fx(graph, inputs, self._lower, options | {"force_disable_caches": True})

    def _lower(
        self, module: Any, inputs: list[Any], is_backward: bool = False, is_inference: bool = False, **_: Any
    ) -> Any:
        lowered = lower(module, inputs, self.chip, is_backward, is_inference)
        self.graphs.append(lowered)

        def run(inputs: list[Any]) -> list[Any]:
            self.counter.add(lowered.kernels)
            return act_out(lowered, inputs)

        run._boxed_call = True
        return run


class _DescribedBackend(TracingBackend):
    def __init__(self, target: Target, chip: Chip) -> None:
        super().__init__(target)
        self.chip, self.counter, self.graphs = chip, _PassingCounter(), []

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        return compile_block(
            function, _Lowering(self.traits.channels_last, recompute_norms, self.chip, self.counter, self.graphs)
        )


def tuned_pass(phase_model: PhaseModel, target: Target, plan: PhasePlan, chip: Chip) -> TunedPass:
    torch.compiler.reset()
    backend, mode = _DescribedBackend(target, chip), FakeTensorMode(allow_non_fake_inputs=True)
    model, counter = fake_model(phase_model, backend, mode), backend.counter
    with mode:
        apply_policy(model, plan.policy, backend, compilable_blocks(model))
        grouping = phase_model.layout(target.replicas).grouping(plan.micro_batch, backend)
        step = Step(new_state(model, [phase_model], backend), phase_model, backend, grouping, 1, compiled=True)
        batch = phase_model.blank_batch(plan.micro_batch, backend.staging)
        images = step.network.images

        def counted_images(*args: Any) -> Any:
            with counter.counting_as("input"):
                return images(*args)

        with patch.object(step.network, "images", counted_images):
            step.accumulate([batch])
            step.clear_gradients()
            with _PassingLiveBytes([*model.state_dict().values(), *batch.tensors()]) as live, counter:
                counter.kernels.clear()
                step.accumulate([batch])
    return TunedPass(counter.kernels, backend.graphs, live.peak + plan.optimizer_bytes + plan.batch_bytes // 2)
