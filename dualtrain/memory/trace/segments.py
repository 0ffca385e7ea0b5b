"""What a segment of a model costs by itself, found on fake tensors.

A segment is one module, or several in a row. Segments with the same `module_signature` are traced once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from dualtrain.layers.blocks import layers_fused_with
from dualtrain.layers.norm import GroupedNorm, Grouping, Moments
from dualtrain.memory.apply.batch_chunking import Gradients, Norm, Passes, WholeBatch, can_cut
from dualtrain.memory.apply.chunking_check import can_chunk
from dualtrain.memory.apply.isolation import apart, forward_of, isolated
from dualtrain.memory.apply.patching import patch_methods
from dualtrain.memory.apply.policy import KEEP, batch_chunk_size, fused_forwards
from dualtrain.memory.apply.recompute import AutocastState, CheckSchedule, TreeTemplate, without_checkpoints
from dualtrain.memory.apply.snapshot import Purity, lasting_tensors, swap_tensors
from dualtrain.memory.tensors import Shape, Sink, Tree, tensors_in
from dualtrain.memory.trace.fusion import SimulatedDevice
from dualtrain.memory.trace.meter import Meter, QuickFakes

_OF_ANY_MODULE = {*vars(nn.Module()), "forward", "forward_features", "survival_chance"} - {"training"}


def module_signature(module: nn.Module) -> str:
    return repr([_of_layer(layer) for layer in module.modules()])


def _of_layer(layer: nn.Module) -> tuple[Any, ...]:
    own = {key: value for key, value in vars(layer).items() if key not in _OF_ANY_MODULE}
    return id(type(layer)), len(layer._forward_hooks), _told([own, layer._parameters, layer._buffers])


def _told(value: Any) -> Any:
    """Of a dropout rate, it matters only whether it is zero. Functions and other objects must be the very same."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, tuple | list):
        return [_told(each) for each in value]
    if isinstance(value, dict):
        return {key: _told(each) for key, each in value.items()}
    if isinstance(value, float):
        return bool(value)
    if isinstance(value, Moments | Grouping):
        return None
    return value if isinstance(value, int | str | None) else id(value)


_LAUNCHES_IN_PARTS = 1.15
"""What smaller kernels and their copies add to a pass."""


@dataclass(frozen=True)
class Segment:
    """One module, or a run of them, at one call."""

    names: tuple[str, ...]
    arguments: Tree
    autocast_state: AutocastState
    strategy: str = KEEP
    compiled: bool = False


@dataclass(frozen=True)
class SegmentCost:
    """Bytes are beyond those of the inputs."""

    results: Tree
    holds: tuple[bool, ...]
    """For each input and then each output, whether it is kept for the backward pass."""
    kept_bytes: int
    """What else is."""
    forward_peak: int
    backward_start: int
    """With the outputs' gradients."""
    backward_peak: int
    gradient_bytes: int
    """Of its parameters, if they were not there before."""
    forward_work: float
    work: float
    product_bytes: int
    product_work: float
    passes_on: bool
    """It changes its input, or returns it."""

    @property
    def peak_bytes(self) -> int:
        return max(self.forward_peak, self.backward_peak)

    @property
    def learns(self) -> bool:
        return any(shape.requires_grad for shape in self.results.shapes)


def batch_norms(module: nn.Module) -> int:
    """How many of its layers use the batch's statistics."""
    return sum(
        (isinstance(layer, GroupedNorm) and layer.training and not layer.frozen)
        or (isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None))
        for layer in module.modules()
    )


def work_in_batch_chunks(forward_work: float, work: float, norms: int) -> tuple[float, float]:
    """The forward work and all work. On average, a pass for one norm goes half of the way, there or back."""
    forward = forward_work * (1 + norms / 2)
    backward = work + (norms * (forward_work + (work - forward_work) / 3) if work > forward_work else -work)
    return _LAUNCHES_IN_PARTS * forward, _LAUNCHES_IN_PARTS * (forward + backward)


