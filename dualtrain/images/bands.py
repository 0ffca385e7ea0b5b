"""From a file's numbers to levels of 8 or 16 bits in any number of channels, and to the bytes that a shard stores."""

import io
from collections.abc import Callable

import imagecodecs
import numpy as np
from PIL import Image

from dualtrain.images.codecs import PackedImage, fitted_shape
from dualtrain.images.dropped import Dropped
from dualtrain.images.formats import ARRAY_START
from dualtrain.images.instruments import Bands
from dualtrain.images.levels import Levels
from dualtrain.images.npy import read_array_header
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import Shape, UnreadableImage

_WHITE = 65535


def is_levels(values: np.ndarray) -> bool:
    """Whether they are stored as they are, unless a range is given."""
    return values.dtype in (np.uint8, np.uint16)


def chosen_channels(stack: np.ndarray, bands: Bands) -> np.ndarray:
    count = stack.shape[3]
    if bands.chosen:
        if max(bands.chosen) > count:
            raise UnreadableImage(f"it has {count} channel(s), and --channels names number {max(bands.chosen)}")
        return stack[..., np.subtract(bands.chosen, 1)]
    if (count, bands.count) == (1, 3):  # A grey photo among others.
        return stack.repeat(3, 3)
    if (count, bands.count, bands.alpha) == (2, 4, "channel"):
        return stack[..., [0, 0, 0, 1]]
    if bands.count not in (None, count):
        raise UnreadableImage(f"it has {count} channel(s), and the other images have {bands.count}")
    return stack


def as_levels(stack: np.ndarray, bands: Bands, dropped: set[Dropped]) -> np.ndarray:
    """uint8 or uint16 [frames, height, width, channels]."""
    values = chosen_channels(stack, bands)
    if values.shape[3] < stack.shape[3]:
        dropped.add("channels")
    if not (bands.range or bands.windows):
        if not is_levels(values):
            raise UnreadableImage(
                f"its {values.dtype} pixels have no fixed range, and no --range was given or measured"
            )
        return values
    # DICOM's linear window.
    ends = [(centre - width / 2, centre + width / 2 - 1) for centre, width in bands.windows] or bands.range
    lows, highs = np.array(ends, np.float64).T
    values = values.repeat(len(ends), 3) if bands.windows else values
    lows, highs = (np.resize(each, values.shape[3]) for each in (lows, highs))
    levels = np.empty(values.shape, np.uint16)
    for frame, out in zip(values, levels, strict=True):
        shares = (frame - lows) / (highs - lows)
        if bands.range and ((shares < 0) | (shares > 1 + 1e-9)).any():
            dropped.add("range")
        out[:] = (np.nan_to_num(shares).clip(0, 1) * _WHITE).round()
    return levels


def by_plane(image: np.ndarray, change: Callable[[Image.Image], Image.Image], deep: type) -> np.ndarray:
    """Pillow's work on each channel alone, since it would take a fourth for transparency. 16 bits go through `deep`."""
    planes = np.moveaxis(image if image.dtype == np.uint8 else image.astype(deep), 2, 0)
    return np.stack([np.asarray(change(Image.fromarray(np.ascontiguousarray(each)))) for each in planes], 2)


def pack_bands(image: np.ndarray, packing: Packing) -> PackedImage:
    """A frame of `as_levels`, or a part of one, fitted as any image is."""
    height, width, channels = image.shape
    shape = fitted_shape(Shape(height, width, channels, 8 * image.itemsize), packing)
    if (shape.height, shape.width) != (height, width):
        size = shape.width, shape.height
        fitted = by_plane(image, lambda plane: plane.resize(size, Image.Resampling.BICUBIC), np.float32)
        image = fitted if image.itemsize == 1 else fitted.clip(0, _WHITE).round().astype(np.uint16)
    if shape.bits < 8 * image.itemsize:
        image = (image / np.float32(257)).round().astype(np.uint8)
    image = np.ascontiguousarray(image)
    if packing.format == "png":
        return PackedImage(bytes(imagecodecs.png_encode(image, level=3)), "png", shape, Levels.of(image))
    return PackedImage(array_bytes(image), "npy", shape, Levels.of(image))


def array_bytes(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def is_beyond_pillow(encoded: bytes) -> bool:
    """Whether a stored image is an array, or a PNG with an alpha channel or colours of 16 bits."""
    return encoded.startswith(ARRAY_START) or (
        encoded[1:4] == b"PNG" and encoded[24:26] not in (b"\x08\0", b"\x08\2", b"\x10\0")
    )


def unpack_bands(encoded: bytes) -> np.ndarray:
    """[height, width, channels]. An array's pixels are not copied."""
    if not encoded.startswith(ARRAY_START):
        return np.atleast_3d(imagecodecs.png_decode(encoded))
    shape, dtype = read_array_header(file := io.BytesIO(encoded))
    return np.frombuffer(encoded, dtype, offset=file.tell()).reshape(shape)
