"""One source file to the images that stand for it in a shard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from dualtrain.errors import UserError
from dualtrain.images.codecs import PackedImage, pack_image, pack_pixels, read_pixels
from dualtrain.images.settings import Packing
from dualtrain.packing.regions.boxes import Boxes
from dualtrain.packing.regions.foreground import find_foreground
from dualtrain.packing.regions.maps import Place, Region, best_tiles
from dualtrain.packing.regions.masks import Masks
from dualtrain.packing.samples import Samples


@dataclass(frozen=True)
class PackedSample:
    images: list[PackedImage]
    """One, or its patches from the best down."""
    whole: bool = False
    """A region was looked for, and none was found."""


class RunFinder(Protocol):
    """Finds regions by where a trained run looks."""

    address: str
    sha256: str

    def __call__(self, index: int, pixels: np.ndarray) -> Region | None: ...

    def warn_if_trained_on(self, ids: Sequence[str]) -> None: ...


class Cutter:
    """Checks what it can of the settings at once. It is safe to call from many threads."""

    def __init__(self, samples: Samples, packing: Packing, finder_of: Callable[[str, str | None], RunFinder]) -> None:
        """`finder_of` takes a run's address, and the digest of the weights that it must hold."""
        self._samples, roi = samples, packing.roi
        all_pieces = bool(roi and roi.pieces == "all")
        self._find: Callable[[int, np.ndarray], Region | None] = lambda _, pixels: find_foreground(pixels, all_pieces)
        if roi and roi.patches and packing.size:
            raise UserError("--patches keeps the original resolution, so it takes --patch-size and no --size.")
        if roi and roi.boxes:
            self._find = Boxes(samples, roi)
        elif roi and roi.masks:
            folder = Path(roi.masks).expanduser().absolute()
            self._find, roi = Masks(samples, folder), replace(roi, masks=str(folder))
        elif roi and roi.run:
            self._find = maps = finder_of(roi.run, roi.run_sha256)
            if roi.run_sha256 is None:
                maps.warn_if_trained_on(samples.ids)
            roi = replace(roi, run=maps.address, run_sha256=maps.sha256)
        self.packing = replace(packing, roi=roi)
        """As it is to be stored."""

    def __call__(self, index: int) -> PackedSample:
        """Raises UnreadableImage for a file that does not decode whole, and OSError for a failed read."""
        path, packing, roi = self._samples.path(index), self.packing, self.packing.roi
        if roi is None:
            return PackedSample([pack_image(path, packing)])
        pixels = read_pixels(path)
        places, whole = self.places(index, pixels)
        if roi.patches:
            packing = replace(packing, size=(roi.patch_size, roi.patch_size))  # Which shrinks a whole image only.
        return PackedSample([pack_pixels(place.cut(pixels), packing) for place in places], whole)

    def places(self, index: int, pixels: np.ndarray) -> tuple[list[Place], bool]:
        """With whether a region was looked for in vain."""
        roi, size = self.packing.roi, pixels.shape
        if roi is None:
            return [Place(slice(0, size[0]), slice(0, size[1]))], False
        region = self._find(index, pixels) if roi.finds else None
        if region is None:
            parts = [(slice(0, size[0]), slice(0, size[1]))]
        elif roi.patches is None:
            parts = [region.box.whole(size, roi.margin)]
        else:
            parts = [tile.whole(size) for tile in best_tiles(region.interest, size, roi.patch_size, roi.patches)]
        mirrored = roi.mirror and _on_other_side(region if roi.foreground else find_foreground(pixels), roi.mirror)
        return [Place(*part, bool(mirrored)) for part in parts], roi.finds and region is None


def _on_other_side(foreground: Region | None, side: str) -> bool:
    if foreground is None:
        return False
    weights = foreground.interest.sum(axis=0)
    offset = np.average(np.arange(len(weights)), weights=weights) - (len(weights) - 1) / 2
    return bool(offset > 0 if side == "left" else offset < 0)
