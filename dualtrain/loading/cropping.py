"""Which window of an image the model sees. Drawn on the host; `resample` cuts it out on the device."""

from dataclasses import dataclass

import numpy as np

from dualtrain.data.randomness import Stream, uniform
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.schema import Fit, Recipe

_MAX_LOG_ASPECT = np.log(4 / 3)


@dataclass(frozen=True)
class Cropping:
    size: tuple[int, int]
    fit: Fit
    augment: Augment
    masks: bool = False
    """Whether each training image comes with its mask."""

    @classmethod
    def of(cls, recipe: Recipe) -> "Cropping":
        return cls(recipe.train.image_size, recipe.data.fit, recipe.augment, recipe.task.takes_masks)

    def reductions(self, sizes: np.ndarray) -> np.ndarray:
        """The factor (1, 2, 4 or 8) by which each image can shrink while decoding, with no crop needing enlarging.

        This keeps the canvas near the input's size when some images are far larger.
        """
        spare = (self._extents(sizes) / self.size).min(axis=-1) * np.sqrt(self.augment.crop_scale[0])
        return 2 ** np.log2(spare.clip(1, 8)).astype(np.int32)

    def centred(self, sizes: np.ndarray) -> np.ndarray:
        """The windows for validation and prediction."""
        extents = self._extents(sizes)
        return np.concatenate([(sizes - extents) / 2 * (self.fit != "tile"), extents], axis=-1)

    def augmented(self, sizes: np.ndarray, seed: int, step: int, positions: np.ndarray) -> np.ndarray:
        """The windows for training, each a function of its position in the global batch."""
        if sizes.ndim == 3:
            slots = (positions[:, None] * sizes.shape[1] + np.arange(sizes.shape[1])).ravel()
            return self.augmented(sizes.reshape(-1, 2), seed, step, slots).reshape(len(sizes), -1, 4)
        sizes = self.held(sizes)
        area, aspect, place = (
            uniform(Stream.AUGMENT, seed, step, purpose, positions[:, None], np.arange(2)) for purpose in range(3)
        )
        starts, extents = np.hsplit(self.centred(sizes), 2)
        low, high = self.augment.crop_scale
        if low < 1:
            share = low + (high - low) * area[:, :1]
            skew = (2 * aspect[:, :1] - 1) * np.minimum(_MAX_LOG_ASPECT, -np.log(share))
            extents = extents * np.sqrt(share) * np.exp(skew * [0.5, -0.5])
            starts = (sizes - extents) * np.where(extents < sizes, place, 0.5)
        flipped = self.flips(seed, step, positions)
        return np.hstack([starts + flipped * extents, np.where(flipped, -extents, extents)])

    def flips(self, seed: int, step: int, positions: np.ndarray) -> np.ndarray:
        """[positions, 2]: whether each is turned upside down, and whether it is mirrored."""
        axes = [self.augment.flip in (axis, "both") for axis in ("vertical", "horizontal")]
        return (uniform(Stream.AUGMENT, seed, step, 3, positions[:, None], np.arange(2)) < 0.5) & axes

    def held(self, sizes: np.ndarray) -> np.ndarray:
        """How much of each image is read: a tile, or all of it."""
        return np.minimum(sizes, self.size) if self.fit == "tile" else sizes

    def _extents(self, sizes: np.ndarray) -> np.ndarray:
        if self.fit == "tile":
            return np.zeros(sizes.shape) + self.size
        if self.fit == "stretch":
            return sizes.astype(np.float64)
        zoom = sizes / self.size
        return (zoom.max(axis=-1) if self.fit == "pad" else zoom.min(axis=-1))[..., None] * self.size
