"""A mask drawn over its image."""

import numpy as np
from PIL import Image, ImageColor

from dualtrain.images.masks import BACKGROUND, IGNORE, Masking, resized_mask

_COLOURS = ("lime", "magenta", "cyan", "yellow", "red", "blue", "orange", "white", "purple", "teal")
_OPACITY = 0.55


def with_mask(picture: Image.Image, mask: np.ndarray, masking: Masking) -> Image.Image:
    """`mask` covers the whole picture, at any resolution. Each class but the background gets a colour."""
    pixels = np.asarray(picture.convert("RGB")).astype(np.float32)
    planes = zip(masking.classes, masking.of_each_class(resized_mask(mask, pixels.shape[:2])), strict=True)
    for number, plane in enumerate(plane for name, plane in planes if name != BACKGROUND):
        pixels[plane] += _OPACITY * (ImageColor.getrgb(_COLOURS[number % len(_COLOURS)]) - pixels[plane])
    return Image.fromarray(pixels.round().astype(np.uint8))


def squared(mask: np.ndarray) -> np.ndarray:
    """Pad a mask as its image is padded for a square picture."""
    spare = max(mask.shape[1:]) - np.array(mask.shape[1:])
    return np.pad(mask, [(0, 0), *zip(spare // 2, spare - spare // 2, strict=True)], constant_values=IGNORE)
