"""The eight ways in which EXIF and TIFF say that an image is stored."""

import numpy as np
from PIL import Image

TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)
TAG = 0x0112


def upright_array(frames: np.ndarray, orientation: int) -> np.ndarray:
    """[frames, height, width, channels]"""
    frames = frames.swapaxes(1, 2) if orientation in SIDEWAYS else frames
    return frames[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def orientation_of(image: Image.Image) -> int:
    try:
        # The base method reads the header only; PNG's override would decode every pixel first.
        value = Image.Image.getexif(image).get(TAG)
    except Exception:  # Viewers show an image with damaged EXIF as it is stored.
        return 1
    return value if value in TO_UPRIGHT else 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TO_UPRIGHT[orientation]) if orientation in TO_UPRIGHT else image
