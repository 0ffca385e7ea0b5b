"""The step under its plan: rehearsed before step 1, and moved to a smaller plan if memory still runs out."""

import gc
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend, Target
from dualtrain.console import warn
from dualtrain.errors import RunError, one_line
from dualtrain.layers.blocks import compilable_blocks, is_users_code
from dualtrain.loading.batch import Batch
from dualtrain.memory.apply.policy import apply_policy
from dualtrain.memory.apply.recompute import ForwardState
from dualtrain.memory.tensors import LiveBytes
from dualtrain.models.freezing import set_frozen
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.plan import PhasePlan
from dualtrain.planning.planner import budget_bytes, choose_phase, closest_phase
from dualtrain.planning.speedups import SPEEDUPS, with_hardware
from dualtrain.training.schedule import Pace
from dualtrain.training.state import State
from dualtrain.training.step import Flags, Step, StepResult
from dualtrain.training.traced_step import TracedStep

Result = TypeVar("Result")
_RUNG_DOWN = 0.8
"""After running out of memory, the next plan's tensors take at most this share of the last one's."""


class NothingFits(RunError):
    pass


def smaller_plan(phase_model: PhaseModel, target: Target, like: PhasePlan, failed_bytes: int) -> PhasePlan:
    # A graph that the trial chose is given up, since it keeps its memory from all other uses.
    kept = with_hardware(phase_model, compile=like.compiled, autotune=like.autotuned)
    smaller = closest_phase(kept, target, target.predicted_bytes(int(_RUNG_DOWN * failed_bytes)))
    if smaller.tensor_bytes >= failed_bytes:
        raise NothingFits(
            f"Out of memory under the smallest plan ({smaller.describe()}). Free the device and run the same "
            "command again, or lower train.norm_batch or train.image_size."
        )
    return replace(smaller, trial=like.trial)


