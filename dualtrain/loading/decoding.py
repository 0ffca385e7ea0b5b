"""From a packed image's bytes to its place on the canvas."""

import io
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import Image

from dualtrain.data.source import ImageSource
from dualtrain.images.bands import by_plane, is_beyond_pillow, unpack_bands
from dualtrain.images.shapes import ImageShapes, UnreadableImage
from dualtrain.loading.cropping import Cropping


@dataclass(frozen=True)
class Canvas:
    """The fixed shape that holds any decoded image of a data set."""

    channels: int
    height: int
    width: int
    bits: int = 8
    views: int = 1
    mask_planes: int = 0

    @classmethod
    def holding(cls, shapes: ImageShapes, cropping: Cropping) -> "Canvas":
        sizes = np.array([cropping.size]) if cropping.fit == "tile" else shapes.image_sizes
        height, width = (-(-sizes // cropping.reductions(sizes)[:, None])).max(axis=0).tolist()
        if cropping.augment.transforms:  # One may turn the image.
            height = width = max(height, width)
        # Multiples of 8 keep the resampling products on a GPU's matrix units.
        height, width = -(-height // 8) * 8, -(-width // 8) * 8
        return cls(shapes.channels, height, width, shapes.bits, shapes.views, shapes.mask_planes * cropping.masks)

    @property
    def image_bytes(self) -> int:
        """The bytes of all views of one sample, and of its mask."""
        return (self.views * self.channels * self.bits // 8 + self.mask_planes) * self.height * self.width


def read_decoded(source: ImageSource, position: int, reduction: int = 1) -> np.ndarray:
    """One stored image as [H, W, C], made `reduction` times smaller."""
    size = source.shapes.sizes[position]
    pixels = np.empty((*-(-size // reduction), source.shapes.channels), f"u{source.shapes.bits // 8}")
    decode_into(pixels, source.read(position), size, reduction)
    return pixels


def decode_into(canvas: np.ndarray, encoded: bytes, size: np.ndarray, reduction: int) -> None:
    """Fill the top left of `canvas` [H, W, C] with the image of `size`, made `reduction` times smaller."""
    height, width = (-(-side // reduction) for side in size.tolist())
    try:
        if encoded.startswith(b"\xff\xd8"):
            pixels = _decode_jpeg(encoded, canvas, (height, width), reduction)
        elif is_beyond_pillow(encoded):
            pixels = unpack_bands(encoded)
            if reduction > 1:
                pixels = by_plane(pixels, lambda plane: plane.reduce(reduction), np.int32).astype(pixels.dtype)
        else:
            pixels = _decode_png(encoded, reduction)
    except (ValueError, OSError, SyntaxError, RuntimeError) as error:
        raise UnreadableImage(str(error)) from error
    if pixels.shape[:2] != (height, width):
        raise UnreadableImage(f"its size differs from the {size[0]}x{size[1]} on record")
    if not np.may_share_memory(pixels, canvas):
        copy_into(canvas, pixels)


def copy_into(canvas: np.ndarray, pixels: np.ndarray) -> None:
    canvas[: len(pixels), : pixels.shape[1]] = pixels if canvas.dtype == pixels.dtype else pixels * np.uint16(257)


def _decode_jpeg(encoded: bytes, canvas: np.ndarray, size: tuple[int, int], reduction: int) -> np.ndarray:
    # simplejpeg holds no lock while it works, so threads scale and the training loop is not held up.
    scale = {"min_height": size[0], "min_width": size[1], "min_factor": reduction} if reduction > 1 else {}
    # An image as wide as the canvas has the canvas's layout, and needs no copy.
    in_place = canvas.dtype == np.uint8 and canvas.flags.c_contiguous and canvas.shape[1] == size[1]
    colours, buffer = "RGB" if canvas.shape[2] == 3 else "GRAY", canvas.reshape(-1) if in_place else None
    return simplejpeg.decode_jpeg(encoded, colours, buffer=buffer, strict=False, **scale)


def _decode_png(encoded: bytes, reduction: int) -> np.ndarray:
    image: Image.Image = Image.open(io.BytesIO(encoded), formats=["PNG"])
    deep = image.mode.startswith("I")
    if reduction > 1:
        image = (image.convert("I") if deep else image).reduce(reduction)
    return np.atleast_3d(np.asarray(image).astype(np.uint16 if deep else np.uint8, copy=False))
