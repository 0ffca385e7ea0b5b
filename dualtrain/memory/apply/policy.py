"""`CheckpointPolicy`, which says how each block of a model is checkpointed, and `apply_policy`, which does it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dualtrain.layers.blocks import Chain, layers_fused_with, pass_on
from dualtrain.layers.drop_path import forwards_with_rates_as_data
from dualtrain.memory.apply.channel_chunking import chunked_forwards, separable_front
from dualtrain.memory.apply.chunking_check import Chunked
from dualtrain.memory.apply.patching import Forwards, chained_forwards, method_of, patch_methods
from dualtrain.memory.apply.recompute import AutocastState, CheckSchedule, ForwardState, TreeTemplate, casts_uncached

KEEP = "keep"
NORMS = "norms"
"""Keep the outputs of convolutions and matrix products; recompute normalisation and activation from them."""
BLOCK = "block"
"""Keep the block's input alone."""
CHANNEL_CHUNKS = {"chunks-3": 3, "chunks-6": 6, "chunks-12": 12}
"""As BLOCK, with the block's wide front in at most this many groups of channels."""
BATCH_CHUNKS = "parts-"
"""Followed by a number: as BLOCK, and that many samples at a time."""

Run = tuple[tuple[str, ...], str]
"""Modules that each take only the output of the one before, and their joint strategy: BLOCK or BATCH_CHUNKS."""


