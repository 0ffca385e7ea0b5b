"""A batch that needs no data, for trying and timing a step."""

import numpy as np

from dualtrain.data.batch import Batch
from dualtrain.data.decoding import Canvas
from dualtrain.data.loader import Allocate, empty_batch


def noise_batch(canvas: Canvas, count: int, allocate: Allocate) -> Batch:
    """Random pixels, since hardware is quicker on zeros than on real images."""
    batch = empty_batch(canvas, count, allocate)
    random = np.random.default_rng(0)
    for image in batch.pixels.numpy():
        image[...] = random.integers(0, 256, image.shape, np.uint8)
    batch.sizes.numpy()[:] = batch.windows.numpy()[..., 2:] = canvas.height, canvas.width
    batch.weights.fill_(1)
    return batch
