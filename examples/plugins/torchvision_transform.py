"""torchvision's v2 transforms, for `augment.transforms: [{name: perspective, args: {chance: 0.3}}]`."""

import numpy as np
import torch
from torchvision.transforms import v2

import dualtrain


@dualtrain.register("transform")
def perspective(image: np.ndarray, rng: np.random.Generator, chance: float = 0.5) -> np.ndarray:
    """They draw from torch's own generator, which dualtrain has seeded for this image."""
    transform = v2.Compose([v2.RandomPerspective(0.2, p=chance), v2.RandomGrayscale(0.1)])
    return transform(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()
