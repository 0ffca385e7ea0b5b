"""The record that travels from the loader to the device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

MASK = "mask"
"""The target that holds each image's mask, as uint8 [N, planes, H, W] on the same canvas as `pixels`."""


class Batch(NamedTuple):
    """One micro-batch of N samples. Its shapes never change during a run, except among a whole bag's few lengths."""

    pixels: Tensor
    """[N, views, C, H, W]: each image in the top left of a fixed canvas. uint8, or 16 bits held in int16.

    Where features are cached, it holds those instead, as float32 [N, views, ...].
    """
    sizes: Tensor
    """float32 [N, views, 2]: the height and width that each image fills."""
    windows: Tensor
    """float32 [N, views, 4]: top, left, height and width of what the model sees. Negative extents mirror."""
    weights: Tensor
    """float32 [N]: 0 for an unreadable sample and for the filling of a last batch."""
    inputs: Tensor
    """float32 [N, at least 1]: the encoded `data.inputs`."""
    draws: Tensor
    """float32 [N, views, draws.WIDTH]: how each view is augmented."""
    positions: Tensor
    """float32 [N, views, 2]: a tile's row and column in its slide, or else the numbers of images before and after."""
    targets: dict[str, Tensor]
    """float32 [N, ...] in the `Encoding.target_shapes`, with NaN for a blank label. Empty outside training."""

    @property
    def holds_features(self) -> bool:
        return self.pixels.is_floating_point()

    def tensors(self) -> list[Tensor]:
        return [*self[:-1], *self.targets.values()]

    @classmethod
    def of(cls, tensors: Sequence[Tensor], target_names: Iterable[str] = ()) -> "Batch":
        """Undo `tensors`, for a replayed function, which takes nothing but tensors."""
        own: Any = tensors[: len(cls._fields) - 1]
        return cls._make([*own, dict(zip(target_names, tensors[len(own) :], strict=True))])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch.of(list(map(function, self.tensors())), self.targets)


def batch_and_rest(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Split tensors into a `Batch` without targets, and the rest."""
    count = len(Batch._fields) - 1
    return Batch.of(tensors[:count]), *tensors[count:]
