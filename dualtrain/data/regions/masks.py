"""Regions that a folder of mask files gives."""

import posixpath
from pathlib import Path

import numpy as np

from dualtrain.data.images import read_pixels
from dualtrain.data.packing.lookup import FileLookup
from dualtrain.data.packing.samples import Samples
from dualtrain.data.regions.maps import Region, bounds
from dualtrain.data.source import UnreadableImage
from dualtrain.errors import UserError

_ENDINGS = ("", "_mask", "-mask", "_segmentation")
_JPEG_NOISE = 0.125
_ASPECT_TOLERANCE = 0.02


class Masks:
    """Whatever is not black marks the region. An image without a mask has none."""

    def __init__(self, samples: Samples, folder: Path) -> None:
        lookup = FileLookup(folder)
        self._folder, self._files = folder, [_mask_of(file, lookup) for file in samples.files]
        if not any(self._files):
            raise UserError(
                f"{folder} holds no mask named like an image, such as {posixpath.splitext(samples.files[0])[0]}.png. "
                "Give the masks' folder with --roi-masks."
            )

    def __call__(self, index: int, pixels: np.ndarray) -> Region | None:
        if (file := self._files[index]) is None:
            return None
        path = self._folder / file
        try:
            mask = np.atleast_3d(read_pixels(path)).max(axis=2)
        except UnreadableImage as error:
            raise UnreadableImage(f"its mask {path}: {error}") from error
        if abs(np.log(mask.shape[0] / mask.shape[1] * pixels.shape[1] / pixels.shape[0])) > _ASPECT_TOLERANCE:
            sizes = ["x".join(map(str, each.shape[:2])) for each in (mask, pixels)]
            raise UnreadableImage(f"its mask {path} is {sizes[0]} px, which is not the shape of its {sizes[1]}")
        marked = mask > (_JPEG_NOISE * mask.max() if path.suffix.lower() in (".jpg", ".jpeg") else 0)
        return Region(bounds(marked, pixels.shape), marked) if marked.any() else None


def _mask_of(file: str, lookup: FileLookup) -> str | None:
    stem = posixpath.splitext(file)[0]
    # An absolute path would lead out of the masks' folder, to the image itself.
    name = posixpath.basename(stem) if stem.startswith(("/", "..")) else stem
    for ending in _ENDINGS:
        found = lookup.find(name + ending)
        if len(found) > 1:
            raise UserError(f"The mask of {file} may be {' or '.join(found)} in {lookup.folder}. Keep one.")
        if found:
            return found[0]
    return None
