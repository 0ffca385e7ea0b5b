"""JPEGs and AVIFs of more than 8 bits, which Pillow refuses or cuts. Their levels are spread over 16 bits."""

import struct

import imagecodecs
import numpy as np
from PIL import Image

from dualtrain.images.formats import check_pixel_limit, is_lossless_jpeg, jpeg_frame
from dualtrain.images.header import Header

_FRAME = struct.Struct(">3xBHHB")


def deep_jpeg_header(data: bytes) -> Header | None:
    """Describe a JPEG of more than 8 bits. None for any other file."""
    if len(frame := jpeg_frame(data)) < _FRAME.size:
        return None
    bits, _, _, channels = _FRAME.unpack(frame)
    is_deep = 8 < bits <= 16 and channels in (1, 3)
    return Header(channels, bits=16, is_lossy=not is_lossless_jpeg(data)) if is_deep else None


def read_deep_jpeg(data: bytes) -> np.ndarray:
    """Decode it to uint16 [height, width, channels]."""
    bits, height, width, _ = _FRAME.unpack(jpeg_frame(data))
    check_pixel_limit(height, width)
    if data.rfind(b"\xff\xd9") <= data.rfind(b"\xff\xda"):  # libjpeg would fill the rest with grey.
        raise ValueError("it has no end")
    return _spread(np.atleast_3d(imagecodecs.jpeg8_decode(data)), bits)


def avif_bits(data: bytes) -> int:
    """Read the depth from the configuration of its codec."""
    _, _, configuration = data.partition(b"av1C")
    flags = int.from_bytes(configuration[2:3], "big")
    return 8 if not flags & 0x40 else 12 if flags & 0x20 else 10


def read_deep_avif(image: Image.Image, data: bytes) -> np.ndarray:
    """Decode it to uint16 [frames, height, width, channels]. `image` is the same file, as Pillow opened it."""
    values = imagecodecs.avif_decode(data)
    values = values.reshape(getattr(image, "n_frames", 1), image.height, image.width, -1)
    values = values[..., [0, 0, 0, 1]] if values.shape[3] == 2 else values
    return _spread(values, 8 if values.itemsize == 1 else avif_bits(data))


def _spread(values: np.ndarray, bits: int) -> np.ndarray:
    return (values * np.float32(65535 / (2**bits - 1))).round().clip(0, 65535).astype(np.uint16)
