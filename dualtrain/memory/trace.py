"""What a forward and backward pass of any module takes in memory and in work.

The model's own code runs, and so do the savings that wrap it. But each block is traced by itself, once for all that
look alike, and a stand-in then takes its place. So a pass takes a fraction of a second.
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

from dualtrain.memory.chaining import chained_forwards
from dualtrain.memory.fused import FusingBackend
from dualtrain.memory.isolation import quiet_fakes
from dualtrain.memory.live import Stored, tensors_in
from dualtrain.memory.meter import Meter, total_bytes
from dualtrain.memory.outline import Call, Uses
from dualtrain.memory.pieces import Piece, PieceCost, Pieces, accumulating
from dualtrain.memory.rerun import Ambience, without_checkpoints
from dualtrain.memory.savings import BLOCK, KEEP, Savings, part_size, still_compiled, wrapped
from dualtrain.memory.shadows import Forwards, shadow
from dualtrain.memory.shapes import Sink, Tree
from dualtrain.memory.snapshot import Purity, lasting_tensors
from dualtrain.memory.stand_ins import StandIn
from dualtrain.models.blocks import is_block, layers_fused_with, pass_on


@dataclass(frozen=True)
class Subject:
    """A model whose state is the trace's to change."""

    model: nn.Module
    forward: Callable[[], Any]
    """Makes the inputs and calls the model. The backward pass starts from what it returns."""
    backend: FusingBackend
    mode: FakeTensorMode
    fake: bool = True
    """Or else only the blocks run on fake tensors, for a model whose other code reads values."""
    lasting: bool = False
    """Gradients are there before the pass, and so are not counted."""
    compiled: Sequence[str] = ()
    whole: bool = False
    """Nothing stands in, so no savings can be searched."""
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
    def __init__(self, subject: Subject, pieces: Pieces | None = None, opened: Collection[str] = ()) -> None:
        """The `opened` modules are looked into, though they are small enough for blocks."""
        self.subject, self.opened = subject, opened
        self.pieces = pieces or Pieces(subject.model, subject.backend, subject.mode, subject.lasting, subject.checked)
        self.root, self.calls = Call("", 0), defaultdict[str, list[Call]](list)
        survey = _Survey(self, Savings())
        self.plain = survey.run()
        self.busy, self.upsampled_losses = survey.uses.busy, survey.uses.takers_of_upsampled_losses(self.root)

    def step(self, savings: Savings) -> PassCost:
        return _Pass(self, savings).run()


class _Pass:
    def __init__(self, tracer: Tracer, savings: Savings) -> None:
        self.tracer, self.subject, self.savings = tracer, tracer.subject, savings
        fakes = tracer.pieces.fakes if self.subject.fake else None
        self.meter, self.cost = Meter(self.subject.backend.target().flops_per_byte, fakes), PassCost()
        self.compiled = set(still_compiled(self.subject.model, savings, self.subject.compiled))
        self._counts = Counter[str]()

    def run(self) -> PassCost:
        subject, meter, model = self.subject, self.meter, self.subject.model
        subject.backend.meter = meter
        self.state = [meter.follow(tensor, counted=False) for tensor in lasting_tensors(model.modules())]
        for tensor in (*model.buffers(), *subject.given):
            meter.follow(tensor, counted=False)
        forwards: Forwards = {module: partial(self.call, name, module.forward) for name, module in self.watched()}
        forwards |= {layer: pass_on for name in self.compiled for layer in layers_fused_with(model, name)}
        undo = shadow(chained_forwards(model, forwards, self.savings.blocks, self.savings.runs, self._wrapped))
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
        rung = self.savings.blocks.get(name, KEEP)
        cost = None
        if call.cost and not call.cost.passes_on and (piece := self.piece((name,), args, kwargs)):
            cost = self.tracer.pieces.cost(piece if rung == BLOCK or part_size(rung) else replace(piece, rung=rung))
        result = self.stand_in(cost, call.first, False, args, kwargs) if cost else forward(*args, **kwargs)
        self.go(call.last + 1)
        return result

    def piece(self, names: tuple[str, ...], args: Any, kwargs: Any) -> Piece | None:
        if (arguments := Tree.of((args, kwargs))) is None or not arguments.shapes:
            return None
        return Piece(names, arguments, Ambience.now(arguments.shapes[0].device.type), KEEP, names[0] in self.compiled)

    def stand_in(self, cost: PieceCost, time: int, in_parts: bool, args: Any, kwargs: Any) -> Any:
        act = StandIn(cost, self.meter, in_parts, self.subject.fake, lambda starts: self.go(time - (not starts)))
        return act([leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)])

    def _next(self, name: str) -> Call:
        """Of a module that is called several times, a recomputation may take the wrong time. The peak stays right."""
        calls = self.tracer.calls[name]
        self._counts[name] += 1
        return calls[(self._counts[name] - 1) % len(calls)]

    def _wrapped(self, names: tuple[str, ...], rung: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if not part_size(rung):
            return wrapped(self.subject.model, self.subject.backend, names, rung, function)

        def in_parts(*args: Any, **kwargs: Any) -> Any:
            piece = self.piece(names, args, kwargs)
            if piece is None or (cost := self.tracer.pieces.cost(replace(piece, rung=rung))) is None:
                return function(*args, **kwargs)
            calls = [self._next(name) for name in names]
            self.go(calls[0].first)
            result = self.stand_in(cost, calls[0].first, True, args, kwargs)
            self.go(calls[-1].last + 1)
            return result

        return in_parts


class _Survey(_Pass):
    """The plain pass, which also finds the blocks and how they are connected."""

    def __init__(self, tracer: Tracer, savings: Savings) -> None:
        super().__init__(tracer, savings)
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
                result = self.stand_in(call.cost, call.first, False, args, kwargs)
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
        call = Call(name, self.meter.time, piece=self.piece((name,), args, kwargs))
        call.inputs = [self.meter.follow(x) for x in tensors_in((args, kwargs))]
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            call.takes = self.uses.value(args[0])
        opened = not name or name in self.tracer.opened or any(each.startswith(f"{name}.") for each in self.compiled)
        if call.piece and (name in self.compiled or (not opened and is_block(module))):
            call.cost = self.tracer.pieces.cost(call.piece)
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
