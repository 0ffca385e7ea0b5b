"""What every way of finding a region gives, and the crop or the tiles that follow from it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
from PIL import Image

_CELLS_PER_PATCH = 8


class Box(NamedTuple):
    """A box in pixels of the upright image. `bottom` and `right` lie outside it."""

    top: float
    left: float
    bottom: float
    right: float

    def whole(self, size: tuple[int, ...], margin: float = 0) -> tuple[slice, slice]:
        """The box's rows and columns within an image of `size`."""
        extra = margin * max(self.bottom - self.top, self.right - self.left)
        top, left = (max(0, int(np.floor(start - extra))) for start in self[:2])
        bottom, right = (min(side, int(np.ceil(end + extra))) for side, end in zip(size, self[2:], strict=False))
        return slice(top, bottom), slice(left, right)

    def cut(self, pixels: np.ndarray, margin: float = 0) -> np.ndarray:
        return pixels[self.whole(pixels.shape, margin)]


class Place(NamedTuple):
    """Where a packed image lies in its upright original."""

    rows: slice
    columns: slice
    mirrored: bool = False

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.rows, self.columns][:, :: -1 if self.mirrored else 1]


@dataclass(frozen=True)
class Region:
    box: Box
    interest: np.ndarray
    """Not negative, at any resolution, stretched over the whole image."""


def bounds(marked: np.ndarray, size: tuple[int, ...]) -> Box:
    """The box round the true cells of a map that covers an image of `size`."""
    rows, columns = np.flatnonzero(marked.any(axis=1)), np.flatnonzero(marked.any(axis=0))
    tall, wide = size[0] / marked.shape[0], size[1] / marked.shape[1]
    return Box(rows[0] * tall, columns[0] * wide, (rows[-1] + 1) * tall, (columns[-1] + 1) * wide)


def averaged(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.array(Image.fromarray(plane.astype(np.float32)).resize((width, height), Image.Resampling.BOX))


def thumbnail(pixels: np.ndarray, side: int) -> np.ndarray:
    """float32 [height, width, channels], in the levels of `pixels`, within `side`."""
    scale = min(1, side / max(pixels.shape[:2]))
    height, width = (max(1, round(extent * scale)) for extent in pixels.shape[:2])
    return np.stack([averaged(plane, height, width) for plane in np.moveaxis(np.atleast_3d(pixels), 2, 0)], axis=2)


def best_tiles(interest: np.ndarray, size: tuple[int, ...], side: int, count: int) -> list[Box]:
    """Up to `count` tiles, each covering the most interest that those before it left."""
    grid = [max(1, round(extent * _CELLS_PER_PATCH / side)) for extent in size[:2]]
    cells = np.array(size[:2]) / grid
    left_over, tiles = averaged(interest, *grid).astype(np.float64), list[Box]()
    while len(tiles) < count and left_over.any():
        covered = scipy.ndimage.uniform_filter(left_over, _CELLS_PER_PATCH - 1, mode="constant")
        # Of tiles that cover as much, the one with the interest in its middle.
        scores = covered + 0.01 * scipy.ndimage.gaussian_filter(left_over, _CELLS_PER_PATCH / 4, mode="constant")
        centre = (np.array(np.unravel_index(scores.argmax(), scores.shape)) + 0.5) * cells
        start = np.clip(np.round(centre - side / 2), 0, np.maximum(np.array(size[:2]) - side, 0))
        tiles.append(Box(*start, *(start + side)))
        (top, left), (bottom, right) = (np.round(edge / cells).astype(int) for edge in (start, start + side))
        left_over[top:bottom, left:right] = 0
    return tiles