class FittedStep:
    _step: Step | TracedStep

    def __init__(
        self,
        phase_model: PhaseModel,
        state: State,
        backend: Backend,
        target: Target,
        plan: PhasePlan,
        replanned: Callable[[PhasePlan], None] = lambda _: None,
    ) -> None:
        self._phase_model, self._state, self._backend, self._target = phase_model, state, backend, target
        self._budget, self._replanned = budget_bytes(phase_model.recipe.hardware, target), replanned
        self._scoring_batch: int | None = None
        if features := phase_model.features:
            self._scoring_batch = min(plan.micro_batch, features.samples_a_pass(features.scored_views))
        self._counted_peak: int | None = None
        set_frozen(state.model, phase_model.frozen)
        self._undo: Callable[[], None] = lambda: None
        if plan.trial and any(
            getattr(plan, speedup.field) and speedup.setting(phase_model) == "auto" for speedup in SPEEDUPS
        ):
            self._start_or_drop_speedups(plan)
        else:
            self._start(plan)

    def __call__(self, batches: Callable[[int, int], Iterable[Batch]], pace: Pace, flags: Flags = list) -> StepResult:
        """`batches` gives the step's samples for a micro-batch and an accumulation, as often as it is asked."""
        return self._persisting(
            lambda: self._step(partial(batches, self.plan.micro_batch, self.plan.accumulation), pace, flags)
        )

    def within_memory(self, work: Callable[[int], Result]) -> Result:
        """Do work without gradients, given the micro-batch to use. Any size gives the same result."""
        self._step.release_graph()
        while True:
            size = self._scoring_batch or self.plan.micro_batch
            try:
                return work(size)
            except RuntimeError as error:
                self._raise_unless_recoverable(error, can_shrink=size > 1)
            self._scoring_batch = size // 2
            warn(f"Out of memory in validation: going on with {self._scoring_batch} images a pass.")
            self._reclaim()

    @property
    def current(self) -> Step:
        """The step itself, without recovery from running out of memory. A lazy device has none."""
        assert isinstance(self._step, Step)
        return self._step

    def scorer(self, features: bool) -> Callable[..., Tensor]:
        return self._step.scorer(features)

    def peak_bytes(self) -> int | None:
        return self._backend.peak_bytes() or self._counted_peak

    def close(self) -> None:
        """Take the checkpoint policy off the model."""
        self._undo()
        self._undo = lambda: None
        if step := vars(self).pop("_step", None):
            step.close()
        self._state.model.zero_grad()

    def _start(self, plan: PhasePlan) -> None:
        self._install(plan)
        # There, a graph that does not fit fails to compile, before it changes anything.
        if not self._backend.traits.lazy:
            self._persisting(self._rehearse_unseen)

    def _start_or_drop_speedups(self, plan: PhasePlan) -> None:
        """A verdict may come from another machine with the same card, and this one may lack a C compiler."""
        fault = None
        try:
            with self._backend.silent_groups():
                self._start(plan)
        except Exception as error:
            fault = one_line(error)
        if fault := next(filter(None, gather_json(self._backend, fault)), None):
            if self._backend.rank == 0:
                warn(f"Dropped the speed-ups, which worked in their trial and fail here: {fault}.")
            self.close()
            self._reclaim()
            self._start(choose_phase(with_hardware(self._phase_model, micro_batch=plan.micro_batch), self._target))
            self._replanned(self.plan)

    def _install(self, plan: PhasePlan) -> None:
        backend, model = self._backend, self._state.model
        self.plan = plan
        compiled = compilable_blocks(model) if plan.compiled else ()
        self._undo = apply_policy(model, plan.policy, backend, compiled, checked=is_users_code(model))
        grouping = self._phase_model.layout(self._target.replicas).grouping(plan.micro_batch, backend)
        parts = self._state, self._phase_model, backend, grouping, plan.accumulation
        if backend.traits.lazy:
            self._step = TracedStep(*parts)
        else:
            size = plan.policy.images_at_once
            self._step = Step(*parts, compiled=plan.compiled, graphed=plan.graphed, images_at_once=size)
        backend.search_kernels(plan.autotuned)
        backend.limit_memory(self._budget)

    def _rehearse_unseen(self) -> None:
        """A user's model may count its calls, or keep statistics of its own."""
        model = self._state.model
        with ForwardState([model], checked=True).restored() if is_users_code(model) else nullcontext():
            self._rehearse()

    def _rehearse(self) -> None:
        """One pass on blank images, beside as many bytes as training will hold. It changes no state."""
        backend, plan, state = self._backend, self.plan, self._state
        if plan.accumulation > 1 and not plan.graphed:
            for parameter in state.model.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        present = sum(tensor.nbytes for tensor in state.optimizer_tensors())
        batch = backend.place(self._phase_model.blank_batch(plan.micro_batch, backend.staging))
        missing = sum(tensor.nbytes for tensor in batch.tensors()) + max(0, plan.optimizer_bytes - present)
        if self._target.replicas > 1 and (plan.graphed or backend.replicas == 1):
            missing += plan.gradient_bytes // 2  # The copy that is summed over the replicas, where DDP holds none yet.
        ballast = torch.empty(missing, dtype=torch.uint8, device=backend.device)
        if backend.peak_bytes() is not None or plan.compiled:
            self.current.accumulate([batch], reduce=False)
        else:
            gradients = [parameter.grad for parameter in state.model.parameters() if parameter.grad is not None]
            with LiveBytes(
                [*state.model.parameters(), *state.tensors(), *gradients, ballast, *batch.tensors()]
            ) as live:
                self.current.accumulate([batch], reduce=False)
            self._counted_peak = live.peak
            del gradients
        del ballast, batch
        self.current.release_graph()  # Step 1 captures it again, so that the device's peak counts it.
        self.current.clear_gradients()
        backend.limit_memory(self._budget)  # Trying kernels and compiling take more than training does.

    def _persisting(self, work: Callable[[], Result]) -> Result:
        while True:
            try:
                return work()
            except RuntimeError as error:
                self._raise_unless_recoverable(error, can_shrink=not self._step.updating)
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self._step_down()

    def _step_down(self) -> None:
        failed = self.plan
        self.close()
        self._reclaim()
        smaller = smaller_plan(self._phase_model, self._target, failed, failed.tensor_bytes)
        self._replanned(smaller)
        self._install(smaller)
        warn(f"Out of memory: redoing step {self._state.progress.step + 1} with {smaller.describe()}.")

    def _raise_unless_recoverable(self, error: RuntimeError, can_shrink: bool) -> None:
        # Other replicas wait in a collective that this one will not reach, and a lazy graph is half traced.
        alone = self._backend.replicas == 1 and not self._backend.traits.lazy
        if not (can_shrink and alone and self._backend.is_out_of_memory(error)):
            raise error

    def _reclaim(self) -> None:
        gc.collect()
        self._backend.limit_memory(self._budget)
