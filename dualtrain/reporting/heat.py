"""A heat map on a picture."""

import numpy as np
from PIL import Image


def laid_over(heat: np.ndarray, window: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Carry a map from the model's input to an image of `size`.

    `window` is the input's top, left, height and width, as shares of the image.
    """
    (top, left, height, width), (rows, columns) = window, heat.shape
    extent = (-left / width * columns, -top / height * rows, (1 - left) / width * columns, (1 - top) / height * rows)
    return np.asarray(
        Image.fromarray(heat).transform(size[::-1], Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)
    )


def coloured(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """`heat` goes from 0 to 1. Where it is 0, the picture stays as it is."""
    from matplotlib import colormaps

    levels = np.asarray(Image.fromarray(heat.astype(np.float32)).resize(picture.size, Image.Resampling.BILINEAR))
    colours = Image.fromarray(colormaps["autumn"](levels, bytes=True)[..., :3])
    return Image.composite(colours, picture.convert("RGB"), Image.fromarray((levels.clip(0, 1) * 170).astype(np.uint8)))