class SegmentTracer:
    def __init__(
        self, model: nn.Module, device: SimulatedDevice, mode: FakeTensorMode, lasting: bool, checked: bool
    ) -> None:
        """`lasting` gradients are there before the pass, which adds to them. `checked` code is a user's."""
        self._checked = checked
        self._model, self._device, self._mode, self._lasting = model, device, mode, lasting
        self.fakes = QuickFakes(mode)
        self._costs: dict[Any, SegmentCost | None] = {}
        self._verdicts: dict[Any, bool] = {}
        self._signatures: dict[str, int] = {}
        self._kinds: dict[str, int] = {}

    def cost(self, segment: Segment) -> SegmentCost | None:
        """A segment's cost. None if it can't be run on fake tensors, or can't be run twice."""
        if (key := self.key(segment)) not in self._costs:
            self._costs[key] = apart(self._trace, segment)
        return self._costs[key]

    def is_separable(self, segment: Segment) -> bool:
        if (key := (segment.names, segment.arguments)) not in self._verdicts:
            modules, rules = [self._model.get_submodule(name) for name in segment.names], self._device.rules
            self._verdicts[key] = can_chunk(
                modules, segment.arguments, segment.autocast_state, 1, compare=self._checked, rules=rules
            )
        return self._verdicts[key]

    def key(self, segment: Segment) -> tuple[Any, ...]:
        for name in segment.names:
            if name not in self._signatures:
                kind = module_signature(self._model.get_submodule(name))
                self._signatures[name] = self._kinds.setdefault(kind, len(self._kinds))
        kinds = tuple(self._signatures[name] for name in segment.names)
        return kinds, segment.arguments, segment.autocast_state, segment.strategy, segment.compiled

    @contextmanager
    def _isolated(self, segment: Segment) -> Iterator[tuple[list[nn.Module], list[nn.Module]]]:
        """Give the segment's modules and all layers within, with fake state and without the trace's patches."""
        modules = [self._model.get_submodule(name) for name in segment.names]
        modules += layers_fused_with(self._model, segment.names[0]) if segment.compiled else []
        with isolated(modules) as layers:
            if not all(isinstance(tensor, FakeTensor) for tensor in lasting_tensors(layers)):
                with self._mode:
                    swap_tensors(layers, lambda tensor: Shape.of(tensor).empty())
            yield modules[: len(segment.names)], layers

    def _trace(self, segment: Segment) -> SegmentCost | None:
        outer, meter = self._device.meter, Meter(self._device.flops_per_byte, self.fakes)
        self._device.meter = meter
        try:
            with self._isolated(segment) as (modules, layers), accumulating(modules, self._lasting):
                name = segment.names[0]
                patch_methods(
                    fused_forwards(self._model, {name: segment.strategy}, self._device, [name] * segment.compiled)
                )
                function = forward_of(modules)
                if size := batch_chunk_size(segment.strategy):
                    function = partial(_in_batch_chunks, _abridged(self._device.rules), modules, size, function)
                with self._mode:
                    return self._measure(segment, function, layers, meter)
        finally:
            self._device.meter = outer

    def _measure(self, segment: Segment, function: Any, layers: list[nn.Module], meter: Meter) -> SegmentCost | None:
        with Meter(1, self.fakes):  # For its speed.
            inputs = [shape.make() for shape in segment.arguments.shapes]
        args, kwargs = segment.arguments.filled(inputs)
        state = [meter.follow(tensor, counted=False) for tensor in lasting_tensors(layers)]
        for buffer in (buffer for layer in layers for buffer in layer.buffers(recurse=False)):
            meter.follow(buffer, counted=False)
        given, purity = [meter.follow(x, counted=False) for x in inputs], Purity(layers)
        call = partial(function, *args, **kwargs)
        with meter, torch.set_grad_enabled(segment.autocast_state.gradients):
            with segment.autocast_state.casting(), self._device.rules():
                result = without_checkpoints(call) if segment.strategy == KEEP else call()
            results, outputs = Tree.of(result), [x for x in tree_leaves(result) if isinstance(x, Tensor)]
            repeats = purity.holds() and meter.drew_apart < 0 and len(tensors_in((args, kwargs))) == len(inputs)
            if results is None or not repeats or any(each.written >= 0 for each in state):
                return None
            made, forward_peak, forward_work = [meter.follow(y) for y in outputs], meter.peak, meter.work
            losses, products = [Sink.apply(y) for y in outputs if y.requires_grad], meter.product_bytes
            del inputs, args, kwargs, call, result, outputs
            holds, product_work = tuple(each.alive for each in (*given, *made)), meter.product_work
            meter.peak = start = meter.current
            if losses:
                torch.autograd.backward(losses)
        work, norms = meter.work, sum(batch_norms(self._model.get_submodule(name)) for name in segment.names)
        if size := batch_chunk_size(segment.strategy):
            share = segment.arguments.samples / size  # The forward pass has run two chunks, and the backward pass one.
            forward = share * forward_work / 2
            forward_work, work = work_in_batch_chunks(forward, max(forward, share * (work - forward_work)), norms)
        gradients = {p.grad for layer in layers for p in layer.parameters(recurse=False) if p.grad is not None}
        return SegmentCost(
            results=results,
            holds=holds,
            kept_bytes=start - sum(each.size for each in set(made) if holds[len(given) + made.index(each)]),
            forward_peak=forward_peak,
            backward_start=start + sum(shape.bytes for shape in results.shapes if shape.requires_grad),
            backward_peak=meter.peak,
            gradient_bytes=sum(gradient.nbytes for gradient in gradients),
            forward_work=forward_work,
            work=work,
            product_bytes=products,
            product_work=product_work,
            passes_on=any(each.written >= 0 or each in made for each in given),
        )


