"""`Geometry`: moving a target as its image was cropped, flipped, turned and warped, and moving a prediction back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dualtrain.backends.protocol import Traits
from dualtrain.errors import UserError
from dualtrain.loading import draws as columns
from dualtrain.loading.batch import MASK, Batch
from dualtrain.recipe.augment import Augment
from dualtrain.transforms.augment import is_affine, moved
from dualtrain.transforms.resample import resample

_TRIED_SHIFTS = 33


@dataclass(frozen=True)
class Geometry:
    """The geometric transforms of one batch, from each stored image to the model's input of `size`.

    Points are [N, points, 2] of x and y: in shares of an image's width and height, or in the input's pixels.
    """

    batch: Batch
    size: tuple[int, int]
    augment: Augment
    traits: Traits
    flip: tuple[int, ...] = ()
    """The input's axes, 2 or 3, that test-time augmentation has mirrored."""

    def mask_shares(self, values: int) -> Tensor:
        """The batch's `MASK` as [N, planes, values, *size]: each pixel's share of each value. Padding has none."""
        self._check()
        mask = self.batch.targets[MASK]
        marks = mask[:, :, None] == torch.arange(values, device=mask.device).to(mask.dtype)[:, None, None]
        planes = self.batch._replace(pixels=(marks.flatten(1, 2).to(torch.uint8) * 255)[:, None])
        shares = resample(planes, self.size, self.traits.resample_dtype, self.traits.sparse_resampling)
        return moved(shares, self.batch.draws[:, 0], self.augment, self.traits.lazy).unflatten(1, (-1, values))

    def points(self, shares: Tensor) -> Tensor:
        """From shares of each image to the input's pixels."""
        (starts, extents), draws, (height, width) = self._windows(), self.batch.draws[:, :1], self.size
        x, y = ((shares - starts) / extents - 0.5).unbind(2)
        if self.augment.quarter_turns:
            turns = draws[..., columns.TURNS]
            odd, sign = (turns == 1) | (turns == 3), 1 - 2 * (turns >= 2).float()
            y, x = torch.where(odd, -x, y) * sign, torch.where(odd, y, x) * sign
        y, x = y * height, x * width
        if is_affine(self.augment):  # The draws map an output's pixel to the input's, so this is their inverse.
            a, b, down, c, d, right = draws[..., columns.AFFINE].unbind(2)
            y, x, determinant = y - down, x - right, a * d - b * c
            y, x = (d * y - b * x) / determinant, (a * x - c * y) / determinant
        y, x = y + height / 2, x + width / 2
        if self.augment.elastic:
            y = self._undistorted(y, x, 0)
            x = self._undistorted(x, y, 1)
        return torch.stack([x, y], 2)

    def boxes(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The upright boxes round these [N, boxes, 4] in the input, and how much of each is still in view."""
        starts, extents = self._windows()
        first, last = torch.minimum(starts, starts + extents), torch.maximum(starts, starts + extents)
        low, high = (each.clamp(0, 1).maximum(first).minimum(last) for each in shares.chunk(2, 2))
        in_window = _area(high - low) / _area(shares[..., 2:] - shares[..., :2]).clamp(min=1e-12)
        xs, ys = torch.stack([low, (low + high) / 2, high]).unbind(3)
        outline = torch.stack([torch.stack([x, y], 2) for x in xs for y in ys], 2)
        outline = self.points(outline.flatten(1, 2)).view(outline.shape)
        low, high = outline.amin(2), outline.amax(2)
        kept = self._clipped(low), self._clipped(high)
        return torch.cat(kept, 2), in_window * _area(kept[1] - kept[0]) / _area(high - low).clamp(min=1e-12)

    def in_window(self, shares: Tensor) -> Tensor:
        """Whether the crop holds each point."""
        starts, extents = self._windows()
        return (((shares - starts) / extents - 0.5).abs() <= 0.5 + 1e-6).all(2)

    def in_view(self, points: Tensor) -> Tensor:
        return ((self._clipped(points) - points).abs() < 1e-2).all(2)

    @property
    def is_mirrored(self) -> Tensor:
        """[N]. Mirroring both axes is a turn."""
        extents = self.batch.windows[:, 0, 2:]
        return extents[:, 0] * extents[:, 1] * (-1) ** len(self.flip) < 0

    def restored(self, points: Tensor) -> Tensor:
        """Undo `points` for an input that is not augmented, except by `flip`."""
        starts, extents = self._windows()
        x, y = (each / side for each, side in zip(points.unbind(2), self.size[::-1], strict=True))
        return starts + extents * torch.stack([1 - x if 3 in self.flip else x, 1 - y if 2 in self.flip else y], 2)

    def _clipped(self, points: Tensor) -> Tensor:
        return torch.stack([points[..., 0].clamp(0, self.size[1]), points[..., 1].clamp(0, self.size[0])], 2)

    def _undistorted(self, places: Tensor, across: Tensor, axis: int) -> Tensor:
        """Where `photometric.distorted` takes these places along one axis.

        Its field says where each pixel comes from, so the opposite is searched for, among ever finer shifts.
        """
        side, reach = self.size[axis], self.augment.elastic_shift * self.size[axis]
        heights = self.batch.draws[:, 0, columns.ELASTIC].view(-1, 2, columns.WAVES, columns.WAVES)[:, axis]
        heights = heights.transpose(1, 2) if axis else heights
        waves = (_sines(across, self.size[1 - axis])[:, :, None] * heights[:, None]).sum(3)
        offsets, found = torch.arange(_TRIED_SHIFTS, device=places.device) / (_TRIED_SHIFTS // 2) - 1, places
        for span in (reach, reach / (_TRIED_SHIFTS // 2)):
            tried = found[..., None] + span * offsets
            shifts = (_sines(tried, side) * waves[:, :, None]).sum(3).clamp(-reach, reach)
            found = tried.gather(2, (tried + shifts - places[..., None]).abs().argmin(2, keepdim=True))[..., 0]
        return found

    def _windows(self) -> tuple[Tensor, Tensor]:
        """[N, 1, 2] each: a window's left and top, and its width and height, as shares of its image."""
        self._check()
        sizes, windows = self.batch.sizes[:, :1].clamp(min=1), self.batch.windows[:, :1]  # An unreadable one's are 0.
        extents = torch.where(windows[..., 2:] == 0, 1, windows[..., 2:])
        return (windows[..., :2] / sizes).flip(2), (extents / sizes).flip(2)

    def _check(self) -> None:
        if self.batch.sizes.shape[1] > 1:
            raise UserError("Masks, boxes and points need one image for each sample. Remove data.views.")
        if key := next((key for key in ("transforms", "cutmix") if getattr(self.augment, key)), None):
            raise UserError(f"augment.{key} would not move the masks, boxes or points with their image. Remove it.")


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _sines(places: Tensor, side: int) -> Tensor:
    waves = torch.arange(columns.WAVES, device=places.device) + 1
    return (waves * (places[..., None] - 0.5).clamp(0, side - 1) * (math.pi / max(1, side - 1))).sin()
