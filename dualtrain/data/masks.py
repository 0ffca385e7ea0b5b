"""Reading any rectangle of a stored image and of its mask, from the layers that `pack --masks` wrote."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np
import pyarrow as pa

from dualtrain.data.copies import decoded
from dualtrain.data.indexed import IndexedImages
from dualtrain.errors import UserError, quoted
from dualtrain.images.masks import BLOCK_SIDE, Layer, Masking, decode_mask
from dualtrain.images.rasters import Rectangle
from dualtrain.images.shapes import UnreadableImage

LAYER = "layer"
"""The index's column for `PackedImage.place` of a layer. It is null for an image."""
_CACHED_BYTES = 256 * 2**20
_MEASURED_MASKS = 3


class Rasters(Protocol):
    """Images at full resolution, for tiles and sliding windows."""

    @property
    def sizes(self) -> np.ndarray:
        """[samples, 2]"""
        ...

    def pixels(self, sample: int, rectangle: Rectangle) -> np.ndarray:
        """[height, width, channels] of a rectangle within the image. Safe to call from many threads."""
        ...


class WholeRasters:
    """Images that were stored without masks. The last few stay decoded."""

    def __init__(self, sizes: np.ndarray, read: Callable[[int], bytes]) -> None:
        self.sizes, self._decoded = sizes, lru_cache(4)(lambda sample: decoded(read(sample)))

    def pixels(self, sample: int, rectangle: Rectangle) -> np.ndarray:
        return self._decoded(sample)[rectangle.slices]


