"""A batch that needs no data, for trying and timing a step."""

import numpy as np

from dualtrain.loading.batch import Batch


def with_noise(batch: Batch) -> Batch:
    """Fill a blank batch with random pixels, since hardware is quicker on zeros than on real images."""
    random = np.random.default_rng(0)
    for image in batch.pixels.numpy():
        image[...] = random.integers(0, 256, image.shape, np.uint8)
    batch.sizes.numpy()[:] = batch.windows.numpy()[..., 2:] = 1 if batch.holds_features else batch.pixels.shape[3:]
    batch.weights.fill_(1)
    return batch
