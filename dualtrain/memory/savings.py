"""The exact savings that a plan can ask for, and how they are put on a model and taken off again."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dualtrain.memory.chaining import chained_forwards
from dualtrain.memory.chunks import chunked_forwards, separable_front
from dualtrain.memory.parts import Passes, in_parts
from dualtrain.memory.rerun import Ambience, Frame, casts_uncached, statistics_held, tracking_norms
from dualtrain.memory.shadows import Forwards, method_of, shadow
from dualtrain.models.blocks import Chain, layers_fused_with, pass_on
from dualtrain.models.drop_path import forwards_with_rates_as_data

KEEP = "keep"
NORMS = "norms"
"""Keep the outputs of convolutions and matrix products; recompute normalisation and activation from them."""
BLOCK = "block"
"""Keep the block's input alone."""
CHUNKS = {"chunks-3": 3, "chunks-6": 6, "chunks-12": 12}
"""As BLOCK, with the block's front in at most this many parts."""
PARTS = "parts-"
"""With a number: as BLOCK, and so many images at a time."""

Run = tuple[tuple[str, ...], str]
"""Modules of which each takes only the output of the one before, and their rung as a whole: BLOCK or PARTS."""


class Saver(Protocol):
    """What savings need of a backend."""

    def recompute(self, function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any: ...

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Savings:
    blocks: dict[str, str] = field(default_factory=dict)
    """Each module's rung, unless that is KEEP. Within one that is recomputed, others may have rungs too."""
    runs: tuple[Run, ...] = ()
    """Two runs lie apart, or one within the other."""
    images_at_once: int = 0
    """How many are resampled and augmented together, if not all."""

    def describe(self) -> str:
        rungs, runs = list(self.blocks.values()), [rung for _, rung in self.runs]
        counts = {
            "norms and activations of {} block{}": rungs.count(NORMS),
            "{} whole block{}": rungs.count(BLOCK),
            "{} block{} in channel chunks": sum(rung in CHUNKS for rung in rungs),
            "{} run{} of blocks": runs.count(BLOCK),
            "{} piece{} a few images at a time": sum(part_size(rung) > 0 for rung in rungs + runs),
        }
        return ", ".join(text.format(count, "s" * (count > 1)) for text, count in counts.items() if count) or "nothing"


def part_size(rung: str) -> int:
    """0 for a rung that takes the batch whole."""
    return int(rung.removeprefix(PARTS)) if rung.startswith(PARTS) else 0


def apply_savings(model: nn.Module, savings: Savings, saver: Saver, compiled: Iterable[str] = ()) -> Callable[[], None]:
    """Shadow modules' `forward`, which leaves their names and state alone. Returns what undoes it."""
    forwards = fused_forwards(model, savings.blocks, saver, still_compiled(model, savings, compiled))
    return shadow(chained_forwards(model, forwards, savings.blocks, list(savings.runs), partial(wrapped, model, saver)))


def still_compiled(model: nn.Module, savings: Savings, compiled: Iterable[str]) -> list[str]:
    """What runs in chunks or in parts is not compiled."""
    pieces = [*(((name,), rung) for name, rung in savings.blocks.items()), *savings.runs]
    cut = [name for names, rung in pieces if rung in CHUNKS or part_size(rung) for name in names]
    inside = {module for name in cut for module in model.get_submodule(name).modules()}
    return [name for name in compiled if model.get_submodule(name) not in inside]


def fused_forwards(model: nn.Module, blocks: dict[str, str], saver: Saver, compiled: Sequence[str]) -> Forwards:
    """Of the blocks that are compiled, or recompute their norms, or run in chunks."""
    forwards: Forwards = {}
    for name in compiled:
        block, following = model.get_submodule(name), layers_fused_with(model, name)
        forward = Chain([block, *following]).forward if following else block.forward
        forwards |= forwards_with_rates_as_data(block) | dict.fromkeys(following, pass_on)
        forwards[block] = saver.compile(forward, recompute_norms=blocks.get(name) == NORMS)
    for name, rung in blocks.items():
        block = model.get_submodule(name)
        if rung in CHUNKS:
            forwards[block] = partial(_recomputed, saver, False, (), block.forward)
            if separable_front(block):  # A saved plan may be older than this timm.
                forwards |= chunked_forwards(block, CHUNKS[rung], partial(_recomputed, saver, False, ()))
        elif rung == NORMS and name not in compiled:
            forwards[block] = partial(_recomputed, saver, True, tracking_norms([block]), method_of(block))
    return forwards


def wrapped(
    model: nn.Module, saver: Saver, names: Sequence[str], rung: str, function: Callable[..., Any]
) -> Callable[..., Any]:
    """The rungs that take a module, or a run, as it is."""
    modules = [model.get_submodule(name) for name in names]
    if rung == BLOCK:
        return partial(_recomputed, saver, False, tracking_norms(modules), function)
    return partial(in_parts, Passes, modules, part_size(rung), function) if part_size(rung) else function


def _recomputed(
    saver: Saver, keep_products: bool, norms: Sequence[Any], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # Only as arguments of their own can tensors be dropped by an enclosing recomputation. It also copies lists, to
    # which DenseNet goes on appending.
    tensors: list[Tensor] = []
    frame, again = Frame((args, kwargs), tensors), False

    # Compiled code is tied to that switch, so it is left alone where it has no effect.
    casts = bool(tensors) and Ambience.now(tensors[0].device.type).autocast is not None

    def run(*tensors: Tensor) -> Any:
        nonlocal again
        given, named = frame.filled(tensors)
        with statistics_held(norms if again else ()), casts_uncached() if casts else nullcontext():
            again = True
            return function(*given, **named)

    return saver.recompute(run, *tensors, keep_products=keep_products)
