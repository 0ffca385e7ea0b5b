"""The record that travels from the loader to the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """One micro-batch of N samples. Its shapes never change during a run."""

    pixels: Tensor
    """[N, views, C, H, W]: each image in the top left of a fixed canvas. uint8, or 16 bits held in int16."""
    sizes: Tensor
    """float32 [N, views, 2]: the height and width that each image fills."""
    windows: Tensor
    """float32 [N, views, 4]: top, left, height and width of what the model sees. Negative extents mirror."""
    targets: Tensor
    """float32 [N, target columns], with NaN for a blank one."""
    weights: Tensor
    """float32 [N]: 0 for an unreadable sample and for the filling of a last batch."""
    inputs: Tensor
    """float32 [N, at least 1]: the encoded `data.inputs`."""
    draws: Tensor
    """float32 [N, views, draws.WIDTH]: how each view is augmented."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*map(function, self))


def batch_and_rest(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Split tensors into a `Batch` and the rest, for a replayed function, which takes nothing but tensors."""
    return Batch(*tensors[: len(Batch._fields)]), *tensors[len(Batch._fields) :]
