"""Bilinear sampling under an affine map, without looking up single pixels, which a TPU does very slowly.

Two shears by whole pixels straighten the map: one moves each column up or down, the other each row sideways. After
them, the four pixels that an output needs lie in a small window whose row depends only on the output's row, and whose
column only on its column. So whole rows can be fetched. Each pixel's weight follows from where it came from.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.loading import policies


@dataclass(frozen=True)
class _Slopes:
    """The steepest shears that a recipe's maps need."""

    down: float
    sideways: float
    transposes: bool
    """Beyond 45 degrees, a map is gentler from the transposed image."""


@cache
def _steepest(rotate: float, shear: float, policy: bool) -> _Slopes:
    rotate += policy * policies.DEGREES
    angle, slope = (
        np.radians(np.linspace(-rotate, rotate, 1441))[:, None, None, None],
        np.tan(np.radians(np.linspace(-shear, shear, 13 if policy else 91)))[:, None, None],
    )
    a, b = np.cos(angle) + 0 * slope, -np.sin(angle) + 0 * slope
    d, e = np.sin(angle) + slope * a, a + slope * b
    if policy:
        slopes = np.linspace(-policies.SLOPE, policies.SLOPE, 5)
        a, d = a + b * slopes[:, None], d + e * slopes[:, None]
        a, b, d, e = np.broadcast_arrays(a, b + a * slopes, d, e + d * slopes)
    swapped = np.abs(b) > np.abs(e)
    (a, d), (b, e) = np.where(swapped, [d, a], [a, d]), np.where(swapped, [e, b], [b, e])
    down, sideways = np.abs(b / e).max(), np.abs(d * e / (a * e - b * d)).max()
    margin = (
        1.05 if policy else 1.02 if swapped.any() else 1.001
    )  # The steepest map may lie between two that were tried.
    return _Slopes(float(down * margin), float(sideways * margin), bool(swapped.any()))


def warped_by_shears(images: Tensor, matrix: Tensor, rotate: float, shear: float, policy: bool = False) -> Tensor:
    """Sample the images under an affine map, as `grid_sample` does.

    `matrix` is [N, 6], as `draws.AFFINE` for the degrees `rotate` and `shear`, and a `policy`.
    """
    limits, (height, width) = _steepest(rotate, shear, policy), images.shape[2:]
    a, b, c, d, e, f = matrix[..., None, None].unbind(1)
    # From here on, the source's pixels are counted from a whole one near its middle.
    middle = [max(height, width) // 2] * 2 if limits.transposes else [height // 2, width // 2]
    c, f = c + ((height - 1) / 2 - middle[0]), f + ((width - 1) / 2 - middle[1])
    if limits.transposes:
        swapped, side = b.abs() > e.abs(), max(height, width)
        images = F.pad(images, (0, side - width, 0, side - height))
        images = torch.where(swapped[:, None], images.transpose(2, 3), images)
        a, b, c, d, e, f = (
            torch.where(swapped, *pair) for pair in zip((d, e, f, a, b, c), (a, b, c, d, e, f), strict=True)
        )
    y, x = _counted(height, (height - 1) / 2, images)[:, None], _counted(width, (width - 1) / 2, images)
    down = b / e
    sideways = d / (a - down * d)
    rows = (a - down * d) * y + (c - down * f)
    columns = e * x + (f - sideways * (c - down * f))

    vertical = _Shear(down, limits.down, middle[1] + 1)
    images = vertical.applied(images, middle[1])
    top = middle[0] + vertical.reach
    horizontal = _Shear(sideways, limits.sideways, top + 1)
    images = horizontal.applied(images.transpose(2, 3), top)
    left = middle[1] + horizontal.reach

    row_radius = 1 + limits.down + vertical.error
    column_radius = 1 + limits.sideways * row_radius + horizontal.error
    wanted_y, wanted_x = a * y + b * x + c, d * y + e * x + f  # Not a matrix product, which a TPU would round.
    total = torch.zeros((), device=images.device)
    for column in _window(columns, column_radius):
        strip = _fetched(images, column + left).transpose(2, 3)
        for row in _window(rows, row_radius):
            source_x = column + horizontal.at(row)
            source_y = row + vertical.at(source_x)
            weight = (1 - (wanted_y - source_y).abs()).relu() * (1 - (wanted_x - source_x).abs()).relu()
            total = total + _fetched(strip, row + top) * weight[:, None]
    return total


class _Shear:
    """Moves each column along itself by whole pixels, in proportion to its distance from the middle."""

    def __init__(self, slope: Tensor, steepest: float, furthest: int) -> None:
        # With few enough digits that each product is exact, so that no compiler can round two copies of it apart.
        unit = 2.0 ** (math.ceil(math.log2(max(1, steepest) * furthest + 1)) - 23)
        self._slope = (slope / unit).round() * unit
        self.error = 0.501 + unit * furthest if steepest else 0
        self.reach = math.ceil(steepest * furthest) + 1
        """The rows that it adds at each end. The outermost stays black."""
        self._moves = steepest > 0

    def at(self, places: Tensor) -> Tensor:
        return (self._slope * places + 0.5).floor()

    def applied(self, images: Tensor, middle: int) -> Tensor:
        """One roll for each binary digit of the distances."""
        if not self._moves:
            return F.pad(images, (0, 0, self.reach, self.reach))
        distances = (self.at(_counted(images.shape[3], middle, images)) + self.reach)[:, None]
        images = F.pad(images, (0, 0, 2 * self.reach, 0))
        for digit in reversed(range((2 * self.reach).bit_length())):
            moves = distances >= 2**digit
            images, distances = torch.where(moves, images.roll(-(2**digit), 2), images), distances - moves * 2.0**digit
        return images


def _counted(size: int, origin: float, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device).float() - origin


def _window(centres: Tensor, radius: float) -> list[Tensor]:
    """The whole numbers that are nearer than `radius`."""
    first = (centres - radius).floor() + 1
    return [first + offset for offset in range(math.ceil(2 * radius))]


def _fetched(images: Tensor, rows: Tensor) -> Tensor:
    """Each image's `rows`, of which those beyond its ends count as the ends."""
    count, channels, height, width = images.shape
    planes = torch.arange(count * channels, device=images.device).view(count, channels, 1) * height
    places = planes + rows.reshape(count, 1, -1).clamp(0, height - 1).long()
    return images.reshape(-1, width).index_select(0, places.flatten()).view(count, channels, -1, width)
