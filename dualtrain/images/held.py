"""A PIL image or an array, as the lossless file that would hold it. So it takes the same steps as any other."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image

from dualtrain.errors import UserError
from dualtrain.images.bands import array_bytes
from dualtrain.images.files import File

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


@dataclass(frozen=True)
class HeldFile:
    name: str
    data: bytes

    def __str__(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        return self.data

    def open(self, mode: Any) -> IO[Any]:
        return io.BytesIO(self.data)

    def stat(self) -> os.stat_result:
        return os.stat_result((0, 0, 0, 0, 0, 0, len(self.data), 0, 0, 0))


def as_file(image: object, name: str, any_array: bool = False) -> File:
    """`any_array` is for a run whose channels are data, or that takes frames."""
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, bytes):
        return HeldFile(name, image)
    if isinstance(image, Image.Image):
        return _of_pillow(image, name, any_array)
    if not isinstance(image, np.ndarray):
        raise UserError(f"{name} is a {type(image).__name__}: give a path, a PIL image or a NumPy array.")
    if any_array:
        return HeldFile(name, array_bytes(image))
    channels = image.shape[2] if image.ndim == 3 else 1
    depths = {1: (np.uint8, np.uint16), 3: (np.uint8, np.uint16), 4: (np.uint8,)}
    if image.ndim not in (2, 3) or not image.size or image.dtype not in depths.get(channels, ()):
        raise UserError(
            f"{name} is {image.dtype} {list(image.shape)}: give the pixels as they are stored, unscaled, as uint8 or "
            "uint16 [height, width] or [height, width, 3]."
        )
    plain = imagecodecs.png_encode(np.ascontiguousarray(image), level=0, filter=imagecodecs.PNG.FILTER.NONE)
    return HeldFile(name, bytes(plain))


def _of_pillow(image: Image.Image, name: str, any_array: bool) -> File:
    """One that has only been opened is its file, which is decoded as `predict` decodes it."""
    path, untouched = getattr(image, "filename", ""), getattr(image, "tile", None) and not image.tell()
    if path and untouched and not getattr(image, "decoderconfig", ()) and os.path.isfile(path):
        return Path(os.fsdecode(path))
    if untouched and image.format != "JPEG" and isinstance(source := getattr(image, "fp", None), io.BytesIO):
        return HeldFile(name, source.getvalue())  # Pillow would give one frame, and 8 bits of each colour.
    if image.mode == "F" and any_array:
        return HeldFile(name, array_bytes(np.asarray(image)))
    if image.mode == "F":
        raise UserError(f"{name} has floating-point pixels, which have no fixed range: give it with 8 or 16 bits.")
    if image.mode.startswith("I") and image.mode not in _PNG_MODES:
        levels = np.asarray(image)
        return as_file(
            levels.astype(np.uint16) if 0 <= levels.min() <= levels.max() < 2**16 else levels, name, any_array
        )
    plain = image if image.mode in _PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")
    plain.save(file := io.BytesIO(), "PNG", compress_level=0, exif=image.getexif(), icc_profile=None)
    return HeldFile(name, file.getvalue())
