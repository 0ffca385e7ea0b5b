"""The exact savings that a plan can ask for, and how they are put on a model and taken off again."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dualtrain.memory.chaining import chained_forwards
from dualtrain.memory.chunking_check import Chunked
from dualtrain.memory.chunks import chunked_forwards, separable_front
from dualtrain.memory.forward_state import ForwardState
from dualtrain.memory.recompute_check import CheckSchedule
from dualtrain.memory.rerun import Ambience, Frame, casts_uncached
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


def apply_savings(
    model: nn.Module, savings: Savings, saver: Saver, compiled: Iterable[str] = (), checked: bool = False
) -> Callable[[], None]:
    """Shadow modules' `forward`, which leaves their names and state alone. Returns what undoes it.

    A user's code is `checked` as it runs, since it may act otherwise than when it was planned.
    """
    forwards = fused_forwards(model, savings.blocks, saver, still_compiled(model, savings, compiled), checked)
    wrap = partial(wrapped, model, saver, checked=checked)
    return shadow(chained_forwards(model, forwards, savings.blocks, savings.runs, wrap))


def still_compiled(model: nn.Module, savings: Savings, compiled: Iterable[str]) -> list[str]:
    """What runs in chunks or in parts is not compiled."""
    pieces = [*(((name,), rung) for name, rung in savings.blocks.items()), *savings.runs]
    cut = [name for names, rung in pieces if rung in CHUNKS or part_size(rung) for name in names]
    inside = {module for name in cut for module in model.get_submodule(name).modules()}
    return [name for name in compiled if model.get_submodule(name) not in inside]


def fused_forwards(
    model: nn.Module, blocks: dict[str, str], saver: Saver, compiled: Sequence[str], checked: bool = False
) -> Forwards:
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
            forwards[block] = Checkpointed(saver, [block], block.forward, checked)
            if separable_front(block):  # A saved plan may be older than this timm.
                forwards |= chunked_forwards(block, CHUNKS[rung], partial(_checkpointed_chunk, saver, block))
        elif rung == NORMS and name not in compiled:
            forwards[block] = Checkpointed(saver, [block], method_of(block), checked, keep_products=True)
    return forwards


def wrapped(
    model: nn.Module, saver: Saver, names: Sequence[str], rung: str, function: Callable[..., Any], checked: bool = False
) -> Callable[..., Any]:
    """The rungs that take a module, or a run, as it is."""
    modules = [model.get_submodule(name) for name in names]
    whole = Checkpointed(saver, modules, function, checked)
    if size := part_size(rung):
        return Chunked(modules, size, function, whole, checked)
    return whole if rung == BLOCK else function


class Checkpointed:
    """A function of some modules under activation checkpointing. Its recomputation sees them as they were."""

    def __init__(
        self,
        saver: Saver,
        modules: Sequence[nn.Module],
        function: Callable[..., Any],
        checked: bool = False,
        keep_products: bool = False,
    ) -> None:
        self._saver, self._modules, self._function, self._keep_products = saver, modules, function, keep_products
        self._checks = CheckSchedule(checked)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._function(*args, **kwargs)
        # Only as arguments of their own can tensors be dropped by an enclosing recomputation. It also copies lists, to
        # which DenseNet goes on appending.
        tensors: list[Tensor] = []
        frame, again = Frame((args, kwargs), tensors), False
        state = ForwardState(self._modules, self._checks.checked, frame.objects)
        samples = self._checks.samples(tensors, state.name)

        # Compiled code is tied to that switch, so it is left alone where it has no effect.
        casts = bool(tensors) and Ambience.now(tensors[0].device.type).autocast is not None

        def run(*tensors: Tensor) -> Any:
            nonlocal again
            (given, named), recomputing, again = frame.filled(tensors), again, True
            with ExitStack() as stack:
                if recomputing:
                    state.require_same_weights()
                    stack.enter_context(state.restored())
                if samples:
                    stack.enter_context(samples.of_saved_tensors(recomputing))
                if casts:
                    stack.enter_context(casts_uncached())
                return self._function(*given, **named)

        result = self._saver.recompute(run, *tensors, keep_products=self._keep_products)
        state.end_forward()
        return result


def _checkpointed_chunk(saver: Saver, block: nn.Module, function: Callable[..., Any], x: Tensor) -> Any:
    return Checkpointed(saver, [block], function)(x)
