"""One source file to the images that stand for it in a shard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from dualtrain.errors import UserError
from dualtrain.images.bands import pack_bands
from dualtrain.images.codecs import PackedImage, for_source, pack_image, pack_pixels, read_pixels
from dualtrain.images.dropped import Dropped, check_dropped
from dualtrain.images.held import HeldFile
from dualtrain.images.provenance import Provenance, provenance_of
from dualtrain.images.rasters import huge_raster
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.masks.source import MaskSource
from dualtrain.packing.masks.storing import overview, upright_size, with_layers
from dualtrain.packing.reading import read_frames
from dualtrain.packing.regions.boxes import Boxes
from dualtrain.packing.regions.foreground import find_foreground
from dualtrain.packing.regions.maps import Place, Region, best_tiles
from dualtrain.packing.regions.masks import Masks
from dualtrain.packing.regions.tissue import tiles
from dualtrain.packing.samples import Samples
from dualtrain.packing.spool import Spool


@dataclass(frozen=True)
class PackedSample:
    images: Sequence[PackedImage]
    """One, its patches from the best down, its frames or its tiles."""
    provenance: Provenance
    whole: bool = False
    """A region was looked for, and none was found."""
    dropped: tuple[Dropped, ...] = ()
    original_size: tuple[int, int] | None = None
    """Of a whole image that may have been shrunk."""


class RunFinder(Protocol):
    """Finds regions by where a trained run looks."""

    address: str
    sha256: str

    def __call__(self, index: int, pixels: np.ndarray) -> Region | None: ...


class Cutter:
    """Checks what it can of the settings at once. It is safe to call from many threads."""

    def __init__(
        self,
        samples: Samples,
        packing: Packing,
        finder_of: Callable[[str, str | None], RunFinder],
        workers: int = 1,
        masks: MaskSource | None = None,
    ) -> None:
        """`finder_of` takes a run's address, and the digest of the weights that it must hold.

        The `workers` share each slide. With `masks`, each image is followed by its layers.
        """
        self._workers, self._masks = workers, masks
        self._samples, roi = samples, packing.roi
        pieces = (roi and roi.pieces) or "largest"
        self._find: Callable[[int, np.ndarray], Region | None] = lambda _, pixels: find_foreground(pixels, pieces)
        if roi and roi.patches and packing.size:
            raise UserError("--patches keeps the original resolution, so it takes --patch-size and no --size.")
        if roi and roi.boxes:
            self._find = Boxes(samples, roi)
        elif roi and roi.masks:
            folder = Path(roi.masks).expanduser().absolute()
            self._find, roi = Masks(samples, folder), replace(roi, masks=str(folder))
        elif roi and roi.run:
            self._find = maps = finder_of(roi.run, roi.run_sha256)
            roi = replace(roi, run=maps.address, run_sha256=maps.sha256)
        self.packing = replace(packing, roi=roi)
        """As it is to be stored."""

    def __call__(self, index: int) -> PackedSample:
        """Raises UnreadableImage for a file that does not decode whole, and OSError for a failed read."""
        path, packing, roi = self._samples.path(index), self.packing, self.packing.roi
        dropped, whole = set[Dropped](), False
        size: tuple[int, int] | None = None
        images: Sequence[PackedImage]
        files = self._samples.paths(index)
        huge = huge_raster(path) if packing.masking and not packing.bands else None
        if huge:
            with path.open("rb") as file:
                images, size = [overview(huge, for_source(packing, file))], huge.size
        elif packing.tiling:
            if not (images := Spool(tiles(path, packing, self._workers, dropped))):
                raise UnreadableImage("all its tiles of tissue are damaged")
        elif not (roi or packing.bands or packing.frames):
            files = [HeldFile(path.name, path.read_bytes())]  # So that it is read only once.
            images = [pack_image(files[0], packing, dropped)]
            if packing.size and (images[0].shape.height == packing.size[0] or images[0].shape.width == packing.size[1]):
                size = upright_size(files[0], packing)
        else:
            frames = self.frames(index, dropped)
            places, whole = self.places(index, frames)
            size = frames.shape[1:3] if packing.size and not roi else None
            if roi and roi.patches:
                packing = replace(packing, size=(roi.patch_size, roi.patch_size))  # Which shrinks a whole image only.
            if packing.lossless:
                with path.open("rb") as file:
                    packing = for_source(packing, file)
            encode = pack_bands if packing.bands else pack_pixels
            images = [encode(place.cut(frame), packing) for frame in frames for place in places]
            if images[0].shape.bits < 8 * frames.itemsize and not (packing.bands and packing.bands.windows):
                dropped.add("levels")
        check_dropped(dropped, packing.refuses)
        if self._masks:
            own = size or (images[0].shape.height, images[0].shape.width)
            layers = with_layers(images[0], huge, self._masks.mask(index, own), packing, own)
            images = Spool(layers) if huge else list(layers)
        return PackedSample(images, provenance_of(files), whole, tuple(sorted(dropped)), size)

    def frames(self, index: int, dropped: set[Dropped]) -> np.ndarray:
        """Whole and upright. A grey photograph's have no axis of channels."""
        if not (self.packing.bands or self.packing.frames):
            return read_pixels(self._samples.path(index), dropped=dropped)[None]
        frames = read_frames(self._samples, index, self.packing, dropped)
        return frames[..., 0] if frames.shape[3] == 1 and not self.packing.bands else frames

    def places(self, index: int, frames: np.ndarray) -> tuple[list[Place], bool]:
        """The same for all frames. With whether a region was looked for in vain."""
        roi, size = self.packing.roi, frames.shape[1:]
        if roi is None:
            return [Place(slice(0, size[0]), slice(0, size[1]))], False
        pixels = frames[0] if len(frames) == 1 else frames.max(0)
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
