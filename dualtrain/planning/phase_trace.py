"""A recipe's step for the planner: its pass as a `Subject`, and all that lies on the device beside that pass."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from dualtrain.backends.protocol import DTYPES, Target
from dualtrain.backends.tracing import TracingBackend
from dualtrain.layers.blocks import compilable_blocks, is_users_code
from dualtrain.layers.norm import RunningStatistics
from dualtrain.memory.apply.isolation import quiet_fakes
from dualtrain.memory.apply.policy import BLOCK, CheckpointPolicy, apply_policy
from dualtrain.memory.apply.recompute import OwnCheckpoints
from dualtrain.memory.apply.snapshot import swap_tensors
from dualtrain.memory.solver.solve import MOST_NORMS, Candidate, solve
from dualtrain.memory.tensors import LiveBytes
from dualtrain.memory.trace.fusion import SimulatedDevice
from dualtrain.memory.trace.meter import Meter
from dualtrain.memory.trace.tracer import PassCost, Subject, Tracer
from dualtrain.models.network import Network
from dualtrain.models.optimizers import toy_optimizer
from dualtrain.planning.large_tensors import MOST_ELEMENTS, LargeTensorWatch, broken_operators
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.speedups import demanded
from dualtrain.tasks.objective import Objective, frozen_module
from dualtrain.transforms.preprocessor import memory_format


@dataclass(frozen=True)
class Resident:
    """The bytes that stay on the device from one pass to the next."""

    weights: int
    gradients: int
    optimizer: int
    batches: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.batches


@dataclass(frozen=True)
class StepCost:
    peak_bytes: int
    work: float
    """One pass's time, in units of moving one byte."""


