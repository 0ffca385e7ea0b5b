"""Regions that a folder of mask files gives."""

import os
import posixpath
from pathlib import Path

import numpy as np

from dualtrain.errors import UserError
from dualtrain.images.codecs import read_pixels
from dualtrain.images.formats import EXTENSIONS
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.lookup import FileLookup
from dualtrain.packing.regions.maps import Region, bounds
from dualtrain.packing.samples import Samples

_ENDINGS = ("", "_mask", "-mask", "_segmentation")
_JPEG_NOISE = 0.125
_ASPECT_TOLERANCE = 0.02


class Masks:
    """Whatever is neither black nor transparent marks the region. An image without a mask has none."""

    def __init__(self, samples: Samples, folder: Path) -> None:
        lookup = FileLookup(folder)
        self._folder, self._files = folder, [_mask_of(file, samples.folder, lookup) for file in samples.files]
        if not any(self._files):
            raise UserError(
                f"{folder} holds no mask named like an image, such as {_mask_name(samples.files[0])}.png. "
                "Give the masks' folder with --roi-masks."
            )

    def __call__(self, index: int, pixels: np.ndarray) -> Region | None:
        if (file := self._files[index]) is None:
            return None
        path = self._folder / file
        try:
            mask = np.atleast_3d(read_pixels(path, backdrop="black")).max(axis=2)
        except UnreadableImage as error:
            raise UnreadableImage(f"its mask {path}: {error}") from error
        if abs(np.log(mask.shape[0] / mask.shape[1] * pixels.shape[1] / pixels.shape[0])) > _ASPECT_TOLERANCE:
            sizes = ["x".join(map(str, each.shape[:2])) for each in (mask, pixels)]
            raise UnreadableImage(f"its mask {path} is {sizes[0]} px, which is not the shape of its {sizes[1]}")
        marked = mask > (_JPEG_NOISE * mask.max() if path.suffix.lower() in (".jpg", ".jpeg") else 0)
        return Region(bounds(marked, pixels.shape), marked) if marked.any() else None


def _mask_name(file: str) -> str:
    # The last number of a DICOM's UID is no extension.
    stem = posixpath.splitext(file)[0] if file.lower().endswith(EXTENSIONS) else file
    # An absolute path would lead out of the masks' folder.
    return posixpath.basename(stem) if stem.startswith(("/", "..")) else stem


def _mask_of(file: str, images: Path, lookup: FileLookup) -> str | None:
    name, image = _mask_name(file), os.path.realpath(images / file)
    for ending in _ENDINGS:
        # Masks may lie among the images.
        found = [each for each in lookup.find(name + ending) if os.path.realpath(lookup.folder / each) != image]
        if len(found) > 1:
            raise UserError(f"The mask of {file} may be {' or '.join(found)} in {lookup.folder}. Keep one.")
        if found:
            return found[0]
    return None
