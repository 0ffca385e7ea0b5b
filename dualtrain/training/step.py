"""One optimizer step: accumulate, reduce, unscale, clip, and then update everything or nothing."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.data.randomness import Stream, random_bits
from dualtrain.loading.batch import Batch
from dualtrain.memory.phase_model import PhaseModel
from dualtrain.models.losses import Objective
from dualtrain.models.network import Network
from dualtrain.models.norm import Grouping, RunningStatistics
from dualtrain.models.optimizers import set_learning_rate, set_momentum
from dualtrain.models.random_freezing import RandomFreezing, drop_gradients, holding
from dualtrain.training.replaying import ReplayedPass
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
    ) -> None:
        recipe = phase_model.recipe
        self._state, self._backend, self._passes = state, backend, passes
        self._train, self._seed = recipe.train, recipe.run.seed
        self.network = Network(state.model, recipe, backend, compiled)
        self._replicated = backend.replicate(self.network, captured=graphed)
        self._objective = Objective(recipe, phase_model.encoding, backend)
        settings = recipe.train.random_freeze
        self._freezing = RandomFreezing(state.model, settings, self._seed, backend) if settings else None
        self._statistics = RunningStatistics(state.model, grouping)
        self._groups = passes * backend.replicas * grouping.groups
        self._parameters = [parameter for parameter in state.model.parameters() if parameter.requires_grad]
        self._zeros = backend.constant([0.0] * (2 + self._statistics.size))
        self._replayed = ReplayedPass(self._pass, self._parameters, backend) if graphed else None
        self._masks = False
        self.updating = False
        """True from an update's start to its end: an error in between leaves a state that can't be trusted."""
        self.clear_gradients()
        backend.end_step()

    def __call__(self, batches: Callable[[], Iterable[Batch]], pace: Pace, flags: Flags = list) -> StepResult:
        """`flags` gives this replica's reasons to stop, which ride on the step's own reduction."""
        progress = self._state.progress
        scaled = self._backend.traits.precision == "fp16"
        scale = progress.loss_scale if scaled else 1.0
        while True:
            total = self.accumulate(batches(), scale)
            self._replicated.finish()
            held = self._freezing.masks(progress.step, pace.epoch) if self._freezing else []
            drop_gradients(held)
            result, finite, statistics = self._judge(total, scale, flags())
            del total
            if not (scaled and _overflowed(result.read()) and scale > _MIN_LOSS_SCALE):
                break
            del held
            scale /= 2  # The same samples go again, so the scale never changes what is learned.
            self.clear_gradients()
        if self._masks:
            self._update_where(finite, statistics, pace, held)
        else:
            self._backend.end_step()
            if result.read().applied:
                self._update(statistics, pace, held)
                self._masks = self._backend.traits.lazy and self._counters_on_device()
                if scaled:
                    self._keep_scale(scale)
        del finite, statistics, held  # Or a lazy backend would compute them as outputs.
        self.clear_gradients()
        self._backend.end_step()
        progress.step += 1
        return result

    def accumulate(self, batches: Iterable[Batch], scale: float = 1.0, reduce: bool = True) -> Tensor:
        """This replica's passes. Returns its loss, its unreadable samples and its batch statistics."""
        backend = self._backend
        self.network.train()
        total = self._zeros
        for index, batch in enumerate(batches):
            bits = random_bits(Stream.DROPOUT, self._seed, self._state.progress.step, backend.rank, index)
            seed = int(bits[0]) >> 1
            if self._replayed:
                tally = self._replayed(batch, scale, seed)
            else:
                backend.seed(seed)
                with self._replicated.micro_step(last=reduce and index == self._passes - 1):
                    tally = self._pass(batch, scale)
            total = total + tally
            del tally, batch
            backend.end_step()  # Or a lazy backend would unroll all passes into one graph.
        return total

    def _pass(self, batch: Batch, scale: float | Tensor) -> Tensor:
        if not self._backend.traits.lazy:
            self._statistics.make_room()
        loss = self._objective(self._replicated(batch), batch) / self._train.batch_size
        (loss * scale).backward()
        return torch.cat([loss.detach()[None], (1 - batch.weights).sum()[None], *self._statistics.collect()])

    def _judge(self, total: Tensor, scale: float, flags: list[float]) -> tuple[StepResult, Tensor, Tensor]:
        total = self._backend.sum(torch.cat([total[:2], self._backend.constant(flags), total[2:]]) if flags else total)
        tally, statistics = total[: 2 + len(flags)], total[2 + len(flags) :] / self._groups
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if scale != 1:
            torch._foreach_mul_(gradients, 1 / scale)
        norm = torch.nn.utils.get_total_norm(gradients)
        if self._train.clip_grad is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._train.clip_grad, norm)
        finite = norm.isfinite() & total.isfinite().all()
        return StepResult(torch.cat([finite.float()[None], norm[None], tally])), finite, statistics

    def _update(self, statistics: Tensor, pace: Pace, held: list[tuple[Tensor, Tensor]]) -> None:
        optimizer, rate = self._state.optimizer, pace.rate
        # Kron draws random numbers, and every replica must draw the same ones.
        self._backend.seed(int(random_bits(Stream.DROPOUT, self._seed, self._state.progress.step)[0]) >> 1)
        # As data, the rate can't be mistaken for one of a traced graph's constants and force a compilation.
        as_data = optimizer.defaults.get("capturable", False)
        set_learning_rate(optimizer, self._backend.constant([rate])[0] if as_data else rate)
        if pace.momentum is not None:
            set_momentum(optimizer, pace.momentum, self._backend.constant([pace.momentum])[0] if as_data else None)
        self.updating = True
        with holding(held):
            optimizer.step()
        set_learning_rate(optimizer, rate)
        if pace.momentum is not None:
            set_momentum(optimizer, pace.momentum)
        self._statistics.update(statistics)
        if self._state.average:
            self._state.average.update(self._state.progress.step, self._backend)
        self.updating = False

    @torch.no_grad()
    def _update_where(self, finite: Tensor, statistics: Tensor, pace: Pace, held: list[tuple[Tensor, Tensor]]) -> None:
        """Drop a non-finite step without asking the device whether it was one."""
        before = [tensor.clone() for tensor in self._state.tensors()]
        self._update(statistics, pace, held)
        for tensor, old in zip(self._state.tensors(), before, strict=True):
            tensor.copy_(torch.where(finite, tensor, old))

    def _counters_on_device(self) -> bool:
        """Whether a mask can undo an update. An optimizer that counts on the host needs the step's result."""
        optimizer = self._state.optimizer
        values = [value for entry in optimizer.state.values() for value in entry.values()]
        values += [value for group in optimizer.param_groups for key, value in group.items() if "step" in key]
        return all(isinstance(value, Tensor) and value.device == self._backend.device for value in values)

    def _keep_scale(self, scale: float) -> None:
        progress = self._state.progress
        progress.steps_at_scale = progress.steps_at_scale + 1 if scale == progress.loss_scale else 1
        progress.loss_scale = scale
        if progress.steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
            progress.loss_scale, progress.steps_at_scale = 2 * scale, 0

    def release_graph(self) -> None:
        """Between steps, for work that needs the memory."""
        if self._replayed:
            self._replayed.release()

    def clear_gradients(self) -> None:
        if self._replayed:
            return self._replayed.clear_gradients()
        # With zeros in place of None, the first pass traces the same graph as the others.
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter) if self._backend.traits.lazy else None


def _overflowed(outcome: Outcome) -> bool:
    return math.isfinite(outcome.loss) and not math.isfinite(outcome.grad_norm)
