"""The Python state that a forward pass can change: to tell whether it did, and to put it back."""

import copy
import operator
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from dualtrain.memory.rerun import is_tracking
from dualtrain.models.norm import Moments


class Snapshot:
    """Of modules' attributes, what their containers and helper objects hold, and Python's and numpy's generators."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        owns = [vars(module) for module in modules]
        self._storages = [(tensor, tensor.untyped_storage()) for tensor in lasting_tensors(modules)]
        owns += [vars(value) for own in owns for value in own.values() if _is_helper(value)]
        containers = [*owns, *(value for own in owns for value in own.values() if isinstance(value, dict | list))]
        self._copies: list[tuple[Any, Any]] = [(container, copy.copy(container)) for container in containers]
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def is_current(self) -> bool:
        numpy: Any = np.random.get_state()
        drew = random.getstate() != self._python or not all(map(np.array_equal, numpy, self._numpy))
        swapped = any(tensor.untyped_storage() is not storage for tensor, storage in self._storages)
        return not drew and not swapped and all(_holds_the_same(*pair) for pair in self._copies)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for container, before in self._copies:
            if not _holds_the_same(container, before):
                container.clear()
                container.update(before) if isinstance(container, dict) else container.extend(before)


def _is_helper(value: Any) -> bool:
    """Writing a norm's `Moments` again does no harm."""
    return (
        type(getattr(value, "__dict__", None)) is dict
        and not callable(value)
        and not isinstance(value, Tensor | Moments | dict)
    )


def _holds_the_same(now: Any, before: Any) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, *((now.values(), before.values()) if isinstance(now, dict) else (now, before))))


def swap_tensors(modules: Iterable[nn.Module], convert: Callable[[Tensor], Tensor]) -> None:
    """Those that modules share stay shared."""
    made: dict[Tensor, Tensor] = {}
    for module in modules:
        for store in (module._parameters, module._buffers, vars(module)):
            for name, tensor in store.items():
                if isinstance(tensor, Tensor):
                    if tensor not in made:
                        new = convert(tensor)
                        made[tensor] = nn.Parameter(new, tensor.requires_grad) if store is module._parameters else new
                    store[name] = made[tensor]  # type: ignore[assignment]


def lasting_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """What a second run must not change again. Norms' running statistics can be held, and so are not among them."""
    return [
        tensor
        for module in modules
        for store in (module._parameters, {} if is_tracking(module) else module._buffers, vars(module))
        for tensor in store.values()
        if isinstance(tensor, Tensor)
    ]
