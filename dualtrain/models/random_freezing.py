"""`train.random_freeze` as masks on the update. The draw is data, so every draw has one graph and one memory plan."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.data.randomness import Stream, uniform
from dualtrain.loading.hashing import KEYS, hashed
from dualtrain.models.heads import head_names
from dualtrain.recipe.schema import RandomFreeze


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
        return (chances < settings.share if settings.unit == "tensor" else np.floor(chances * KEYS)).tolist()

    def masks(self, draws: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each parameter, and where it is held."""
        parameters, limit = self._parameters.values(), round(self._settings.share * KEYS)
        if self._settings.unit == "tensor":
            return list(zip(parameters, (draws > 0).unbind(), strict=False))
        return [
            (parameter, hashed(parameter.shape, key) < limit)
            for parameter, key in zip(parameters, draws.int().unbind(), strict=False)
        ]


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
