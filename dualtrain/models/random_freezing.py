"""`train.random_freeze` as masks on the update. The draw is data, so every draw has one graph and one memory plan."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.data.randomness import Stream, uniform
from dualtrain.models.heads import head_names
from dualtrain.recipe.schema import RandomFreeze

_KEYS = 2**24  # What float32 holds exactly.


class RandomFreezing:
    def __init__(self, model: nn.Module, settings: RandomFreeze, seed: int) -> None:
        head, named = head_names(model), enumerate(model.named_parameters())
        self._parameters = {place: p for place, (name, p) in named if p.requires_grad and name not in head}
        self._settings, self._seed = settings, seed

    def draws(self, step: int, epoch: int) -> list[float]:
        """One for each parameter: whether it is held, or the key from which that follows for its weights."""
        settings = self._settings
        chances = uniform(
            Stream.FREEZE, self._seed, step if settings.per == "step" else epoch, np.array([*self._parameters])
        )
        return (chances < settings.share if settings.unit == "tensor" else np.floor(chances * _KEYS)).tolist()

    def masks(self, draws: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each parameter, and where it is held."""
        parameters, limit = self._parameters.values(), round(self._settings.share * _KEYS)
        if self._settings.unit == "tensor":
            return list(zip(parameters, (draws > 0).unbind(), strict=False))
        return [
            (parameter, _hashed(parameter, key) < limit)
            for parameter, key in zip(parameters, draws.int().unbind(), strict=False)
        ]


def _hashed(like: Tensor, key: Tensor) -> Tensor:
    """24 bits for each element, in 32-bit integer arithmetic, which is the same on every device."""
    # Axis by axis, since XLA would hold one long range as a constant of the parameter's size.
    bits = torch.zeros((), dtype=torch.int32, device=like.device)
    for size in like.shape:
        bits = bits[..., None] * size + torch.arange(size, dtype=torch.int32, device=like.device)
    for multiplier in (0x7FEB352D, 0x31848BAB, 0x2C1B3C6D):
        bits = ((bits + key) * multiplier) & 0x7FFFFFFF  # XLA shifts by dividing, which differs below 0.
        bits = bits ^ (bits >> 15)
    return bits & (_KEYS - 1)


def drop_gradients(masks: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, held in masks:
        if parameter.grad is not None:
            parameter.grad.masked_fill_(held, 0)


@contextmanager
def holding(masks: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Undo what weight decay and momentum do to held values."""
    before = [parameter.detach().clone() for parameter, _ in masks]
    yield
    with torch.no_grad():
        for (parameter, held), old in zip(masks, before, strict=True):
            parameter.copy_(torch.where(held, old, parameter))
