"""Which of a sample's images a pass takes, where it has more. They keep their order, and -1 fills a row."""

import numpy as np

from dualtrain.data.image_cells import IMAGE_LABEL
from dualtrain.data.randomness import Stream, random_bits
from dualtrain.images.shapes import ImageShapes


def picked(lengths: np.ndarray, count: int, pick: str, place: tuple[int, int, np.ndarray] | None) -> np.ndarray:
    """[samples, count]. `place` is as in `Request`. Without it, as in validation, a random pick is an even one."""
    views = chunk(lengths, count, 0)
    for row in np.flatnonzero(lengths > count) if pick != "first" else ():
        if pick == "random" and place is not None:
            keys = random_bits(Stream.BAG, place[0], place[1], place[2][row], np.arange(lengths[row]))
            views[row] = np.sort(np.argsort(keys)[:count])
        else:
            views[row] = (2 * np.arange(count) + 1) * lengths[row] // (2 * count)
    return views


def chunk(lengths: np.ndarray, count: int, number: int) -> np.ndarray:
    views = number * count + np.arange(count)
    return np.where(views < lengths[:, None], views, -1)


def targets_of(targets: dict[str, np.ndarray], views: np.ndarray) -> dict[str, np.ndarray]:
    """The targets, with the labels of only these views in place of those of all."""
    if IMAGE_LABEL not in targets:
        return targets
    labels = np.take_along_axis(targets[IMAGE_LABEL], views[..., None], 1)
    return targets | {IMAGE_LABEL: np.where(views[..., None] >= 0, labels, np.nan)}


def positions(shapes: ImageShapes, samples: np.ndarray, views: np.ndarray | None) -> np.ndarray:
    """`Batch.positions` of these samples' `views`, or with None of all that they have."""
    if views is None:
        views = np.tile(np.arange(shapes.views), (len(samples), 1))
    if shapes.tile_grid is not None:
        return shapes.tile_grid[samples[:, None], views]
    lengths = shapes.lengths(samples)[:, None]
    return np.stack([views, lengths - 1 - views], 2)
