"""Counting the bytes of live tensors, real or fake, and describing tensors by their shapes alone."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten


@dataclass(eq=False)
class Stored:
    """One storage. The two times are values of `LiveBytes.time`."""

    size: int
    born: int
    written: int = -1
    """When it was last changed in place, if a `Meter` follows it."""
    alive: bool = True


class LiveBytes(TorchDispatchMode):
    """While active, follows each storage from the operator that makes it until it is freed."""

    def __init__(self, existing: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.current = self.peak = self.time = 0
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], Stored]] = {}
        self.add(existing)

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.follow(tensor)
        self.peak = max(self.peak, self.current)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.add(tensors_in(result))
        return result

    def follow(self, tensor: Tensor, counted: bool = True) -> Stored:
        storage = tensor.untyped_storage()
        if (key := id(storage)) in self._storages:
            return self._storages[key][1]
        stored = Stored(storage.nbytes() * counted, self.time)

        def release(_: Any) -> None:
            self.current, stored.alive = self.current - stored.size, False
            del self._storages[key]

        self._storages[key] = weakref.ref(storage, release), stored
        self.current += stored.size
        return stored

    def living(self) -> list[Stored]:
        return [stored for _, stored in self._storages.values()]


def tensors_in(tree: Any) -> list[Tensor]:
    """This runs for each operator, where torch's pytree would take as long as all the rest."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [tensor for branch in tree for tensor in tensors_in(branch)] if isinstance(tree, list | tuple) else []


_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, Enum)


@dataclass(frozen=True)
class Shape:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Shape":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)

    @property
    def bytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize

    def empty(self) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device=self.device)

    def make(self) -> Tensor:
        """Make a tensor of this shape. It is no leaf, which autograd would keep, and forbid to change in place."""
        return _Made.apply(self, torch.empty(0, requires_grad=True)) if self.requires_grad else self.empty()


@dataclass(frozen=True)
class Tree:
    leaves: tuple[Any, ...]
    structure: Any = field(compare=False)

    @classmethod
    def of(cls, tree: Any) -> "Tree | None":
        """Describe a tree of tensors. None if it holds an object, such as a cache, which a module might change."""
        leaves, structure = tree_flatten(tree)
        if not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves):
            return None
        return cls(tuple(Shape.of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves), structure)

    @property
    def shapes(self) -> list[Shape]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Shape)]

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.shapes)

    @property
    def samples(self) -> int:
        """The length of all its tensors, or 0 if they differ."""
        lengths = {shape.size[0] if shape.size else 0 for shape in self.shapes}
        return lengths.pop() if len(lengths) == 1 else 0

    def with_samples(self, count: int) -> Any:
        return self.filled(replace(shape, size=(count, *shape.size[1:])).make() for shape in self.shapes)

    def filled(self, tensors: Any) -> Any:
        remaining = iter(tensors)
        return tree_unflatten([next(remaining) if isinstance(x, Shape) else x for x in self.leaves], self.structure)


class _Made(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Shape, anchor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return shape.empty()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, None


class Sink(torch.autograd.Function):
    """Stands for the rest of the model: it keeps nothing, and sends back a whole gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.shape = Shape.of(tensor)
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Tensor:
        return ctx.shape.empty().zero_()
