"""The exact savings that a plan can ask for, and how they are put on a model and taken off again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from dualtrain.backends.protocol import Backend
from dualtrain.memory.chunks import chunked_forwards, separable_front
from dualtrain.models.blocks import Chain, layers_fused_with, pass_on
from dualtrain.models.drop_path import forwards_with_rates_as_data

KEEP = "keep"
NORMS = "norms"
"""Keep the outputs of convolutions and matrix products; recompute normalisation and activation from them."""
BLOCK = "block"
"""Keep the block's input alone."""
CHUNKS = {"chunks-3": 3, "chunks-6": 6, "chunks-12": 12}
"""As BLOCK, with the block's front in at most this many parts."""

Segment = tuple[str, int, int]
"""A Sequential's name, and a range of its blocks of which only the first input is kept."""


@dataclass(frozen=True)
class Savings:
    blocks: dict[str, str] = field(default_factory=dict)
    """Each block's rung, unless that is KEEP."""
    segments: tuple[Segment, ...] = ()

    def describe(self) -> str:
        rungs = list(self.blocks.values())
        counts = {
            "norms and activations of {} blocks": rungs.count(NORMS),
            "{} whole blocks": rungs.count(BLOCK),
            "{} blocks in channel chunks": sum(rung in CHUNKS for rung in rungs),
            "{} runs of blocks": len(self.segments),
        }
        return (
            ", ".join(
                (text.replace("blocks", "block", 1) if count == 1 else text).format(count)
                for text, count in counts.items()
                if count
            )
            or "nothing"
        )


def apply_savings(
    model: nn.Module, savings: Savings, backend: Backend, compiled: Iterable[str] = ()
) -> Callable[[], None]:
    """Shadow modules' `forward`, which leaves their names and state alone. Returns what undoes it."""
    forwards: dict[nn.Module, Any] = {}
    absorbed: list[nn.Module] = []
    compiled = {name for name in compiled if savings.blocks.get(name) not in CHUNKS}
    for name in compiled | savings.blocks.keys():
        block, rung = model.get_submodule(name), savings.blocks.get(name, KEEP)
        forward = block.forward
        if rung in CHUNKS and separable_front(block):  # A saved plan may be older than this timm.
            forwards |= chunked_forwards(block, CHUNKS[rung], partial(_recomputed, backend, False))
        if name in compiled:
            if following := layers_fused_with(model, name):
                forward, absorbed = Chain([block, *following]).forward, absorbed + following
            forward = backend.compile(forward, recompute_norms=rung == NORMS)
            forwards |= forwards_with_rates_as_data(block)
        if rung != KEEP and not (rung == NORMS and name in compiled):
            forward = partial(_recomputed, backend, rung == NORMS, forward)
        forwards[block] = forward
    forwards |= dict.fromkeys(absorbed, pass_on)
    for name in {segment[0] for segment in savings.segments}:
        container = model.get_submodule(name)
        ranges = {start: stop for owner, start, stop in savings.segments if owner == name}
        forwards[container] = partial(_run_in_order, _segmented(list(container.children()), ranges, backend))
    for module, forward in forwards.items():
        module.forward = forward

    def undo() -> None:
        for module in forwards:
            del module.forward

    return undo


def _recomputed(backend: Backend, keep_products: bool, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # Lists are copied, since DenseNet goes on appending to the one that it has passed.
    args, kwargs = tree_map(lambda leaf: leaf, (args, kwargs))
    return backend.recompute(partial(function, **kwargs), *args, keep_products=keep_products)


def _segmented(blocks: list[nn.Module], ranges: dict[int, int], backend: Backend) -> list[Callable[[Any], Any]]:
    parts: list[Callable[[Any], Any]] = []
    start = 0
    while start < len(blocks):
        stop = ranges.get(start, start + 1)
        run = partial(_run_in_order, blocks[start:stop])
        parts.append(partial(_recomputed, backend, False, run) if start in ranges else run)
        start = stop
    return parts


def _run_in_order(parts: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for part in parts:
        x = part(x)
    return x