@contextmanager
def accumulating(modules: Sequence[nn.Module], lasting: bool) -> Iterator[None]:
    """A gradient that would be added to a lasting one is freed at once. All are freed in the end."""
    parameters = [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]
    hooks = [parameter.register_post_accumulate_grad_hook(_forget) for parameter in parameters if lasting]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for parameter in parameters:
            _forget(parameter)


def _forget(parameter: Tensor) -> None:
    parameter.grad = None


def _in_batch_chunks(
    passes: type[Passes], modules: list[nn.Module], size: int, function: Any, *args: Any, **kwargs: Any
) -> Any:
    inputs: list[Tensor] = []
    call = TreeTemplate((args, kwargs), inputs)
    if not can_cut(modules, inputs, size):
        return function(*args, **kwargs)
    return passes(function, modules, size, call, CheckSchedule(False)).start(inputs)


def _abridged(rules_of_target: Callable[[], AbstractContextManager[Any]]) -> type[Passes]:
    """Only the passes and chunks that take most memory."""

    class Hasty(WholeBatch):
        def meet_unknown(self, norm: Norm, x: Tensor) -> None:
            norm.gather(x)
            norm.mean = norm.variance = norm.unbiased = norm.chunks.pop()[1][0]

    class Abridged(Passes):
        mode_type, rules = Hasty, staticmethod(rules_of_target)

        def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
            del self.chunks[2:]
            return super().forward(inputs)

        def backward(self, inputs: Sequence[Tensor], gradients: Gradients, needed: Any) -> list[Tensor | None]:
            for norm in self.whole.norms:
                norm.correction = norm.mean, norm.mean
            del self.chunks[1:]
            earlier = [torch.empty(sum(each.nbytes for each in self.parameters), dtype=torch.uint8)]  # Chunks' sums.
            found = self.last_pass(inputs, gradients, needed)
            earlier.clear()
            return found

    return Abridged
