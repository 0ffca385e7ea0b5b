"""Importing this registers the transform `mirrored`."""

import dualtrain


@dualtrain.register("transform")
def mirrored(image, rng):
    return image[:, ::-1]
