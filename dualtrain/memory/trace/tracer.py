"""What a forward and backward pass of any module takes in memory and in work.

The model's own code runs, and so does the policy that wraps it. But each block is traced by itself, once for all that
look alike, and a stub then takes its place. So a pass takes a fraction of a second.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from dualtrain.layers.blocks import is_block, layers_fused_with, pass_on
from dualtrain.memory.apply.isolation import quiet_fakes
from dualtrain.memory.apply.patching import Forwards, chained_forwards, patch_methods
from dualtrain.memory.apply.policy import BLOCK, KEEP, CheckpointPolicy, batch_chunk_size, still_compiled, wrapped
from dualtrain.memory.apply.recompute import AutocastState, without_checkpoints
from dualtrain.memory.apply.snapshot import Purity, lasting_tensors
from dualtrain.memory.tensors import Sink, Stored, Tree, tensors_in
from dualtrain.memory.trace.call_graph import Call, Uses
from dualtrain.memory.trace.fusion import SimulatedDevice
from dualtrain.memory.trace.meter import Meter, total_bytes
from dualtrain.memory.trace.segments import Segment, SegmentCost, SegmentTracer, accumulating
from dualtrain.memory.trace.stubs import Stub


@dataclass(frozen=True)
class Subject:
    """A model whose state is the trace's to change."""

    model: nn.Module
    forward: Callable[[], Any]
    """Makes the inputs and calls the model. The backward pass starts from what it returns."""
    device: SimulatedDevice
    mode: FakeTensorMode
    fake: bool = True
    """Or else only the blocks run on fake tensors, for a model whose other code reads values."""
    lasting: bool = False
    """Gradients are there before the pass, and so are not counted."""
    compiled: Sequence[str] = ()
    whole: bool = False
    """With no stubs, so no policy can be searched."""
    given: Sequence[Tensor] = ()
    """Inputs that are there before the pass, and so are not counted."""
    checked: bool = False
    """It is a user's code, so batch chunking is first tried on real numbers."""


@dataclass
class PassCost:
    """Beyond the model's state. The dictionaries are by the time of the forward pass that a figure belongs to."""

    peaks: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    works: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """Time, in units of moving one byte."""
    forward_works: dict[int, float] = field(default_factory=dict)
    kept: list[Stored] = field(default_factory=list)
    learns: bool = False

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks.values())

    @property
    def work(self) -> float:
        return sum(self.works.values())


class Tracer:
    def __init__(self, subject: Subject, segments: SegmentTracer | None = None, opened: Collection[str] = ()) -> None:
        """The `opened` modules are looked into, though they are small enough for blocks."""
        self.subject, self.opened = subject, opened
        self.segments = segments or SegmentTracer(
            subject.model, subject.device, subject.mode, subject.lasting, subject.checked
        )
        self.root, self.calls = Call("", 0), defaultdict[str, list[Call]](list)
        survey = _Survey(self, CheckpointPolicy())
        self.plain = survey.run()
        self.busy, self.upsampled_losses = survey.uses.busy, survey.uses.takers_of_upsampled_losses(self.root)

    def step(self, policy: CheckpointPolicy) -> PassCost:
        return _Pass(self, policy).run()


