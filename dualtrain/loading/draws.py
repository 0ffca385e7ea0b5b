"""The numbers that say how each image is augmented. Drawn on the host; `augmenting` applies them on the device."""

import numpy as np

from dualtrain.data.randomness import Stream, uniform
from dualtrain.recipe.schema import Augment

# The columns. Boxes are top, left, bottom and right in the frame's pixels.
SHARE = 0
"""How much of the sample is its partner's: 2i and 2i + 1 are partners."""
BLEND = 1
CUT = slice(2, 6)
ERASE = slice(6, 10)
AFFINE = slice(10, 16)
"""Two rows that take an output pixel's (y, x, 1), counted from the centre, to the input's."""
TURNS = 16
COLOUR = slice(17, 21)
"""Factors of brightness, contrast and saturation, and an angle of hue."""
CUSTOM = slice(21, 29)
WIDTH = 29


def draw(augment: Augment, frame: tuple[int, int], seed: int, step: int, count: int, views: int) -> np.ndarray:
    """[count, views, WIDTH] for a whole global batch."""
    draws = np.zeros((count, views, WIDTH))

    def random(purpose: int, width: int) -> np.ndarray:
        slots = np.arange(count * views).reshape(count, views, 1)
        return uniform(Stream.EFFECTS, seed, step, purpose, slots, np.arange(width))

    draws[..., AFFINE] = _affine(augment, frame, 2 * random(0, 5) - 1)
    draws[..., TURNS] = np.floor(4 * random(1, 1)[..., 0])
    strengths = [augment.brightness, augment.contrast, augment.saturation, 2 * np.pi * augment.hue]
    draws[..., COLOUR] = (2 * random(2, 4) - 1) * strengths + [1, 1, 1, 0]
    chance, area, skew, *place = np.moveaxis(random(3, 5), -1, 0)
    sides = np.sqrt(0.02 + 0.23 * area)[..., None] * np.exp((skew - 0.5)[..., None] * [1, -1])
    draws[..., ERASE] = _box(frame, sides, np.stack(place, -1)) * (chance < augment.erase)[..., None]
    if augment.mixes:
        draws[..., : CUT.stop] = _mixing(augment, frame, random(4, 5)[::2, 0]).repeat(2, 0)[:count, None]
    draws[..., CUSTOM] = random(5, CUSTOM.stop - CUSTOM.start)
    return draws


def _affine(augment: Augment, frame: tuple[int, int], random: np.ndarray) -> np.ndarray:
    limits = [np.radians(augment.rotate), np.radians(augment.shear), augment.zoom, *np.multiply(frame, augment.shift)]
    angle, shear, zoom, down, right = np.moveaxis(random * limits, -1, 0)
    cosine, sine, slope = np.cos(angle) / (1 + zoom), np.sin(angle) / (1 + zoom), np.tan(shear)
    return np.stack([cosine, -sine, down, sine + slope * cosine, cosine - slope * sine, right], -1)


def _box(frame: tuple[int, int], sides: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Whole pixels, inside the frame. `sides` are shares of it."""
    extents = np.round(sides * frame)
    starts = np.floor(place * (np.subtract(frame, extents) + 1))
    return np.concatenate([starts, starts + extents], -1)


def _mixing(augment: Augment, frame: tuple[int, int], random: np.ndarray) -> np.ndarray:
    from scipy.special import betaincinv

    chance, kind, quantile, place = random[:, 0], random[:, 1], random[:, 2], random[:, 3:]
    cuts = kind < (0.5 if augment.mixup and augment.cutmix else float(augment.cutmix > 0))
    alpha = np.where(cuts, augment.cutmix, augment.mixup)
    # The lower half of the distribution: the pair would otherwise just change places.
    share = betaincinv(alpha, alpha, quantile / 2) * (chance < augment.mix_chance)
    box = _box(frame, np.sqrt(share * cuts)[:, None], place)
    covered = (box[:, 2:] - box[:, :2]).prod(1) / np.prod(frame)
    return np.column_stack([np.where(cuts, covered, share), share * ~cuts, box])
