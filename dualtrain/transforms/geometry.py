"""`Geometry`: moving a target as its image was cropped, flipped, turned and warped."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dualtrain.backends.protocol import Traits
from dualtrain.errors import UserError
from dualtrain.loading import draws as columns
from dualtrain.loading.batch import MASK, Batch
from dualtrain.recipe.augment import Augment
from dualtrain.transforms.augment import is_affine, moved
from dualtrain.transforms.resample import interpolation, resample


@dataclass(frozen=True)
class Geometry:
    """The geometric transforms of one batch, from each stored image to the model's input of `size`."""

    batch: Batch
    size: tuple[int, int]
    augment: Augment
    traits: Traits

    def masks(self, masks: Tensor) -> Tensor:
        """From [N, C, H, W], which covers each whole image at any resolution, to [N, C, *size]. Padding is 0."""
        starts, extents = self._windows()
        for axis in (1, 0):
            side = masks.shape[3]
            start, extent = starts[:, axis] * side, extents[:, axis] * side
            weights = interpolation(start, extent, torch.full_like(start, side), self.size[axis], side)
            masks = weights[:, None] @ masks.transpose(2, 3)
        return moved(masks, self.batch.draws[:, 0], self.augment, self.traits.lazy)

    def mask_shares(self, values: int) -> Tensor:
        """The batch's `MASK` as [N, planes, values, *size]: each pixel's share of each value. Padding has none."""
        mask = self.batch.targets[MASK]
        marks = mask[:, :, None] == torch.arange(values, device=mask.device).to(mask.dtype)[:, None, None]
        planes = self.batch._replace(pixels=(marks.flatten(1, 2).to(torch.uint8) * 255)[:, None])
        shares = resample(planes, self.size, self.traits.resample_dtype, self.traits.sparse_resampling)
        return moved(shares, self.batch.draws[:, 0], self.augment, self.traits.lazy).unflatten(1, (-1, values))

    def points(self, points: Tensor) -> Tensor:
        """Move [N, points, 2] of x and y, from shares of each image's width and height to shares of the input's."""
        if self.augment.elastic:
            raise UserError("augment.elastic can't move points. Remove it.")
        (starts, extents), draws = self._windows(), self.batch.draws[:, :1]
        y, x = ((points[..., 1 - axis] - starts[:, axis, None]) / extents[:, axis, None] - 0.5 for axis in (0, 1))
        if self.augment.quarter_turns:
            turns = draws[..., columns.TURNS]
            odd, sign = (turns == 1) | (turns == 3), 1 - 2 * (turns >= 2).float()
            y, x = torch.where(odd, -x, y) * sign, torch.where(odd, y, x) * sign
        if is_affine(self.augment):  # The draws map an output's pixel to the input's, so this is their inverse.
            (height, width), (a, b, down, c, d, right) = self.size, draws[..., columns.AFFINE].unbind(2)
            y, x, determinant = y * height - down, x * width - right, a * d - b * c
            y, x = (d * y - b * x) / determinant / height, (a * x - c * y) / determinant / width
        return torch.stack([x, y], 2) + 0.5

    def _windows(self) -> tuple[Tensor, Tensor]:
        """Each window's top and left, and its height and width, as shares of its image."""
        if self.batch.sizes.shape[1] > 1 or self.augment.transforms:
            raise UserError("A target that moves with its image needs one image a sample, and no augment.transforms.")
        sizes = self.batch.sizes[:, 0].clamp(min=1)  # An unreadable image has the size 0.
        return self.batch.windows[:, 0, :2] / sizes, self.batch.windows[:, 0, 2:] / sizes
