"""An albumentations pipeline, for `augment.transforms: [pipeline]`. It needs `pip install albumentations`."""

import albumentations as A
import numpy as np

import dualtrain

# For images of 8 bits. Without Normalize and ToTensor. Resizing, crops and flips cost nothing as keys of `augment`.
PIPELINE = A.Compose(
    [
        A.OneOf([A.MotionBlur(blur_limit=5), A.MedianBlur(blur_limit=5)], p=0.3),
        A.CLAHE(p=0.3),
        A.ImageCompression(quality_range=(50, 95), p=0.3),
    ]
)


@dualtrain.register("transform")
def pipeline(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    PIPELINE.set_random_seed(int(rng.integers(2**32)))
    return PIPELINE(image=image)["image"]
