"""Replacing a module's `forward` for a while, and treating modules that follow each other as one.

Neither touches the code that calls them. A user's model may be copied or pickled with patches on it, as for an EMA.
So a patch is made of objects and partials, which a copy binds to its own modules, and never of closures.

In a run of modules, each but the last hands on a placeholder, and the last does the work of all. If the model does
anything else with a placeholder, as it may in another mode than it was traced in, the work so far is done then. That
only costs memory, unless the run has already done that work in training: masks would differ, so that is refused. If
the model changes a member's attributes after calling it, each member runs by itself, with those it had at its call.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dualtrain.errors import UserError
from dualtrain.memory.apply.recompute import AutocastState, layers_of
from dualtrain.memory.apply.snapshot import Snapshot

Forwards = dict[Any, Callable[..., Any]]
"""By module, or by module and the name of another of its methods."""


class PatchedMethod:
    def __init__(self, function: Callable[..., Any], hidden: Any, method: Any) -> None:
        self.function, self.hidden = function, hidden
        self.__wrapped__ = method  # Trainers read the signature of `forward`.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The user has compiled the whole model, and a patch can't be traced.
            return torch.compiler.disable(self.function)(*args, **kwargs)
        return self.function(*args, **kwargs)


def method_of(module: nn.Module, name: str = "forward") -> Callable[..., Any]:
    """A module's own method as a partial. Pickle would look a bound method up again, and find the patch."""
    return vars(module).get(name) or partial(getattr(type(module), name), module)


def patch_methods(forwards: Forwards) -> Callable[[], None]:
    """Put the functions on their modules, and return a function that undoes it."""
    places = [key if isinstance(key, tuple) else (key, "forward") for key in forwards]
    hidden = [vars(module).get(name) for module, name in places]
    # A layer within a compiled block gets a bare method: the compiler would tie its code to one `PatchedMethod`.
    made = [
        function if isinstance(function, MethodType) else PatchedMethod(function, before, method_of(module, name))
        for (module, name), function, before in zip(places, forwards.values(), hidden, strict=True)
    ]
    for (module, name), each in zip(places, made, strict=True):
        setattr(module, name, each)

    def undo() -> None:
        for (module, name), each, before in zip(places, made, hidden, strict=True):
            if vars(module).get(name) is each:
                _put_back(module, name, before)

    return undo


def unpatch_all(model: nn.Module) -> None:
    for module in model.modules():
        for name in list(vars(module)):
            while isinstance(vars(module).get(name), PatchedMethod):
                _put_back(module, name, vars(module)[name].hidden)


def _put_back(module: nn.Module, name: str, hidden: Any) -> None:
    delattr(module, name)
    if hidden is not None:
        setattr(module, name, hidden)


Function = Callable[..., Any]
Wrap = Callable[[tuple[str, ...], str, Function], Function]
_ENTRIES = ("forward", "forward_features")
_NOTHING = torch.empty(0)