class PhaseTracer:
    """A phase on one replica of a target, at one micro-batch. It allocates nothing large."""

    def __init__(self, phase_model: PhaseModel, target: Target, micro_batch: int) -> None:
        self._phase_model, self._target, self.micro_batch = phase_model, target, micro_batch
        backend, mode = self._backend, self._mode = TracingBackend(target), FakeTensorMode(allow_non_fake_inputs=True)
        recipe, layout = phase_model.recipe, phase_model.layout(target.replicas)
        self.accumulation = layout.batch_size // target.replicas // micro_batch
        model, speedups = fake_model(phase_model, backend, mode), demanded(phase_model, target, micro_batch)
        with torch.device("meta"):
            self._frozen = frozen_module(phase_model.encoding.main, 0, False)
        with mode:
            if self._frozen is not None:
                backend.adapt(self._frozen)
                make_fake(self._frozen, memory_format(backend.traits))
            RunningStatistics(model, layout.grouping(micro_batch, backend))
            self._batch = phase_model.blank_batch(micro_batch, backend.staging)
            self._network = Network(model, recipe, backend).train()
            self._objective = Objective(recipe, phase_model.encoding, backend, self._frozen)
        # Gradients outlast a pass when they accumulate.
        lasting = self.accumulation > 1 or target.traits.lazy or speedups["graphed"]
        self._weigh(model, lasting, speedups["graphed"])
        compiled, whole = compilable_blocks(model) if speedups["compiled"] else [], recipe.train.int8_activations
        whole = whole or phase_model.features is not None  # No block of the backbone runs.
        subject = Subject(
            model,
            self._forward,
            SimulatedDevice(target.flops_per_byte, target.traits.lazy, backend.rules),
            mode,
            True,
            lasting,
            compiled,
            whole,
            self._batch.tensors(),
            checked=is_users_code(model),
        )
        try:
            self._tracer = Tracer(subject)
        except OwnCheckpoints:
            self._tracer = Tracer(replace(subject, whole=True, compiled=()))
        self._inputs: dict[int, StepCost] = {}
        self.plain = self._step(self._tracer.plain, 0)

    def within(self, budget: int) -> tuple[CheckpointPolicy, StepCost]:
        """The cheapest policy that fits the budget or, if none does, the smallest."""
        sizes, bag = self._input_sizes(), self._phase_model.canvas.views > 1
        floor = max(self._input(sizes[-1]).peak_bytes, self._in_update - self._beside)
        if self._tracer.subject.whole:
            strategy = self._every_block()
        else:
            # A bag has no smaller micro-batch to fall back on, so there any number of passes beats a refusal.
            strategy = solve(
                self._tracer, max(budget - self._beside, floor), self._beside, 10**6 if bag else MOST_NORMS
            )
        limit = max(budget - self._beside, strategy.cost.peak_bytes, floor)
        size = next(size for size in sizes if self._input(size).peak_bytes <= limit)
        return replace(strategy.policy, images_at_once=size), self._step(strategy.cost, size)

    def broken_by_size(self, policy: CheckpointPolicy) -> set[str]:
        """The operators that would get a larger tensor than this machine's GPU libraries can index."""
        smallest_element_bytes = 2
        if not self._target.traits.gpu or self.plain.peak_bytes <= smallest_element_bytes * MOST_ELEMENTS:
            return set()
        if not (broken := broken_operators()):
            return set()
        undo = apply_policy(self._tracer.subject.model, policy, self._backend)
        try:
            with quiet_fakes(), self._mode, LargeTensorWatch() as watch:
                self._forward()
        finally:
            undo()
        return watch.operators & broken

    def _every_block(self) -> Candidate:
        """The one policy for a model that has checkpoints of its own."""
        policy = CheckpointPolicy(dict.fromkeys(compilable_blocks(self._tracer.subject.model), BLOCK))
        strategies = Candidate(CheckpointPolicy(), self._tracer.plain), Candidate(policy, self._tracer.step(policy))
        return min(strategies, key=lambda strategy: strategy.cost.peak_bytes)

    def _forward(self) -> Tensor:
        if self._batch.holds_features:
            return self._objective(self._network(self._batch), self._batch)
        traits, size = self._target.traits, self._phase_model.recipe.train.image_size
        shape = (self.micro_batch * self._phase_model.canvas.views, self._phase_model.encoding.channels, *size)
        images = torch.empty(shape, dtype=DTYPES[traits.precision], memory_format=memory_format(traits))
        images, prepared = self._objective.prepared(self._network, images, self._batch)
        return self._objective(self._network.outputs(images, self._batch), self._batch, prepared)

    def _input_sizes(self) -> list[int]:
        """All at once, and then fewer and fewer."""
        count, least = self.micro_batch * self._phase_model.canvas.views, 1 + self._phase_model.recipe.augment.mixes
        sizes = [size for size in (64, 16, 4, least) if size < count]
        return [0] if self._target.traits.lazy else [0, *sizes]

    def _input(self, size: int) -> StepCost:
        if size not in self._inputs:
            network, meter = self._network, Meter(self._target.flops_per_byte)
            for tensor in self._batch.tensors():
                meter.follow(tensor, counted=False)
            with self._mode, meter:
                part = next(network.cut(self._batch, size))[1] if size else self._batch
                made = network.images(part)
            share = self._batch.sizes.shape[:2].numel() / len(made)
            self._inputs[size] = StepCost(meter.peak + round(share * made.nbytes) * bool(size), meter.work * share)
        return self._inputs[size]

    def _step(self, cost: PassCost, images_at_once: int) -> StepCost:
        handling = self._input(images_at_once)
        in_pass = max(cost.peak_bytes, handling.peak_bytes) + self._beside
        return StepCost(max(in_pass, self._in_update), cost.work + self._input(0).work)

    def _weigh(self, model: nn.Module, lasting: bool, graphed: bool) -> None:
        train, stateless = self._phase_model.recipe.train, set(self._phase_model.stateless)
        gradients = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        buckets = gradients if self._target.replicas > 1 else 0  # DDP holds a second copy.
        weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        state_share, update_share = self._optimizer_shares
        optimized = sum(p.nbytes for name, p in model.named_parameters() if name not in stateless)
        state = round(state_share * optimized) + weights * bool(train.ema)
        if self._frozen is not None:
            weights += sum(tensor.nbytes for tensor in (*self._frozen.parameters(), *self._frozen.buffers()))
        # The next batch has arrived, and a graph has one of its own.
        batches = (2 + graphed) * sum(tensor.nbytes for tensor in self._batch.tensors())
        self.resident = Resident(weights, gradients + buckets, state, batches)
        # Random freezing keeps the old values and its masks during an update.
        update = round((update_share + 1.5 * bool(train.random_freeze)) * gradients)
        # A graph holds on to its memory during the update.
        self._beside = self.resident.total - gradients * (not lasting) + update * graphed
        self._in_update = self.resident.total + update

    @cached_property
    def _optimizer_shares(self) -> tuple[float, float]:
        """Its state, and what an update takes on top, per byte of trained weights: measured on a small model."""
        toy = nn.ParameterDict({f"weight{index}": torch.ones(64, 64) for index in range(16)})
        gradients = [torch.ones_like(parameter) for parameter in toy.parameters()]
        for parameter, gradient in zip(toy.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer = toy_optimizer(toy, self._phase_model.recipe.train)
        meter = LiveBytes([*toy.parameters(), *gradients])
        before = meter.current
        with meter:
            optimizer.step()
        state = 2 * (meter.current - before) / before
        fused = self._target.traits.optimizer_options.get("fused") and "fused" in optimizer.defaults
        return state, 0 if fused else 1 + state


def fake_model(phase_model: PhaseModel, backend: TracingBackend, mode: FakeTensorMode) -> nn.Module:
    with torch.device("meta"):  # Outside the fake mode, since constructors compute with small tensors.
        model = phase_model.build(backend.traits)
    backend.adapt(model)
    with mode:
        make_fake(model, memory_format(backend.traits))
    return model


def make_fake(model: nn.Module, layout: torch.memory_format) -> None:
    """Put a fake CPU tensor in place of each of the model's tensors."""

    def fake(tensor: Tensor) -> Tensor:
        own_layout = layout if tensor.dim() == 4 else torch.contiguous_format
        return torch.empty(tensor.shape, dtype=tensor.dtype, memory_format=own_layout)

    swap_tensors(model.modules(), fake)
