"""What a step, or one block of it, takes in memory and in work, found by running it on fake tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map, tree_map_only

from dualtrain.backends.protocol import Target, Traits
from dualtrain.backends.tracing import TracingBackend
from dualtrain.memory.fused import FusingBackend
from dualtrain.memory.live import LiveBytes
from dualtrain.memory.meter import Meter, tensors_in
from dualtrain.memory.phase_model import PhaseModel
from dualtrain.memory.savings import KEEP, Savings, apply_savings
from dualtrain.memory.ways import demanded
from dualtrain.models.blocks import compilable_blocks, find_blocks
from dualtrain.models.losses import Objective
from dualtrain.models.network import Network, memory_format
from dualtrain.models.norm import RunningStatistics
from dualtrain.models.optimizers import build_optimizer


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
    resident: Resident
    work: float
    """Time, in units of moving one byte."""


@dataclass(frozen=True)
class BlockCost:
    kept_bytes: int
    """From its forward pass until its backward pass, output included."""
    peak_bytes: int
    """During either pass, beyond its input."""
    output_bytes: int
    forward_work: float
    work: float


@dataclass(frozen=True)
class _Shape:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Shape":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad)

    def make(self) -> Tensor:
        leaf = torch.empty_strided(self.size, self.stride, dtype=self.dtype, requires_grad=self.requires_grad)
        return leaf.clone()  # Autograd forbids changing a leaf in place, and some blocks change their input.


class Tracer:
    """A phase on one replica of a target, at one micro-batch. It allocates nothing large."""

    def __init__(self, phase_model: PhaseModel, target: Target, micro_batch: int) -> None:
        self._phase_model, self.target, self.micro_batch = phase_model, target, micro_batch
        self._backend, self._mode = FusingBackend(target), FakeTensorMode(allow_non_fake_inputs=True)
        layout = phase_model.layout(target.replicas)
        self.accumulation = layout.batch_size // target.replicas // micro_batch
        self.model = fake_model(phase_model, self._backend, self._mode)
        self._ways = demanded(phase_model, target, micro_batch)
        self._compiled = compilable_blocks(self.model) if self._ways["compiled"] else []
        with self._mode:
            self._statistics = RunningStatistics(self.model, layout.grouping(micro_batch, self._backend))
        self.calls: dict[str, Any] = {}
        """The arguments of each block that can be recomputed, in the order of the forward pass."""
        self._block_costs: dict[tuple[str, str], BlockCost] = {}
        with self._recording_calls():
            self.plain = self.step(Savings())

    def step(self, savings: Savings) -> StepCost:
        recipe, backend = self._phase_model.recipe, self._backend
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        gradient_bytes = sum(parameter.nbytes for parameter in trained)
        # Gradients outlast a pass when they accumulate, and DDP holds a second copy in its buckets.
        lasting = self.accumulation > 1 or self.target.traits.lazy or self._ways["graphed"]
        buckets = gradient_bytes if self.target.replicas > 1 else 0
        with self._tracing(savings) as meter:
            for parameter in trained:
                parameter.grad = torch.empty_like(parameter) if lasting else None
            batch = self._phase_model.blank_batch(self.micro_batch, backend.staging)
            network, objective = (
                Network(self.model, recipe, backend).train(),
                Objective(recipe, self._phase_model.encoding, backend),
            )
            meter.work = 0
            objective(network(batch), batch).backward()
        batch_bytes = sum(tensor.nbytes for tensor in batch)
        weight_bytes = sum(tensor.nbytes for tensor in (*self.model.parameters(), *self.model.buffers()))
        stateless, (state_share, update_share) = set(self._phase_model.stateless), self._optimizer_shares
        optimized = sum(p.nbytes for name, p in self.model.named_parameters() if name not in stateless)
        state_bytes = round(state_share * optimized) + weight_bytes * bool(recipe.train.ema)
        # Random freezing keeps the old values and its masks during an update.
        update_bytes = round((update_share + 1.5 * bool(recipe.train.random_freeze)) * gradient_bytes)
        own_batch = batch_bytes * self._ways["graphed"]
        resident = Resident(weight_bytes, gradient_bytes + buckets, state_bytes, 2 * batch_bytes + own_batch)
        # The next batch has arrived. A graph also holds on to its memory during the update.
        in_pass = meter.peak + weight_bytes + buckets + state_bytes + batch_bytes + own_batch
        in_update = (in_pass if self._ways["graphed"] else resident.total) + update_bytes
        return StepCost(max(in_pass, in_update), resident, meter.work)

    def block(self, name: str, rung: str) -> BlockCost:
        """The block by itself. Blocks that look alike are traced once."""
        block = self.model.get_submodule(name)
        likeness = [type(part) for part in block.modules()], [_Shape.of(p) for p in block.parameters()]
        strides = [getattr(part, "stride", None) for part in block.modules()]
        key = (repr((likeness, strides, self.calls[name])), rung)
        if key not in self._block_costs:
            self._block_costs[key] = self._trace_block(name, rung)
        return self._block_costs[key]

    def _trace_block(self, name: str, rung: str) -> BlockCost:
        block = self.model.get_submodule(name)
        with self._mode:
            args, kwargs = tree_map_only(_Shape, _Shape.make, self.calls[name])
            for parameter in block.parameters():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        with self._tracing(Savings({} if rung == KEEP else {name: rung}), tensors_in((args, kwargs))) as meter:
            with self._backend.autocast():
                outputs = tensors_in(block(*args, **kwargs))
            kept, forward_work, output_bytes = meter.current, meter.work, sum(tensor.nbytes for tensor in outputs)
            if any(output.requires_grad for output in outputs):
                losses = [_Sink.apply(output) for output in outputs if output.requires_grad]
                del outputs
                torch.autograd.backward(losses, inputs=_leaves((args, kwargs), block))
            else:
                kept = output_bytes = 0  # A frozen prefix keeps nothing.
        return BlockCost(kept, meter.peak, output_bytes, forward_work, meter.work)

    @contextmanager
    def _tracing(self, savings: Savings, given: list[Tensor] | None = None) -> Iterator[Meter]:
        """The meter counts what is made inside, not the model's state or what is `given`."""
        meter = self._backend.meter = Meter(self.target.flops_per_byte)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None] if given is not None else []
        meter.add([*self.model.parameters(), *self.model.buffers(), *gradients, *(given or ())])
        meter.current = meter.peak = 0
        undo = apply_savings(self.model, savings, self._backend, self._compiled)
        try:
            with self._mode, meter, torch.enable_grad():
                yield meter
        finally:
            undo()
            with self._mode:
                self._statistics.collect()

    @contextmanager
    def _recording_calls(self) -> Iterator[None]:
        unfit, hooks = set(), []

        def watch(name: str, block: nn.Module) -> None:
            versions: list[int] = []

            def before(_: nn.Module, args: Any, kwargs: Any) -> None:
                if name in self.calls:
                    unfit.add(name)
                self.calls[name] = tree_map(lambda x: _Shape.of(x) if isinstance(x, Tensor) else x, (args, kwargs))
                versions[:] = [tensor._version for tensor in tensors_in((args, kwargs))]

            def after(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
                # A block that changes its input can't be run on it again.
                if versions != [tensor._version for tensor in tensors_in((args, kwargs))]:
                    unfit.add(name)

            hooks.append(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.append(block.register_forward_hook(after, with_kwargs=True))

        for name in find_blocks(self.model):
            watch(name, self.model.get_submodule(name))
        yield
        for hook in hooks:
            hook.remove()
        self.calls = {name: call for name, call in self.calls.items() if name not in unfit}

    @cached_property
    def _optimizer_shares(self) -> tuple[float, float]:
        """Its state, and what an update takes on top, per byte of trained weights: measured on a small model."""
        toy = nn.ParameterDict({f"weight{index}": torch.ones(64, 64) for index in range(16)})
        gradients = [torch.ones_like(parameter) for parameter in toy.parameters()]
        for parameter, gradient in zip(toy.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer = build_optimizer(
            toy, self._phase_model.recipe.train.model_copy(update={"layer_decay": None}), Traits("fp32")
        )
        meter = LiveBytes([*toy.parameters(), *gradients])
        before = meter.current
        with meter:
            optimizer.step()
        state = 2 * (meter.current - before) / before
        fused = self.target.traits.optimizer_options.get("fused") and "fused" in optimizer.defaults
        return state, 0 if fused else 1 + state


class _Sink(torch.autograd.Function):
    """Stands for the rest of the model: it keeps nothing, and sends back a whole gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.shape = _Shape.of(tensor)
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Tensor:
        return torch.empty_strided(ctx.shape.size, ctx.shape.stride, dtype=ctx.shape.dtype)


def _leaves(inputs: Any, block: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*tensors_in(inputs), *block.parameters()) if tensor.requires_grad]


def fake_model(phase_model: PhaseModel, backend: TracingBackend, mode: FakeTensorMode) -> nn.Module:
    with torch.device("meta"):  # Outside the fake mode, since constructors compute with small tensors.
        model = phase_model.build(backend.traits)
    backend.adapt(model)
    with mode:
        make_fake(model, memory_format(backend.traits))
    return model


def make_fake(model: nn.Module, layout: torch.memory_format) -> None:
    """Put a fake CPU tensor in place of each of the model's meta tensors."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for store in (module._parameters, module._buffers, vars(module)):
            for name, tensor in store.items():
                if isinstance(tensor, Tensor) and tensor.is_meta:
                    if tensor not in made:
                        own_layout = layout if tensor.dim() == 4 else torch.contiguous_format
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, memory_format=own_layout)
                        is_parameter = isinstance(tensor, nn.Parameter)
                        made[tensor] = nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
                    store[name] = made[tensor]  # type: ignore[assignment]