class _Scope:
    """A call of a module that holds runs. No placeholder leaves the outermost one."""

    depth = 0

    def __call__(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        self.depth += 1
        try:
            result = function(*args, **kwargs)
        finally:
            self.depth -= 1
        return result if self.depth else _done(result)


class _Run:
    def __init__(
        self, members: dict[nn.Module, Function], whole: Function, on_the_way: list[nn.Module], scope: _Scope
    ) -> None:
        self.modules, self.members = list(members), list(members.values())
        self.whole, self.on_the_way, self.scope = whole, on_the_way, scope

    def __call__(self, index: int, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(x, _Pending) and x.run is self and len(x.states) == index and x.can_wait():
            if index < len(self.members) - 1:
                x.passed_on = True
                return _Pending.of(self, x.source, x.states)
            if all(state.is_current() for state in x.states):
                x.passed_on = True
                return self.whole(x.source)
        args, kwargs = _done((args, kwargs))
        if index == 0 and isinstance(x, Tensor) and self.scope.depth and not self._is_watched():
            return _Pending.of(self, args[0], []) if len(self.members) > 1 else self.whole(args[0])
        return self.members[index](*args, **kwargs)

    def _is_watched(self) -> bool:
        """A hook must see the real tensors."""
        return any(
            module._forward_hooks or module._forward_pre_hooks or module._backward_hooks for module in self.on_the_way
        )


class _Pending(Tensor):
    run: _Run
    source: Tensor
    states: list[Snapshot]
    """Of each member that has been called, at its call."""
    autocast_state: AutocastState
    result: Tensor | None
    passed_on = False

    @classmethod
    def of(cls, run: _Run, source: Tensor, earlier: list[Snapshot]) -> "_Pending":
        pending = Tensor._make_subclass(cls, _NOTHING)
        states = [*earlier, Snapshot(layers_of([run.modules[len(earlier)]]))]
        autocast_state = AutocastState.now(source.device.type)
        vars(pending).update(run=run, source=source, states=states, autocast_state=autocast_state, result=None)
        return pending

    def can_wait(self) -> bool:
        """Whether the work may still be put off. It can't if autocast or gradients were turned on or off since."""
        return self.result is None and self.autocast_state == AutocastState.now(self.autocast_state.device)

    def done(self) -> Tensor:
        if self.result is None:
            if self.passed_on and any(module.training for module in self.run.on_the_way):
                raise UserError(
                    "The model uses a layer's result in a second place, which it did not do when its memory was "
                    "planned. Plan again with the model as it is now."
                )
            with self.autocast_state.casting(), torch.set_grad_enabled(self.autocast_state.gradients):
                result = self.source
                for member, state in zip(self.run.members, self.states, strict=False):
                    with nullcontext() if state.is_current() else state.restored():
                        result = member(result)
            self.result = result
        return self.result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _done((args, kwargs or {}))
        return func(*args, **kwargs)


def _done(tree: Any) -> Any:
    found: list[_Pending] = []
    tree_map_only(_Pending, found.append, tree)
    return tree_map_only(_Pending, _Pending.done, tree) if found else tree


def _on_real_tensors(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Autograd's own functions would take a placeholder as it is."""
    args, kwargs = _done((args, kwargs))
    return function(*args, **kwargs)


def in_order(functions: Sequence[Function], x: Any) -> Any:
    for function in functions:
        x = function(x)
    return x


def chained_forwards(
    model: nn.Module, given: Forwards, blocks: dict[str, str], runs: Sequence[tuple[tuple[str, ...], str]], wrap: Wrap
) -> Forwards:
    """`given`, with `wrap` around each of the blocks and runs. A block's wrapping holds the runs within it."""
    forwards, scope = dict(given), _Scope()

    def current(module: nn.Module, method: str = "forward") -> Function:
        return forwards.get(module if method == "forward" else (module, method), method_of(module, method))

    outermost = [run for run in runs if not any(set(run[0]) < set(names) for names, _ in runs)]
    for owner in {path for names, _ in outermost for name in names for path in _above(name)}:
        module = model.get_submodule(owner)
        for method in (method for method in _ENTRIES if hasattr(module, method)):
            key = module if method == "forward" else (module, method)
            forwards[key] = partial(scope, current(module, method))
    for name, strategy in blocks.items():
        module = model.get_submodule(name)
        forwards[module] = partial(_on_real_tensors, wrap((name,), strategy, current(module)))

    def composed(names: tuple[str, ...], strategy: str) -> Function:
        steps, rest = [], names
        while rest:
            inner = [run for run in runs if run[0][0] == rest[0] and len(run[0]) < len(names)]
            longest = max(inner, key=lambda run: len(run[0]), default=None)
            steps.append(composed(*longest) if longest else current(model.get_submodule(rest[0])))
            rest = rest[len(longest[0]) if longest else 1 :]
        return wrap(names, strategy, partial(in_order, steps))

    for names, strategy in outermost:
        members, paths = [model.get_submodule(name) for name in names], [{name, *_above(name)} for name in names]
        on_the_way = [model.get_submodule(path) for path in sorted(set.union(*paths) - set.intersection(*paths))]
        run = _Run({member: current(member) for member in members}, composed(names, strategy), on_the_way, scope)
        forwards |= {member: partial(run, index) for index, member in enumerate(members)}
    return forwards


def _above(name: str) -> list[str]:
    return [".".join(name.split(".")[:depth]) for depth in range(name.count(".") + 1)]
