"""The Python state that a forward pass can read or change: to tell whether it changed, and to put it back.

A snapshot is taken at each call of a checkpointed block, so it is written for speed.
"""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from dualtrain.layers.norm import Grouping, Moments

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_STORES = ("_parameters", "_buffers", "_modules", *_HOOKS, *(f"{hooks}_with_kwargs" for hooks in _HOOKS))
_stores_of = operator.itemgetter(*_STORES)
_OF_ANY_MODULE = frozenset({*vars(nn.Module()), "forward", "forward_features"})
_SCALARS = frozenset({type(None), bool, int, float, str})
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DEPTH = 4
"""How far containers and helper objects are followed from a module, as in `self.config.block["rates"]`."""
_MOST_ITEMS = 64
"""A longer container is kept, but its items are not looked into."""


class Snapshot:
    """The attributes of modules, and what their containers, helper objects and hooks hold.

    Tensors are kept by identity. Their values are not copied.
    """

    def __init__(self, modules: Iterable[nn.Module], others: Iterable[Any] = ()) -> None:
        """Nothing is taken of `modules`' children unless they are listed. `others` are a call's arguments."""
        owns = [vars(module) for module in modules]
        self._dicts: list[dict[Any, Any]] = [*owns, *chain.from_iterable(map(_stores_of, owns))]
        self._lists: list[Any] = []
        self._generators: list[Any] = [random, np.random]
        self._follow(owns, others)
        self._contents = self._copied()
        self._draws = list(map(_state_of, self._generators))

    def is_current(self) -> bool:
        """Whether all attributes are as they were."""
        dicts, lists = self._contents
        return _all_same(self._dicts, dicts, dict.values) and _all_same(self._lists, lists, iter)

    def has_drawn(self) -> bool:
        """Whether Python's or numpy's generator, or such a one of the modules' own, has moved."""
        pairs = zip(self._generators, self._draws, strict=True)
        return any(not _same_state(_state_of(generator), state) for generator, state in pairs)

    def restore(self) -> None:
        self._fill(self._contents)
        self._rewind(self._draws)

    @contextmanager
    def restored(self, draws: bool = False) -> Iterator[None]:
        """Put the state back for a while. Afterwards the present state returns, whatever was changed meanwhile.

        Python's and numpy's generators, which other threads may use, are rewound only with `draws`.
        """
        present = self._contents if self.is_current() else self._copied()
        rewinds = draws or any(isinstance(each, torch.Generator) for each in self._generators)
        states = list(map(_state_of, self._generators)) if rewinds else []
        if present is not self._contents:
            self._fill(self._contents)
        self._rewind(self._draws if rewinds else [])
        try:
            yield
        finally:
            self._fill(present)
            self._rewind(states)

    def fingerprint(self) -> int:
        """Equal for two snapshots whose modes, numbers, texts and kinds of object are equal."""
        dicts, lists = self._contents
        values = chain(*map(dict.values, dicts), *lists)
        return hash(tuple(map(_outline, values)))

    def _follow(self, owns: list[dict[str, Any]], others: Iterable[Any]) -> None:
        seen, waiting = set(map(id, owns)), list(others)
        for own in owns:
            waiting += [own[name] for name in own if name not in _OF_ANY_MODULE]
            for hooks in _HOOKS:
                waiting += [each for hook in own[hooks].values() for each in _within_reach(hook)]
        for _ in range(_DEPTH):
            found: list[Any] = []
            for value in waiting:
                if type(value) in _SCALARS:
                    continue
                if isinstance(value, _GENERATORS):
                    self._generators.append(value)
                elif (container := _container_of(value)) is not None and id(container) not in seen:
                    seen.add(id(container))
                    found += self._keep(container)
            waiting = found

    def _keep(self, container: Any) -> Iterable[Any]:
        """Returns the items to look into."""
        if isinstance(container, dict):
            self._dicts.append(container)
            items = (value for name, value in container.items() if name not in _OF_ANY_MODULE)
            return items if len(container) <= _MOST_ITEMS else ()
        if not isinstance(container, tuple):
            self._lists.append(container)
        return container if len(container) <= _MOST_ITEMS else ()

    def _copied(self) -> tuple[list[dict[Any, Any]], list[list[Any]]]:
        return list(map(dict, self._dicts)), list(map(list, self._lists))

    def _fill(self, contents: tuple[list[dict[Any, Any]], list[list[Any]]]) -> None:
        for containers, copies, items in ((self._dicts, contents[0], dict.values), (self._lists, contents[1], iter)):
            if _all_same(containers, copies, items):
                continue
            for container, copy in zip(containers, copies, strict=True):
                if not _all_same([container], [copy], items):
                    _refill(container, copy)

    def _rewind(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _all_same(containers: list[Any], copies: list[Any], items: Callable[[Any], Iterable[Any]]) -> bool:
    if list(map(len, containers)) != list(map(len, copies)):
        return False
    now, before = (chain.from_iterable(map(items, each)) for each in (containers, copies))
    return all(map(operator.is_, now, before))


def _refill(container: Any, content: Any) -> None:
    kind: Any = next(kind for kind in type(container).__mro__ if kind.__module__ in ("builtins", "collections"))
    kind.clear(container)  # A subclass may forbid changes, or add to them.
    if isinstance(container, dict):
        for key, value in content.items():
            kind.__setitem__(container, key, value)
    else:
        (kind.update if isinstance(container, set) else kind.extend)(container, content)


def _container_of(value: Any) -> Any:
    """What holds the value's state, or None if that is not followed."""
    if isinstance(value, dict | list | tuple | set | deque):
        return value
    own = getattr(value, "__dict__", None) if _is_helper(type(value)) else None  # type: ignore[arg-type]
    return own if type(own) is dict else None


@cache
def _is_helper(kind: type) -> bool:
    """Queues, loggers and the like belong to other threads too. Writing a norm's `Moments` again does no harm."""
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names and package not in ("types", "argparse", "collections", "__main__"):
        return False
    return not issubclass(kind, Tensor | Moments | Grouping)


def _within_reach(hook: Any) -> list[Any]:
    """What a hook may collect its results in."""
    if isinstance(hook, partial):
        return [*hook.args, *hook.keywords.values(), *_within_reach(hook.func)]
    if isinstance(hook, MethodType):
        return [hook.__self__]
    if not isinstance(hook, FunctionType):
        return [hook]
    reached = [*(hook.__defaults__ or ()), *map(hook.__globals__.get, hook.__code__.co_names)]
    for cell in hook.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            reached.append(cell.cell_contents)
    return reached


def _outline(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    return (value.shape, value.requires_grad) if isinstance(value, Tensor) else type(value)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _same_state(one: Any, other: Any) -> bool:
    """torch's generators count as unmoved, since no tensor can be read within a trace. The trace sees their draws."""
    if isinstance(one, dict):
        return all(_same_state(one[key], other[key]) for key in one)
    if isinstance(one, tuple) and isinstance(one[0], str):
        return all(map(_same_state, one, other))
    return isinstance(one, Tensor) or bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


class Purity:
    """Tells whether a call changed anything that would make a second call differ, other than tensors' values."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        self._snapshot = Snapshot(modules)
        self._storages = [(tensor, tensor.untyped_storage()) for tensor in lasting_tensors(modules)]

    def holds(self) -> bool:
        swapped = any(tensor.untyped_storage() is not storage for tensor, storage in self._storages)
        return not swapped and self._snapshot.is_current() and not self._snapshot.has_drawn()


def swap_tensors(modules: Iterable[nn.Module], convert: Callable[[Tensor], Tensor]) -> None:
    """Convert the modules' parameters and buffers. Those that modules share stay shared."""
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
    """What a second run must not change again. Norms' running statistics are left out: `ForwardState` keeps them."""
    return [
        tensor
        for module in modules
        for store in (module._parameters, {} if isinstance(module, _NormBase) else module._buffers, vars(module))
        for tensor in store.values()
        if isinstance(tensor, Tensor)
    ]
