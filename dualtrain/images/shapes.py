"""What is known of images without their pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualtrain.images.levels import Levels


class UnreadableImage(Exception):
    """These bytes are not a whole image. Reading them again would not help."""


class NeedsBands(UnreadableImage):
    """An image that only `--channels` reads."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}; pack it with --channels all")


@dataclass(frozen=True)
class ByView:
    """Stands for an array of [samples, views, 2] that would be too large, and works out only what is asked for."""

    shape: tuple[int, int]
    look_up: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def __getitem__(self, samples_and_views: tuple[Any, Any]) -> np.ndarray:
        return self.look_up(*np.broadcast_arrays(*samples_and_views))


@dataclass(frozen=True)
class Bag:
    """Samples of more images than a pass takes."""

    sizes: np.ndarray | ByView
    """Of all their images, as `ImageShapes.sizes` is of the first few."""
    lengths: np.ndarray
    """How many images each has."""
    pick: str
    scores_all: bool


@dataclass(frozen=True)
class ImageShapes:
    """What is known of the images without reading them."""

    sizes: np.ndarray
    """int32 [images, 2]: height and width. Or [samples, views, 2], with 0 for a view that a sample lacks."""
    channels: int
    """1 if every image is grey, otherwise 3, or as many as `--channels` kept."""
    bits: int
    """16 if any image has 16 bits, otherwise 8."""
    levels: Levels | None = None
    """Of channels that are data."""
    bag: Bag | None = None
    mask_planes: int = 0
    tile_grid: np.ndarray | ByView | None = None
    """Of slides, float32 [samples, most_views, 2]: each tile's row and column."""
    listed_sizes: np.ndarray | None = None
    """`image_sizes`, where they don't follow from `sizes`."""

    @property
    def scales(self) -> dict[str, list[float]] | None:
        return self.levels.scales() if self.levels else None

    @property
    def image_sizes(self) -> np.ndarray:
        """Rows of every height and width that occurs, perhaps with rows of 0. A slide has one row for all its tiles."""
        return self.sizes.reshape(-1, 2) if self.listed_sizes is None else self.listed_sizes

    @property
    def views(self) -> int:
        return self.sizes.shape[1] if self.sizes.ndim == 3 else 1

    @property
    def most_views(self) -> int:
        return self.bag.sizes.shape[1] if self.bag else self.views

    def lengths(self, samples: np.ndarray) -> np.ndarray:
        """How many images each of these samples has."""
        if self.bag:
            return self.bag.lengths[samples]
        return (self.sizes[samples].reshape(len(samples), self.views, 2)[..., 0] > 0).sum(1)


@dataclass(frozen=True)
class Shape:
    height: int
    width: int
    channels: int
    bits: int


UNREADABLE_SHAPE = Shape(1, 1, 1, 8)
"""Grey and 8 bits, so that an image without a header never widens the others' canvas."""


def grid_of(places: np.ndarray) -> np.ndarray:
    """Each tile's row and column, from rows of `PackedImage.place`."""
    return (places[:, :2] / places[:, 2:3]).round().astype(np.float32)


def joint_shapes(rows: np.ndarray) -> ImageShapes:
    """The shapes of a set, from one row of height, width, channels and bits for each image."""
    sizes = np.ascontiguousarray(rows[:, :2], dtype=np.int32)
    return ImageShapes(sizes, channels=int(rows[:, 2].max()), bits=int(rows[:, 3].max()))
