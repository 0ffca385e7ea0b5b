"""Counting the bytes of live tensors, real or fake."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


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
