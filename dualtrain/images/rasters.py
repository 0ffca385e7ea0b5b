"""An image of which any rectangle can be read: an array in memory, or a huge TIFF that is never decoded whole."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dualtrain.images.files import File
from dualtrain.images.formats import is_tiff
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.slides import open_slide

MOST_WHOLE_PIXELS = 64_000_000
"""A larger TIFF is read piece by piece."""


class Rectangle(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


@dataclass(frozen=True)
class Raster:
    size: tuple[int, int]
    read: Callable[[Rectangle], np.ndarray]
    """[height, width, channels] of a rectangle within the image. It raises UnreadableImage."""

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Raster":
        whole = np.atleast_3d(pixels)
        return cls(whole.shape[:2], lambda rectangle: whole[rectangle.slices])


def huge_raster(file: File) -> Raster | None:
    """None unless the file is a huge grey or RGB TIFF of 8 bits, or a slide. The pixels come as RGB."""
    with suppress(UnreadableImage), file.open("rb") as opened:
        if isinstance(file, Path) and is_tiff(opened):
            slide = open_slide(file)
            if np.prod(slide.sizes[0]) > MOST_WHOLE_PIXELS:
                return Raster(slide.sizes[0], lambda rectangle: slide.read(0, *rectangle))
            slide.close()
    return None


def squares(size: tuple[int, int], side: int) -> Iterator[Rectangle]:
    """Cover an image row by row. Those at its bottom and right edges are cut short."""
    for top in range(0, size[0], side):
        for left in range(0, size[1], side):
            yield Rectangle(top, left, min(side, size[0] - top), min(side, size[1] - left))
