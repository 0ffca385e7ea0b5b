"""One optimizer step: gradient accumulation, then reduce, unscale, clip, and update everything or nothing."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.data.randomness import Stream, random_bits
from dualtrain.layers.norm import Grouping, RunningStatistics
from dualtrain.loading.batch import Batch
from dualtrain.models.network import Network
from dualtrain.models.optimizers import set_learning_rate, set_momentum
from dualtrain.models.random_freezing import RandomFreezing, drop_gradients, holding
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.tasks.objective import Objective
from dualtrain.training.cuda_graph import ReplayedPass
from dualtrain.training.schedule import Pace
from dualtrain.training.state import State

Flags = Callable[[], list[float]]
_STEPS_TO_DOUBLE_SCALE = 2000
_MIN_LOSS_SCALE = 2.0**-10


@dataclass(frozen=True)
class Outcome:
    """What all replicas know of a step, once its result is read from the device."""

    applied: bool
    loss: float
    grad_norm: float
    unreadable: int
    flags: list[float]
    """Summed over the replicas."""


class StepResult:
    """A step's few numbers. They stay on the device until they are asked for."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._outcome: Outcome | None = None

    def read(self) -> Outcome:
        if self._outcome is None:
            applied, grad_norm, loss, unreadable, *flags = self._values.cpu().tolist()
            self._outcome = Outcome(bool(applied), loss, grad_norm, round(unreadable), flags)
        return self._outcome


class Step:
    """Built from the state and a plan. It holds nothing that is lost by building it again."""

    def __init__(
        self,
        state: State,
        phase_model: PhaseModel,
        backend: Backend,
        grouping: Grouping,
        passes: int,
        *,
        compiled: bool = False,
        graphed: bool = False,
        images_at_once: int = 0,
    ) -> None:
        recipe = phase_model.recipe
        self._state, self._backend, self._passes = state, backend, passes
        self._train, self._seed = recipe.train, recipe.run.seed
        self.network = Network(state.model, recipe, backend, compiled, images_at_once)
        self._replicated = backend.replicate(self.network, captured=graphed)
        self._objective = Objective(recipe, phase_model.encoding, backend, state.frozen)
        settings = recipe.train.random_freeze
        self._freezing = RandomFreezing(state.model, settings, self._seed) if settings else None
        self._statistics = RunningStatistics(state.model, grouping)
        self._groups = passes * backend.replicas * grouping.groups
        self._parameters = [parameter for parameter in state.model.parameters() if parameter.requires_grad]
        self._zeros = backend.constant([0.0] * (2 + self._statistics.size))
        self._replayed = ReplayedPass(self._pass, self._parameters, backend) if graphed else None
        self.updating = False
        """True from an update's start to its end: an error in between leaves a state that can't be trusted."""
        self.clear_gradients()

    def __call__(self, batches: Callable[[], Iterable[Batch]], pace: Pace, flags: Flags = list) -> StepResult:
        """`flags` gives this replica's reasons to stop, which ride on the step's own reduction."""
        progress = self._state.progress
        scaled = self._backend.traits.precision == "fp16"
        scale = progress.loss_scale if scaled else 1.0
        while True:
            total = self.accumulate(batches(), scale)
            self._replicated.finish()
            held = self._held(pace.epoch)
            drop_gradients(held)
            result, statistics = self._reduce_and_clip(total, scale, flags())
            del total
            if not (scaled and _overflowed(result.read()) and scale > _MIN_LOSS_SCALE):
                break
            del held
            scale /= 2  # The same samples go again, so the scale never changes what is learned.
            self.clear_gradients()
        if result.read().applied:
            self._update(statistics, pace, held)
            if scaled:
                self._keep_scale(scale)
        self.clear_gradients()
        progress.step += 1
        return result

    def accumulate(self, batches: Iterable[Batch], scale: float = 1.0, reduce: bool = True) -> Tensor:
        """This replica's passes. Returns its loss, its unreadable samples and its batch statistics."""
        backend = self._backend
        self.network.train()
        total = self._zeros
        for index, batch in enumerate(batches):
            seed = step_seed(self._seed, self._state.progress.step, backend.rank, index)
            if self._replayed:
                tally = self._replayed(batch, scale, seed)
            else:
                backend.seed(seed)
                with self._replicated.micro_step(last=reduce and index == self._passes - 1):
                    tally = self._pass(batch, scale)
            total = total + tally
            del tally, batch
        return total

    def _pass(self, batch: Batch, scale: float | Tensor) -> Tensor:
        self._statistics.make_room()
        loss = self._objective.of_pass(self.network, self._replicated, batch) / self._train.batch_size
        (loss * scale).backward()
        return torch.cat([loss.detach()[None], (1 - batch.weights).sum()[None], *self._statistics.collect()])

    def _reduce_and_clip(self, total: Tensor, scale: float, flags: list[float]) -> tuple[StepResult, Tensor]:
        total = self._backend.sum(torch.cat([total[:2], self._backend.constant(flags), total[2:]]) if flags else total)
        tally, statistics = total[: 2 + len(flags)], total[2 + len(flags) :] / self._groups
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if scale != 1:
            torch._foreach_mul_(gradients, 1 / scale)
        norm = torch.nn.utils.get_total_norm(gradients)
        if self._train.clip_grad is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._train.clip_grad, norm)
        finite = norm.isfinite() & total.isfinite().all()
        return StepResult(torch.cat([finite.float()[None], norm[None], tally])), statistics

    def _update(self, statistics: Tensor, pace: Pace, held: list[tuple[Tensor, Tensor]]) -> None:
        optimizer, step = self._state.optimizer, self._state.progress.step
        self._backend.seed(step_seed(self._seed, step))
        set_learning_rate(optimizer, pace.lr)
        if pace.momentum is not None:
            set_momentum(optimizer, pace.momentum)
        self.updating = True
        with holding(held):
            optimizer.step()
        self._statistics.update(statistics)
        if self._state.average:
            self._state.average.update(step)
        self.updating = False

    def _held(self, epoch: int) -> list[tuple[Tensor, Tensor]]:
        freezing, step = self._freezing, self._state.progress.step
        return freezing.masks(self._backend.constant(freezing.draws(step, epoch))) if freezing else []

    def _keep_scale(self, scale: float) -> None:
        progress = self._state.progress
        progress.steps_at_scale = progress.steps_at_scale + 1 if scale == progress.loss_scale else 1
        progress.loss_scale = scale
        if progress.steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
            progress.loss_scale, progress.steps_at_scale = 2 * scale, 0

    def scorer(self, features: bool) -> Callable[..., Tensor]:
        return self._objective.scorer(self.network.eval(), features)

    def close(self) -> None:
        """All its state is the optimizer's already."""

    def release_graph(self) -> None:
        """Between steps, for work that needs the memory."""
        if self._replayed:
            self._replayed.release()

    def clear_gradients(self) -> None:
        if self._replayed:
            return self._replayed.clear_gradients()
        for parameter in self._parameters:
            parameter.grad = None


def step_seed(seed: int, step: int, *place: int) -> int:
    """A pass's `place` is its replica and its number. The update has none: Kron must draw alike on all."""
    return int(random_bits(Stream.DROPOUT, seed, step, *place)[0]) >> 1


def _overflowed(outcome: Outcome) -> bool:
    return math.isfinite(outcome.loss) and not math.isfinite(outcome.grad_norm)
