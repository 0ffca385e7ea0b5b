"""A pass in which every block gets fixed noise for its input and for its output's gradient.

From block to block rounding grows, until in 16 bits two correct passes share little of their gradients. Pinned, each
block shows its own error alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from dualtrain.layers.blocks import compilable_blocks

_PERIOD, _GRADIENT_OFFSET = 1_000_003, 2**16
_SPREAD = 1 / 8
"""Small enough that a sum over a large image stays within fp16."""
_SAMPLES_AN_AXIS = 8


class _Pins:
    def __init__(self) -> None:
        self.samples: dict[str, Tensor] = {}
        self._noise: dict[torch.dtype, Tensor] = {}

    def noise(self, like: Tensor, offset: int) -> Tensor:
        """All are views of one tensor, so that the pass takes about the memory that it would anyway."""
        length = like.untyped_storage().nbytes() // like.element_size() + _GRADIENT_OFFSET
        if len(self._noise.get(like.dtype, ())) < length:
            period = _SPREAD * torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0))
            self._noise[like.dtype] = period.to(like).repeat(length // _PERIOD + 1)
        return self._noise[like.dtype].as_strided(like.shape, like.stride(), offset).data

    def sample(self, name: str, tensor: Tensor) -> None:
        steps = tuple(slice(None, None, -(-size // _SAMPLES_AN_AXIS)) for size in tensor.shape)
        self.samples[name] = tensor[steps].to(torch.float32, copy=True)

    def pin(self, name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        leaves, structure = tree_flatten(args[:1])
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
                leaves[index] = _Pin.apply(leaf, self, f"input {index} of {name}")
        return (*tree_unflatten(leaves, structure), *args[1:])


class _Pin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pins: _Pins, name: str) -> Tensor:
        pins.sample(name, x)
        ctx.pins, ctx.name, ctx.gradient = pins, name, pins.noise(x, _GRADIENT_OFFSET)
        return pins.noise(x, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Summed along one side: in a sample, a single ReLU that rounding has flipped would stand out.
        side = max(0, min(2, gradient.dim() - 2))
        ctx.pins.samples[f"the gradient of {ctx.name}"] = gradient.sum(side, dtype=torch.float32)
        return ctx.gradient, None, None


@contextmanager
def pinned(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yields samples of what the noise took the place of, in the last pass."""
    pins = _Pins()
    with ExitStack() as hooks:
        for name in compilable_blocks(model):
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(pins.pin, name)))
        yield pins.samples
