"""`data.fit: tile`: where a training tile lies, and how many an epoch takes."""

import numpy as np

from dualtrain.data.masks import Masks
from dualtrain.data.randomness import Stream, uniform
from dualtrain.images.rasters import Rectangle
from dualtrain.recipe.schema import Recipe

_SHARE_ON_A_CLASS = 1 / 3
"""Of the tiles, which lie round a marked pixel. Each of the image's classes is picked equally often, however rare."""


def random_corner(masks: Masks, sample: int, size: tuple[int, int], seed: int, step: int, position: int) -> np.ndarray:
    """The top and left of the tile at this position of a step's batch."""
    kind, of_class, of_pixel, *place = uniform(Stream.TILES, seed, step, position, np.arange(5))
    pixel = masks.marked_pixel(sample, of_class, of_pixel) if kind < _SHARE_ON_A_CLASS else None
    if pixel is None:  # From its centre, so that the image's edges are seen about as often as its middle.
        corner = np.multiply(place, masks.sizes[sample]) - np.divide(size, 2)
    else:
        corner = pixel - (0.25 + np.divide(place, 2)) * size
    return corner.astype(int).clip(0, np.maximum(masks.sizes[sample] - size, 0))


def tile_at(corner: np.ndarray, size: tuple[int, int], image_size: np.ndarray) -> Rectangle:
    """It is cut short where the image is smaller."""
    return Rectangle(*corner.tolist(), *np.minimum(size, image_size - corner).tolist())


def tile_counts(sizes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """How many tiles of each image cover about as many pixels as it has."""
    return np.maximum(1, np.round(np.maximum(sizes / size, 1).prod(1))).astype(int)


def epoch_rows(recipe: Recipe, masks: Masks | None, training: np.ndarray) -> np.ndarray:
    """An epoch, as places among the `training` samples: each once, or once for each of its tiles in the last stage."""
    rows = np.arange(len(training))
    if recipe.data.fit != "tile" or masks is None:
        return rows
    return np.repeat(rows, tile_counts(masks.sizes[training], recipe.stage_recipes()[-1].train.image_size))
