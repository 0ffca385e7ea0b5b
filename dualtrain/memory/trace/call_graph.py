"""The calls that one forward pass makes, and the runs among them.

Time goes up by one at the start and the end of each call. So each block, and each stretch of code between two calls,
has a time of its own.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dualtrain.memory.tensors import Stored, tensors_in
from dualtrain.memory.trace.segments import Segment, SegmentCost


@dataclass(eq=False)
class Value:
    """A tensor as Python sees it."""

    last_use: int = -1


@dataclass(eq=False)
class Call:
    name: str
    first: int
    last: int = 0
    segment: Segment | None = None
    """None if an argument is an object."""
    cost: SegmentCost | None = None
    """Of a block: a module that was traced by itself. Others are looked into."""
    inner: list["Call"] = field(default_factory=list)
    inputs: list[Stored] = field(default_factory=list)
    takes: Value | None = None
    gives: Value | None = None
    """These two are set where that one tensor is all that goes in, or all that comes out."""
    output_bytes: int = 0
    changes_state: bool = False
    """Its own code does. Running it again would then give another result."""

    def walk(self) -> Iterator["Call"]:
        yield self
        for call in self.inner:
            yield from call.walk()

    @property
    def repeats(self) -> bool:
        """Whether it may be run twice."""
        return self.segment is not None and not any(call.changes_state for call in self.walk())

    @property
    def leaves_inputs(self) -> bool:
        """Whether they are still the same in the backward pass, and are not its result."""
        return all(each.written < self.first for each in self.inputs) and not (self.cost and self.cost.passes_on)


class Uses(TorchFunctionMode):
    """Notes when each tensor is last used, if only for its shape, and at which times anything is done."""

    def __init__(self) -> None:
        super().__init__()
        self.time, self.busy, self.paused = 0, set[int](), False
        self.loss_steps: list[tuple[Any, int]] = []
        """Each upsampling and each cross-entropy, with its time."""
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not self.paused:
            self.note((args, kwargs))
            if func in (F.interpolate, F.cross_entropy):
                self.loss_steps.append((func, self.time))
        return func(*args, **(kwargs or {}))

    def takers_of_upsampled_losses(self, root: Call) -> list[str]:
        """Name the innermost module round each cross-entropy and the upsampling before it."""
        names, upsampled = [], None
        for func, time in self.loss_steps:
            if func is F.interpolate:
                upsampled = time
            elif upsampled is not None:
                names += [call.name for call in root.walk() if call.first <= upsampled and time <= call.last][-1:]
        return list(dict.fromkeys(names))

    def note(self, tree: Any) -> None:
        self.busy.add(self.time)
        self.note_handed_on(tree)

    def note_handed_on(self, tree: Any) -> None:
        """A module's arguments must exist even if it ignores them, as a decoder does its encoder's first features."""
        for tensor in tensors_in(tree):
            self.value(tensor).last_use = self.time

    def value(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._values or self._values[id(tensor)][0]() is not tensor:
            self._values[id(tensor)] = weakref.ref(tensor), Value()
        return self._values[id(tensor)][1]


def find_chains(root: Call, busy: set[int], once: set[str]) -> tuple[list[Call], list[list[Call]]]:
    """The calls that do more than pass a tensor from one module to the next, and the longest runs among them."""
    kept: list[Call] = []
    chains: list[list[Call]] = []

    def idle(start: int, stop: int) -> bool:
        return not busy.intersection(range(start, stop))

    def links(members: list[Call]) -> list[bool]:
        """For each, whether its result goes to the next and nowhere else."""
        found = [False] * len(members)
        for index in reversed(range(len(members) - 1)):
            one, other = members[index : index + 2]
            if one.takes and one.gives and one.gives is other.takes and idle(one.last + 1, other.first):
                alone = one.gives.last_use <= other.last or (other.gives is one.gives and found[index + 1])
                found[index] = alone and all(each.name in once and each.repeats for each in (one, other))
        return found

    def opened(call: Call) -> list[Call]:
        """A module that only calls others in a row, as a Sequential does, gives way to them."""
        members = [member for inner in call.inner for member in opened(inner)]
        linked = [link and not call.changes_state for link in links(members)]
        if members and call is not root and all(linked[:-1]) and not call.changes_state:
            head, tail = members[0], members[-1]
            through = call.takes is not None and call.takes is head.takes and call.gives is tail.gives is not None
            if through and idle(call.first, head.first) and idle(tail.last + 1, call.last + 1):
                return members
        chain: list[Call] = []
        for member, link in zip(members, linked, strict=True):
            chain.append(member)
            if not link:
                chains.extend([chain] * (len(chain) > 1))
                chain = []
        kept.extend(members)
        return [call]

    return [*opened(root), *kept], chains
