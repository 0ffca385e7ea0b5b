"""Putting another `forward` on a module for a while.

A user's model may be copied or pickled with these on it, as for an average of its weights. So what goes on it is made
of objects and partials, which a copy binds to its own modules, and never of closures.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

Forwards = dict[Any, Callable[..., Any]]
"""By module, or by module and the name of another of its methods."""


class Shadow:
    def __init__(self, function: Callable[..., Any], hidden: Any, method: Any) -> None:
        self.function, self.hidden = function, hidden
        self.__wrapped__ = method  # Trainers read the signature of `forward`.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The user has compiled the whole model, and the savings can't be traced.
            return torch.compiler.disable(self.function)(*args, **kwargs)
        return self.function(*args, **kwargs)


def method_of(module: nn.Module, name: str = "forward") -> Callable[..., Any]:
    """Not a bound method, which pickle would look up again on loading, and find its shadow."""
    return vars(module).get(name) or partial(getattr(type(module), name), module)


def shadow(forwards: Forwards) -> Callable[[], None]:
    """Returns what undoes it."""
    places = [key if isinstance(key, tuple) else (key, "forward") for key in forwards]
    hidden = [vars(module).get(name) for module, name in places]
    # A layer within a compiled block gets a bare method: the compiler would tie its code to one `Shadow`.
    made = [
        function if isinstance(function, MethodType) else Shadow(function, before, method_of(module, name))
        for (module, name), function, before in zip(places, forwards.values(), hidden, strict=True)
    ]
    for (module, name), each in zip(places, made, strict=True):
        setattr(module, name, each)

    def undo() -> None:
        for (module, name), each, before in zip(places, made, hidden, strict=True):
            if vars(module).get(name) is each:
                _put_back(module, name, before)

    return undo


def lift_all(model: nn.Module) -> None:
    for module in model.modules():
        for name in list(vars(module)):
            while isinstance(vars(module).get(name), Shadow):
                _put_back(module, name, vars(module)[name].hidden)


def _put_back(module: nn.Module, name: str, hidden: Any) -> None:
    delattr(module, name)
    if hidden is not None:
        setattr(module, name, hidden)
