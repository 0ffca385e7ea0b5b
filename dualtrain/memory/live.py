"""Counting the bytes of live tensors, real or fake."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """While active, follows each storage from the operator that makes it until it is freed."""

    def __init__(self, existing: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.current = self.peak = 0
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.add(existing)

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._follow(tensor.untyped_storage())
        self.peak = max(self.peak, self.current)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.add(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key in self._storages:
            return

        def release(_: Any) -> None:
            self.current -= size
            del self._storages[key]

        self._storages[key] = weakref.ref(storage, release)
        self.current += size
