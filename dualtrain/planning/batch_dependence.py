"""What a user's model does with a batch that `train` could not divide among passes without changing the result."""

import random
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from timm.layers import BatchNormAct2d, DropPath, SyncBatchNormAct
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from dualtrain.errors import UserError
from dualtrain.layers.norm import GroupedNorm
from dualtrain.memory.apply.isolation import apart
from dualtrain.memory.apply.recompute import ForwardState
from dualtrain.memory.apply.snapshot import Snapshot

_KNOWN_NORMS = [kind.forward for kind in (_BatchNorm, nn.SyncBatchNorm, BatchNormAct2d, SyncBatchNormAct)]
_SMALL_SIZE = (64, 64)
_SEEDS = 3
"""Code such as MixStyle mixes only by chance."""
_TOLERANCE = 1e-3


def refuse_custom_norms(model: nn.Module) -> None:
    """`GroupedNorm` takes the place of every BatchNorm layer, and would drop a subclass's own code."""
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and type(layer).forward not in _KNOWN_NORMS:
            raise UserError(
                f"model.name: {name} is a {type(layer).__name__}, a BatchNorm with a forward() of its own, which "
                "train.norm_batch can't group. Use a plain BatchNorm within a module of your own, or train in your own "
                "loop with dualtrain.fit_memory."
            )


def depends_on_batch(
    build: Callable[[], nn.Module], run: Callable[[nn.Module, Tensor], Tensor], channels: int, size: tuple[int, int]
) -> bool:
    """Whether an image's output depends on the others in its pass, or on their number, other than through BatchNorm.

    The model is built for real, and `run` on four images, which are small if it takes small ones.
    """
    generators = Snapshot([])
    try:
        return bool(apart(_tried, build, run, channels, size))
    finally:
        generators.restore()


def _tried(build: Callable[[], nn.Module], run: Callable[..., Tensor], channels: int, size: tuple[int, int]) -> bool:
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = build().train()
        for layer in model.modules():
            if isinstance(layer, GroupedNorm | _DropoutNd | DropPath):
                layer.eval()
        for weight in (each for each in model.parameters() if each.is_floating_point() and not each.any()):
            weight.normal_(std=0.1)  # A branch that starts at zero would hide what it does.
        state = ForwardState([model], checked=True)

        def outputs(images: Tensor, seed: int) -> Tensor:
            with state.restored():
                torch.default_generator.manual_seed(seed)
                random.seed(seed)
                np.random.seed(seed)
                return run(model, images.clone())

        for sides in dict.fromkeys([min(_SMALL_SIZE, size), size]):
            with suppress(Exception):
                return _differs(outputs, torch.randn(6, channels, *sides) + 2 * torch.randn(6, channels, 1, 1))
    return False


def _differs(outputs: Callable[[Tensor, int], Tensor], images: Tensor) -> bool:
    for seed in range(_SEEDS):
        whole = outputs(images[:4], seed)
        draws = not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
        draws = draws or random.getstate() != random.Random(seed).getstate()
        draws = draws or np.random.random() != np.random.RandomState(seed).random()
        if _apart_from(outputs(images[[0, 4, 5, 4]], seed)[:1], whole[:1]):
            return True
        if not draws:  # Or a batch of another size would get other numbers.
            return any(_apart_from(outputs(images[start:4], seed), whole[start:]) for start in (2, 3))
        if _apart_from(outputs(images[[4, 5, 4, 3]], seed)[3:], whole[3:]):
            return True
    return False


def _apart_from(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() > _TOLERANCE * expected.norm())