class StoredMasks:
    """Those of one shard set, by an image's position in it."""

    def __init__(self, masking: Masking, images: IndexedImages, layers: IndexedImages, index: pa.Table) -> None:
        self.masking, self._images, self._layers = masking, images, layers
        places = index[LAYER].combine_chunks().flatten().to_numpy().reshape(len(layers), -1)
        self._firsts = np.append(np.flatnonzero(places[:, 0] == Layer.MASK), len(places))
        self._corners, self._counts, self.sizes = places[:, 1:3], places[:, 5:], places[self._firsts[:-1], 3:5]
        self.counts = np.array([self._counts[self._mask_rows(at)].sum(0) for at in range(len(images))])
        """[images, classes]: the pixels of each, at full resolution."""
        whole = images.shapes.sizes[np.diff(self._firsts) == 1].prod(1).max(initial=BLOCK_SIDE**2)
        each = int(whole) * max(masking.planes, images.shapes.channels * images.shapes.bits // 8)
        self._decoded = lru_cache(max(2, _CACHED_BYTES // each))(self._decode)

    def whole_mask(self, image: int) -> np.ndarray:
        """At the size of the stored image."""
        return self._decode(int(self._firsts[image]), True)

    def pixels(self, image: int, rectangle: Rectangle) -> np.ndarray:
        if not self._has_blocks(image):
            return self._decoded(-1 - image, False)[rectangle.slices]
        return self._of_blocks(image, rectangle, lambda row: self._decoded(row, False))

    def mask(self, image: int, rectangle: Rectangle) -> np.ndarray:
        if not self._has_blocks(image):
            return self._decoded(int(self._firsts[image]), True)[(slice(None), *rectangle.slices)]
        planes_last = self._of_blocks(image, rectangle, lambda row: self._decoded(row + 1, True).transpose(1, 2, 0))
        return planes_last.transpose(2, 0, 1)

    def marked_pixel(self, image: int, of_class: float, of_pixel: float) -> np.ndarray | None:
        """Pick one of the image's classes, and then one of its pixels, each by a number from 0 to 1.

        None if it has only background.
        """
        rows = self._mask_rows(image)
        marked = [at for at in self.masking.marked if self.counts[image, at]]
        if not marked:
            return None
        chosen = marked[int(of_class * len(marked))]
        ends = self._counts[rows, chosen].cumsum()
        block = int(ends.searchsorted(rank := int(of_pixel * ends[-1]), "right"))
        mask = self._decoded(int(rows[block]), True)
        pixels = np.flatnonzero(mask[chosen] == 1 if self.masking.overlapping else mask[0] == chosen)
        return self._corners[rows[block]] + divmod(int(pixels[rank - ends[block]]), mask.shape[2])

    def _has_blocks(self, image: int) -> bool:
        return bool(self._firsts[image + 1] - self._firsts[image] > 1)

    def _mask_rows(self, image: int) -> np.ndarray:
        first, stop = self._firsts[image : image + 2]
        return np.arange(first + 2, stop, 2) if self._has_blocks(image) else np.array([first])

    def _decode(self, row: int, is_mask: bool) -> np.ndarray:
        """A negative row counts the images."""
        if is_mask:
            return decode_mask(self._layers.read(row), self.masking.planes)
        return decoded(self._images.read(-1 - row) if row < 0 else self._layers.read(row))

    def _of_blocks(self, image: int, rectangle: Rectangle, block: Callable[[int], np.ndarray]) -> np.ndarray:
        (top, left, height, width), across = rectangle, -(-int(self.sizes[image, 1]) // BLOCK_SIDE)
        rows = [
            np.hstack(
                [
                    block(int(self._firsts[image]) + 1 + 2 * (y // BLOCK_SIDE * across + x // BLOCK_SIDE))[
                        max(top - y, 0) : top + height - y, max(left - x, 0) : left + width - x
                    ]
                    for x in range(left // BLOCK_SIDE * BLOCK_SIDE, left + width, BLOCK_SIDE)
                ]
            )
            for y in range(top // BLOCK_SIDE * BLOCK_SIDE, top + height, BLOCK_SIDE)
        ]
        return np.vstack(rows)


@dataclass(frozen=True)
class Masks:
    """Those of a data set, by sample."""

    sources: list[StoredMasks]
    places: np.ndarray
    """[samples, 2]: each one's source, and its position there."""
    sizes: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, sources: list[StoredMasks], kept: np.ndarray | None) -> "Masks":
        if len(kinds := {(each.masking.classes, each.masking.overlapping) for each in sources}) > 1:
            one, other = (quoted(classes) for classes, _ in sorted(kinds)[:2])
            raise UserError(
                f"The entries of data.path have masks of {one} and of {other}. Pack them with the same --mask-classes."
            )
        places = np.array([(number, at) for number, each in enumerate(sources) for at in range(len(each.sizes))])
        sizes, counts = (np.vstack([getattr(each, name) for each in sources]) for name in ("sizes", "counts"))
        return cls(sources, *(each if kept is None else each[kept] for each in (places, sizes, counts)))

    @property
    def masking(self) -> Masking:
        return self.sources[0].masking

    @cached_property
    def thickness(self) -> float:
        """The mean width in pixels of the thickest class's objects, as twice their area over their outline.

        Each class is measured in the few masks that have most of it.
        """
        widths = [0.0]
        for at in self.masking.marked:
            for sample in np.argsort(-self.counts[:, at], kind="stable")[:_MEASURED_MASKS].tolist():
                try:
                    mask = self.whole_mask(sample)
                except UnreadableImage:
                    continue
                marked = mask[at] == 1 if self.masking.overlapping else mask[0] == at
                outline = sum(np.count_nonzero(np.diff(marked, axis=axis)) for axis in (0, 1))
                widths.append(2 * marked.sum() / max(outline, 1) * self.sizes[sample, 0] / len(marked))
        return float(max(widths))

    def whole_mask(self, sample: int) -> np.ndarray:
        source, image = self._locate(sample)
        return source.whole_mask(image)

    def pixels(self, sample: int, rectangle: Rectangle) -> np.ndarray:
        source, image = self._locate(sample)
        return source.pixels(image, rectangle)

    def mask(self, sample: int, rectangle: Rectangle) -> np.ndarray:
        source, image = self._locate(sample)
        return source.mask(image, rectangle)

    def marked_pixel(self, sample: int, of_class: float, of_pixel: float) -> np.ndarray | None:
        source, image = self._locate(sample)
        return source.marked_pixel(image, of_class, of_pixel)

    def _locate(self, sample: int) -> tuple[StoredMasks, int]:
        number, image = self.places[sample].tolist()
        return self.sources[number], image
