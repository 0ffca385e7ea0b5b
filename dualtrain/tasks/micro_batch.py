"""`MicroBatch`: what `Task.prepare` is given."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_KEY_STEP = 10_368_889
"""Between the keys of two calls of `random`: the golden section of their range, so that none comes near another."""


class MicroBatch:
    """The samples of one forward pass, on the device."""

    def __init__(
        self,
        images: Tensor,
        pixels: Callable[[], Tensor],
        targets: Callable[[], dict[str, Tensor]],
        keys: Tensor,
        frozen: Any,
    ) -> None:
        self.images = images
        """[N, channels, height, width], augmented and normalised: what the model would get."""
        self.frozen = frozen
        """The module of `Task.frozen`."""
        self._pixels, self._targets, self._keys, self._calls = pixels, targets, keys, 0

    @cached_property
    def pixels(self) -> Tensor:
        """The same images from 0 to 1, in float32."""
        return self._pixels()

    @cached_property
    def targets(self) -> dict[str, Tensor]:
        """The declared targets, as the loss gets them."""
        return self._targets()

    def random(self, *shape: int) -> Tensor:
        """[N, *shape] uniform numbers between 0 and 1, which depend only on the seed, the step and the sample."""
        from dualtrain.loading.hashing import KEYS, hashed

        self._calls += 1
        keys = (self._keys.int() + self._calls * _KEY_STEP % KEYS) & (KEYS - 1)
        return (hashed(shape, keys.view(-1, *[1] * len(shape))).float() / 2).floor().add(0.5) / (KEYS / 2)
