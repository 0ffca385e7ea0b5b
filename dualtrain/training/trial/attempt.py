"""One speed-up's turn in the trial, as its own process runs it: plan, pass, and time."""

import statistics
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dualtrain.backends.protocol import Backend, Target
from dualtrain.errors import RunError, one_line
from dualtrain.loading.batch import Batch
from dualtrain.models.network import place_model
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.plan import PhasePlan
from dualtrain.planning.planner import choose_phase
from dualtrain.training.fitting import FittedStep, NothingFits
from dualtrain.training.startup import new_state
from dualtrain.training.step import Step
from dualtrain.training.trial.agreement import NUDGES, Reference, Results
from dualtrain.training.trial.pinning import pinned

_TIMED_ROUNDS, _TIMED_SECONDS = 5, 2.0
_NUDGED_PASSES = 2
_LOSS_SCALE = 64.0


@dataclass(frozen=True)
class Measurement:
    plan: PhasePlan
    seconds: float
    """Of one pass."""
    results: Results
    reference: Reference | None
    """From the plain pass."""


@dataclass(frozen=True)
class Attempt:
    phase_model: PhaseModel
    """Its `hardware` keys say which speed-ups are on."""
    target: Target
    weights: dict[str, Tensor]
    batches: list[Batch]
    is_plain: bool

    def __call__(self, backend: Backend) -> Measurement:
        try:
            return self._measure(backend)
        except Exception as error:
            too_large = isinstance(error, NothingFits) or backend.is_out_of_memory(error)
            raise RunError("it ran out of memory" if too_large else one_line(error)) from None

    def _measure(self, backend: Backend) -> Measurement:
        # The waiting process holds some of the device.
        target = replace(self.target, capacity_bytes=min(self.target.capacity_bytes, backend.target().capacity_bytes))
        plan, model = choose_phase(self.phase_model, target), self.phase_model.build(backend.traits)
        model.load_state_dict(self.weights)
        _wake_silent_branches(model)
        state = new_state(place_model(model, backend), [self.phase_model], backend)
        plans = [plan]

        def replanned(smaller: PhasePlan) -> None:
            """Once, since a speed-up may need a little more than the plan allows for. Its time then decides."""
            if len(plans) > 1:
                raise NothingFits
            plans.append(smaller)

        step = FittedStep(self.phase_model, state, backend, target, plan, replanned)
        batches = [backend.place(batch) for batch in self.batches]
        seconds = _pass_seconds(step.current, batches)
        step.current.release_graph()
        backend.limit_memory(target.capacity_bytes)  # It fits. The noise is no part of training.
        with pinned(model) as samples:

            def results() -> Results:
                total = step.current.accumulate(batches, _LOSS_SCALE, reduce=False)
                trained = {
                    f"the gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None
                }
                found = {"the loss": total[:1], "the BatchNorm statistics": total[2:], **samples, **trained}
                found = {name: tensor.to("cpu", copy=True) for name, tensor in found.items()}
                step.current.clear_gradients()
                return found

            found, nudged, precision = results(), [], backend.traits.precision
            for seed in range(_NUDGED_PASSES * self.is_plain):
                _nudge(model, NUDGES[precision], seed)
                nudged.append(results())
        return Measurement(step.plan, seconds, found, Reference.of(found, nudged, precision) if nudged else None)


@torch.no_grad()
def _wake_silent_branches(model: nn.Module) -> None:
    """A residual branch that starts at zero has no gradients yet, and so would pass any comparison."""
    random = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.abs().max() < 1e-4:
            parameter.normal_(0, 0.1 / parameter.shape[1:].numel() ** 0.5, generator=random)


@torch.no_grad()
def _nudge(model: nn.Module, share: float, seed: int) -> None:
    random = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.mul_(1 + share * torch.randn(parameter.shape, generator=random).to(parameter.device))


def _pass_seconds(step: Step, batches: list[Batch]) -> float:
    times: list[float] = []
    while len(times) < _TIMED_ROUNDS or sum(times) < _TIMED_SECONDS:
        started = time.perf_counter()
        step.accumulate(batches, reduce=False).cpu()
        times.append(time.perf_counter() - started)
        step.clear_gradients()
    return statistics.median(times) / len(batches)