class Recomputer(Protocol):
    """What a policy needs of a backend: checkpointing and compiling a function."""

    def recompute(self, function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any: ...

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class CheckpointPolicy:
    """Which modules are checkpointed, and with which strategy."""

    blocks: dict[str, str] = field(default_factory=dict)
    """Each module's strategy, unless that is KEEP. A checkpointed module may hold others that have one too."""
    runs: tuple[Run, ...] = ()
    """Two runs lie apart, or one within the other."""
    images_at_once: int = 0
    """How many are resampled and augmented together, if not all."""

    def describe(self) -> str:
        strategies, runs = list(self.blocks.values()), [strategy for _, strategy in self.runs]
        counts = {
            "norms and activations of {} block{}": strategies.count(NORMS),
            "{} whole block{}": strategies.count(BLOCK),
            "{} block{} in channel chunks": sum(strategy in CHANNEL_CHUNKS for strategy in strategies),
            "{} run{} of blocks": runs.count(BLOCK),
            "{} segment{} a few images at a time": sum(
                batch_chunk_size(strategy) > 0 for strategy in strategies + runs
            ),
        }
        return ", ".join(text.format(count, "s" * (count > 1)) for text, count in counts.items() if count) or "nothing"


def batch_chunk_size(strategy: str) -> int:
    """The samples in one batch chunk, or 0 for a strategy that takes the batch whole."""
    return int(strategy.removeprefix(BATCH_CHUNKS)) if strategy.startswith(BATCH_CHUNKS) else 0


def apply_policy(
    model: nn.Module,
    policy: CheckpointPolicy,
    recomputer: Recomputer,
    compiled: Iterable[str] = (),
    checked: bool = False,
) -> Callable[[], None]:
    """Patch the modules' `forward`, which leaves their names and state alone. Return a function that undoes it.

    A user's code is `checked` as it runs, since it may act otherwise than when it was planned.
    """
    forwards = fused_forwards(model, policy.blocks, recomputer, still_compiled(model, policy, compiled), checked)
    wrap = partial(wrapped, model, recomputer, checked=checked)
    return patch_methods(chained_forwards(model, forwards, policy.blocks, policy.runs, wrap))


def still_compiled(model: nn.Module, policy: CheckpointPolicy, compiled: Iterable[str]) -> list[str]:
    """The blocks that stay compiled. One that runs in channel chunks or batch chunks does not."""
    segments = [*(((name,), strategy) for name, strategy in policy.blocks.items()), *policy.runs]
    cut = [
        name
        for names, strategy in segments
        if strategy in CHANNEL_CHUNKS or batch_chunk_size(strategy)
        for name in names
    ]
    inside = {module for name in cut for module in model.get_submodule(name).modules()}
    return [name for name in compiled if model.get_submodule(name) not in inside]


def fused_forwards(
    model: nn.Module, blocks: dict[str, str], recomputer: Recomputer, compiled: Sequence[str], checked: bool = False
) -> Forwards:
    """The new `forward` of each block that is compiled, recomputes its norms, or runs in channel chunks."""
    forwards: Forwards = {}
    for name in compiled:
        block, following = model.get_submodule(name), layers_fused_with(model, name)
        forward = Chain([block, *following]).forward if following else block.forward
        forwards |= forwards_with_rates_as_data(block) | dict.fromkeys(following, pass_on)
        forwards[block] = recomputer.compile(forward, recompute_norms=blocks.get(name) == NORMS)
    for name, strategy in blocks.items():
        block = model.get_submodule(name)
        if strategy in CHANNEL_CHUNKS:
            forwards[block] = Checkpointed(recomputer, [block], block.forward, checked)
            if separable_front(block):  # A saved plan may be older than this timm.
                forwards |= chunked_forwards(
                    block, CHANNEL_CHUNKS[strategy], partial(_checkpointed_chunk, recomputer, block)
                )
        elif strategy == NORMS and name not in compiled:
            forwards[block] = Checkpointed(recomputer, [block], method_of(block), checked, keep_products=True)
    return forwards


def wrapped(
    model: nn.Module,
    recomputer: Recomputer,
    names: Sequence[str],
    strategy: str,
    function: Callable[..., Any],
    checked: bool = False,
) -> Callable[..., Any]:
    """Wrap a function in BLOCK or BATCH_CHUNKS, the strategies that need not look inside a module."""
    modules = [model.get_submodule(name) for name in names]
    whole = Checkpointed(recomputer, modules, function, checked)
    if size := batch_chunk_size(strategy):
        return Chunked(modules, size, function, whole, checked)
    return whole if strategy == BLOCK else function


class Checkpointed:
    """A function of some modules under activation checkpointing. Its recomputation sees them as they were."""

    def __init__(
        self,
        recomputer: Recomputer,
        modules: Sequence[nn.Module],
        function: Callable[..., Any],
        checked: bool = False,
        keep_products: bool = False,
    ) -> None:
        self._recomputer, self._modules, self._function, self._keep_products = (
            recomputer,
            modules,
            function,
            keep_products,
        )
        self._checks = CheckSchedule(checked)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._function(*args, **kwargs)
        # Only as arguments of their own can tensors be dropped by an enclosing recomputation. It also copies lists, to
        # which DenseNet goes on appending.
        tensors: list[Tensor] = []
        template, again = TreeTemplate((args, kwargs), tensors), False
        state = ForwardState(self._modules, self._checks.checked, template.objects)
        samples = self._checks.samples(tensors, state.name)

        # Compiled code is tied to that switch, so it is left alone where it has no effect.
        casts = bool(tensors) and AutocastState.now(tensors[0].device.type).autocast is not None

        def run(*tensors: Tensor) -> Any:
            nonlocal again
            (given, named), recomputing, again = template.filled(tensors), again, True
            with ExitStack() as stack:
                if recomputing:
                    state.require_same_weights()
                    stack.enter_context(state.restored())
                if samples:
                    stack.enter_context(samples.of_saved_tensors(recomputing))
                if casts:
                    stack.enter_context(casts_uncached())
                return self._function(*given, **named)

        result = self._recomputer.recompute(run, *tensors, keep_products=self._keep_products)
        state.end_forward()
        return result


def _checkpointed_chunk(recomputer: Recomputer, block: nn.Module, function: Callable[..., Any], x: Tensor) -> Any:
    return Checkpointed(recomputer, [block], function)(x)
