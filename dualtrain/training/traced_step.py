"""The optimizer step where work is traced into graphs. It is two of them: a pass, and an update.

Whatever differs from step to step reaches them as data, and a step that is not finite is undone by a mask.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.layers.norm import Grouping, RunningStatistics
from dualtrain.loading.batch import MASK, Batch, batch_and_rest
from dualtrain.models.network import Network
from dualtrain.models.optimizers import set_learning_rate, set_momentum
from dualtrain.models.random_freezing import RandomFreezing, holding
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.tasks.objective import Objective
from dualtrain.training.ema import share_at
from dualtrain.training.flat_optimizer import FlatOptimizer, can_be_flat, joined, parted
from dualtrain.training.schedule import Pace
from dualtrain.training.state import State
from dualtrain.training.step import Flags, StepResult, step_seed

_Masks = list[tuple[Tensor, Tensor]]


class TracedStep:
    updating = False

    def __init__(
        self, state: State, phase_model: PhaseModel, backend: Backend, grouping: Grouping, passes: int
    ) -> None:
        recipe, model = phase_model.recipe, state.model
        self._state, self._backend, self._train, self._seed = state, backend, recipe.train, recipe.run.seed
        self.network = Network(model, recipe, backend)
        self._objective = Objective(recipe, phase_model.encoding, backend, state.frozen)
        self._target_names = [*phase_model.target_shapes(1), *[MASK] * bool(phase_model.canvas.mask_planes)]
        settings = recipe.train.random_freeze
        self._freezing = RandomFreezing(model, settings, self._seed) if settings else None
        self._statistics = RunningStatistics(model, grouping)
        self._groups = passes * backend.replicas * grouping.groups
        self._flat = state.flat = FlatOptimizer(state.optimizer) if can_be_flat(state.optimizer) else None
        self._parameters = (
            self._flat.parameters if self._flat else [each for each in model.parameters() if each.requires_grad]
        )
        self._sizes = [2, self._statistics.size, sum(parameter.numel() for parameter in self._parameters)]
        self.sums = torch.zeros(sum(self._sizes)).to(backend.device)
        """Of this replica's passes: the loss, the unreadable samples, the batch statistics, and the gradients."""
        self._can_mask = False
        own = [*model.parameters(), *model.buffers(), self.sums]
        replayed = self._replayed = backend.replayed if recipe.hardware.replay else self._lazily
        self._pass = replayed(self.one_pass, own, "a training pass")
        if self._flat:
            averages = state.average.tensors.values() if state.average else ()
            self._update = replayed(self._flat_update, [*own, *self._flat.tensors(), *averages], "the update")
        backend.end_step()

    def __call__(self, batches: Callable[[], Iterable[Batch]], pace: Pace, flags: Flags = list) -> StepResult:
        backend, progress = self._backend, self._state.progress
        self.network.train()
        for index, batch in enumerate(batches()):
            backend.seed(step_seed(self._seed, progress.step, backend.rank, index))
            self._pass(*batch.tensors())
        backend.seed(step_seed(self._seed, progress.step))
        share = share_at(progress.step, self._train.ema or 0)
        draws = self._freezing.draws(progress.step, pace.epoch) if self._freezing else []
        # Each ends with a number that nothing reads, so that none is empty.
        given = [backend.constant([*values, 0]) for values in (flags(), [pace.lr, pace.momentum or 0, share], draws)]
        result = self._update(*given) if self._flat else self._other_update(pace, *given)
        progress.step += 1
        return StepResult(result)

    def scorer(self, features: bool) -> Callable[..., Tensor]:
        """A function that scores batches, for one validation only.

        Some models cache tensors in eval mode, which a graph would keep as constants.
        """
        model = self.network.eval().model
        scores = self._replayed(self._scoring(features), [*model.parameters(), *model.buffers()], "a validation pass")
        return lambda batch, *carried: scores(*batch._replace(targets={}).tensors(), *carried)

    def release_graph(self) -> None:
        """A compiled graph holds no memory between its runs."""

    def close(self) -> None:
        if self._flat:
            self._flat.close()
        self._state.flat = None

    def one_pass(self, *parts: Tensor) -> Tensor:
        batch = Batch.of(parts, self._target_names)
        loss = self._objective.of_pass(self.network, self.network, batch) / self._train.batch_size
        loss.backward()
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._parameters]
        self.sums += joined([loss.detach(), (1 - batch.weights).sum(), *self._statistics.collect(), *gradients])
        self._state.model.zero_grad()
        return loss.detach()[None] * 1

    def _lazily(self, function: Callable[..., Tensor], state: Sequence[Tensor], title: str) -> Callable[..., Tensor]:
        def call(*arguments: Tensor) -> Tensor:
            result = function(*arguments)
            self._backend.end_step()  # Or all passes would unroll into one graph.
            return result

        return call

    def _scoring(self, features: bool) -> Callable[..., Tensor]:
        scorer = self._objective.scorer(self.network, features)
        return torch.no_grad()(lambda *parts: scorer(*batch_and_rest(parts)))

    def _reduce_and_clip(self, flags: Tensor, masks: _Masks) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """The step's result, whether it is finite, its statistics, its clipped gradient, and where that is held."""
        total = self._backend.sum(torch.cat([self.sums, flags]))
        tally, statistics, gradient, flags = total.split([*self._sizes, len(flags)])
        self.sums.copy_(torch.zeros_like(self.sums))
        held = None
        if masks:
            by_id, never = (
                {id(parameter): mask for parameter, mask in masks},
                torch.zeros_like(masks[0][1].flatten()[0]),
            )
            held = joined(by_id.get(id(each), never).expand(each.shape) for each in self._parameters)
            gradient = gradient.masked_fill(held, 0)
        norm = gradient.square().sum().sqrt()
        if self._train.clip_grad is not None:
            gradient = gradient * (self._train.clip_grad / (norm + 1e-6)).clamp(max=1)
        finite = norm.isfinite() & torch.cat([tally, statistics]).isfinite().all()
        result = torch.cat([finite.float()[None], norm[None], tally, flags[:-1]])
        return result, finite, statistics / self._groups, gradient, held

    @torch.no_grad()
    def _flat_update(self, flags: Tensor, numbers: Tensor, draws: Tensor) -> Tensor:
        assert self._flat is not None
        result, finite, statistics, gradient, held = self._reduce_and_clip(flags, self._masks(draws))
        self._flat.step(gradient, numbers[0], numbers[1] if self._train.schedule == "one_cycle" else None, finite, held)
        self._follow(statistics, numbers[2], finite)
        return result

    @torch.no_grad()
    def _other_update(self, pace: Pace, flags: Tensor, numbers: Tensor, draws: Tensor) -> Tensor:
        """Any other optimizer may read or count on the host, so it is traced at each step."""
        masks = self._masks(draws)
        result, finite, statistics, gradient, _ = self._reduce_and_clip(flags, masks)
        if not self._can_mask:
            self._backend.end_step()
        if self._can_mask or StepResult(result).read().applied:
            self._step_where(finite, gradient, masks, pace, numbers)
            self._follow(statistics, numbers[2], finite)
            self._can_mask = self._counts_on_the_device()
        del finite, statistics, gradient, masks, _  # Or they would be computed as outputs.
        self._backend.end_step()
        return result

    def _step_where(self, finite: Tensor, gradient: Tensor, masks: _Masks, pace: Pace, numbers: Tensor) -> None:
        optimizer = self._state.optimizer
        changing = [*self._parameters, *self._state.optimizer_tensors()] if self._can_mask else []
        before = [tensor.clone() for tensor in changing]
        for parameter, part in zip(self._parameters, parted(gradient, self._parameters), strict=True):
            parameter.grad = part.clone()
        # As data, the learning rate can't be mistaken for one of the graph's constants and force a compilation.
        self._set_pace(pace, numbers if optimizer.defaults.get("capturable") else None)
        with holding(masks):
            optimizer.step()
        self._set_pace(pace, None)
        self._state.model.zero_grad()
        for tensor, old in zip(changing, before, strict=True):
            tensor.copy_(torch.where(finite, tensor, old))

    def _masks(self, draws: Tensor) -> _Masks:
        return self._freezing.masks(draws) if self._freezing else []

    def _follow(self, statistics: Tensor, share: Tensor, finite: Tensor) -> None:
        self._statistics.update_where(finite, statistics)
        if self._state.average:
            self._state.average.move(share * finite)

    def _set_pace(self, pace: Pace, numbers: Tensor | None) -> None:
        set_learning_rate(self._state.optimizer, pace.lr if numbers is None else numbers[0])
        if pace.momentum is not None:
            set_momentum(self._state.optimizer, pace.momentum, None if numbers is None else numbers[1])

    def _counts_on_the_device(self) -> bool:
        """Whether a mask can undo an update. An optimizer that counts on the host needs the step's result."""
        optimizer = self._state.optimizer
        values = [value for entry in optimizer.state.values() for value in entry.values()]
        if any("step" in key for group in optimizer.param_groups for key in group):
            return False
        return all(isinstance(value, Tensor) and value.device == self._backend.device for value in values)