class _Pass:
    def __init__(self, tracer: Tracer, policy: CheckpointPolicy) -> None:
        self.tracer, self.subject, self.policy = tracer, tracer.subject, policy
        fakes = tracer.segments.fakes if self.subject.fake else None
        self.meter, self.cost = Meter(self.subject.device.flops_per_byte, fakes), PassCost()
        self.compiled = set(still_compiled(self.subject.model, policy, self.subject.compiled))
        self._counts = Counter[str]()

    def run(self) -> PassCost:
        subject, meter, model = self.subject, self.meter, self.subject.model
        subject.device.meter = meter
        self.state = [meter.follow(tensor, counted=False) for tensor in lasting_tensors(model.modules())]
        for tensor in (*model.buffers(), *subject.given):
            meter.follow(tensor, counted=False)
        forwards: Forwards = {module: partial(self.call, name, module.forward) for name, module in self.watched()}
        forwards |= {layer: pass_on for name in self.compiled for layer in layers_fused_with(model, name)}
        undo = patch_methods(chained_forwards(model, forwards, self.policy.blocks, self.policy.runs, self._wrapped))
        fakes = subject.mode if subject.fake else nullcontext()
        try:
            with (
                quiet_fakes(),
                fakes,
                meter,
                torch.enable_grad(),
                accumulating([model], subject.lasting),
                torch.random.fork_rng([]),
            ):
                outputs = [leaf for leaf in tree_leaves(self.forward()) if isinstance(leaf, Tensor)]
                self.go(meter.time)
                self.cost.kept, self.cost.forward_works = meter.living(), dict(self.cost.works)
                if losses := [Sink.apply(output) for output in outputs if output.requires_grad]:
                    self.cost.learns = True
                    torch.autograd.backward(losses)
                self.go(0)
        finally:
            undo()
        return self.cost

    def forward(self) -> Any:
        return self.subject.forward()

    def watched(self) -> list[tuple[str, nn.Module]]:
        return [(name, self.subject.model.get_submodule(name)) for name in self.tracer.calls]

    def go(self, time: int) -> None:
        meter, cost = self.meter, self.cost
        cost.peaks[meter.time] = max(cost.peaks[meter.time], meter.peak)
        cost.works[meter.time] += meter.work
        meter.time, meter.peak, meter.work = time, 0, 0

    def call(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = self._next(name)
        self.go(call.first)
        strategy = self.policy.blocks.get(name, KEEP)
        cost = None
        if call.cost and not call.cost.passes_on and (segment := self.segment((name,), args, kwargs)):
            cost = self.tracer.segments.cost(
                segment if strategy == BLOCK or batch_chunk_size(strategy) else replace(segment, strategy=strategy)
            )
        result = self.stub(cost, call.first, False, args, kwargs) if cost else forward(*args, **kwargs)
        self.go(call.last + 1)
        return result

    def segment(self, names: tuple[str, ...], args: Any, kwargs: Any) -> Segment | None:
        if (arguments := Tree.of((args, kwargs))) is None or not arguments.shapes:
            return None
        return Segment(
            names, arguments, AutocastState.now(arguments.shapes[0].device.type), KEEP, names[0] in self.compiled
        )

    def stub(self, cost: SegmentCost, time: int, in_batch_chunks: bool, args: Any, kwargs: Any) -> Any:
        act = Stub(cost, self.meter, in_batch_chunks, self.subject.fake, lambda starts: self.go(time - (not starts)))
        return act([leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)])

    def _next(self, name: str) -> Call:
        """Of a module that is called several times, a recomputation may take the wrong time. The peak stays right."""
        calls = self.tracer.calls[name]
        self._counts[name] += 1
        return calls[(self._counts[name] - 1) % len(calls)]

    def _wrapped(self, names: tuple[str, ...], strategy: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if not batch_chunk_size(strategy):
            return wrapped(self.subject.model, self.subject.device, names, strategy, function)

        def in_batch_chunks(*args: Any, **kwargs: Any) -> Any:
            segment = self.segment(names, args, kwargs)
            if segment is None or (cost := self.tracer.segments.cost(replace(segment, strategy=strategy))) is None:
                return function(*args, **kwargs)
            calls = [self._next(name) for name in names]
            self.go(calls[0].first)
            result = self.stub(cost, calls[0].first, True, args, kwargs)
            self.go(calls[-1].last + 1)
            return result

        return in_batch_chunks


class _Survey(_Pass):
    """The plain pass, which also finds the blocks and how they are connected."""

    def __init__(self, tracer: Tracer, policy: CheckpointPolicy) -> None:
        super().__init__(tracer, policy)
        self.uses, self._open = Uses(), [tracer.root]

    def forward(self) -> Any:
        with self.uses:
            result = self.subject.forward() if self.subject.whole else without_checkpoints(self.subject.forward)
        self.uses.note(tree_leaves(result))
        self.tracer.root.last = self.meter.time
        self._mark_later_writes()
        return result

    def watched(self) -> list[tuple[str, nn.Module]]:
        return [] if self.subject.whole else list(self.subject.model.named_modules())

    def call(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._open[-1].cost:
            return forward(*args, **kwargs)
        module, given = self.subject.model.get_submodule(name), tensors_in((args, kwargs))
        with self._unseen():
            call = self._begin(name, module, args, kwargs)
            if call.cost:
                self.uses.note(given)
            self.uses.note_handed_on(given)
            acted = call.cost is not None and not call.cost.passes_on
            if call.cost is not None and acted:
                result = self.stub(call.cost, call.first, False, args, kwargs)
        if not acted:
            with self._unseen():
                purity, count = Purity([module]), len(given)
            del given
            result = forward(*args, **kwargs)
            with self._unseen():
                call.changes_state = not purity.holds() or len(tensors_in((args, kwargs))) != count
            call.changes_state |= self.meter.drew_apart >= call.first or any(
                each.written >= call.first for each in self.state
            )
        with self._unseen():
            call.gives = self.uses.value(result) if isinstance(result, Tensor) else None
            call.output_bytes, self._open.pop().last = total_bytes(result), self.meter.time
            self._tick()
        return result

    def _mark_later_writes(self) -> None:
        """A module can't be recomputed if its tensors are changed after its call, as a parent may do to a queue."""
        if any(each.written >= 0 for each in self.state):
            for call in self.tracer.root.walk():
                tensors = lasting_tensors(self.subject.model.get_submodule(call.name).modules())
                call.changes_state |= any(self.meter.follow(each, False).written >= call.first for each in tensors)

    def _begin(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Call:
        self._tick()
        call = Call(name, self.meter.time, segment=self.segment((name,), args, kwargs))
        call.inputs = [self.meter.follow(x) for x in tensors_in((args, kwargs))]
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            call.takes = self.uses.value(args[0])
        opened = not name or name in self.tracer.opened or any(each.startswith(f"{name}.") for each in self.compiled)
        if call.segment and (name in self.compiled or (not opened and is_block(module))):
            call.cost = self.tracer.segments.cost(call.segment)
        self._open[-1].inner.append(call)
        self._open.append(call)
        self.tracer.calls[name].append(call)
        return call

    def _tick(self) -> None:
        self.go(self.meter.time + 1)
        self.uses.time = self.meter.time

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        self.uses.paused = True
        yield
        self.uses.paused = False
