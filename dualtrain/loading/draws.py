"""The numbers that say how each image is augmented. Drawn on the host; `augmenting` applies them on the device."""

from collections.abc import Callable

import numpy as np

from dualtrain.data.randomness import Stream, uniform
from dualtrain.loading import policies
from dualtrain.loading.hashing import KEYS
from dualtrain.recipe.augment import MOST_BOXES, Augment

# The columns. Boxes are top, left, bottom and right in the input's pixels.
SHARE = 0
"""How much of the sample is its partner's: 2i and 2i + 1 are partners."""
BLEND = 1
CUT = slice(2, 6)
GAMMA, BLUR, SHARPEN = 6, 7, 8
"""A power, a sigma, and the share of fine detail that is added."""
NOISE = 9
AFFINE = slice(10, 16)
"""Two rows that take an output pixel's (y, x, 1), counted from the centre, to the input's."""
TURNS = 16
COLOUR = slice(17, 21)
"""Factors of brightness, contrast and saturation, and an angle of hue."""
CUSTOM = slice(21, 29)
NOISE_KEY = 29
AUTOCONTRAST, EQUALIZE, POSTERIZE, SOLARIZE = 30, 31, 32, 33
"""Two flags, the levels that become one, and the level from which on they are inverted."""
WAVES = 4
ELASTIC = slice(34, 34 + 2 * WAVES**2)
"""For each axis, the height in pixels of each product of a sine down the input and one across."""
ERASE = slice(ELASTIC.stop, ELASTIC.stop + 4 * MOST_BOXES)
TASK_KEY = ERASE.stop
"""From which `MicroBatch.random` makes its numbers."""
WIDTH = TASK_KEY + 1
_Random = Callable[[int, int], np.ndarray]
"""From a purpose and a width, to that many uniform numbers for each view."""


def draw(augment: Augment, image_size: tuple[int, int], seed: int, step: int, count: int, views: int) -> np.ndarray:
    """[count, views, WIDTH] for a whole global batch."""
    draws = np.zeros((count, views, WIDTH))

    def random(purpose: int, width: int) -> np.ndarray:
        slots = np.arange(count * views).reshape(count, views, 1)
        return uniform(Stream.EFFECTS, seed, step, purpose, slots, np.arange(width))

    draws[..., AFFINE] = _affine(augment, image_size, 2 * random(0, 5) - 1)
    draws[..., TURNS] = turns(seed, step, np.arange(count * views).reshape(count, views))
    strengths = [augment.brightness, augment.contrast, augment.saturation, 2 * np.pi * augment.hue]
    draws[..., COLOUR] = (2 * random(2, 4) - 1) * strengths + [1, 1, 1, 0]
    boxes = augment.erase_boxes
    chance, area, skew, *place = np.moveaxis(random(3, 5 * boxes).reshape(count, views, boxes, 5), -1, 0)
    sides = np.sqrt((0.02 + 0.23 * area) / boxes)[..., None] * np.exp((skew - 0.5)[..., None] * [1, -1])
    erased = _box(image_size, sides, np.stack(place, -1)) * (chance < augment.erase)[..., None]
    draws[..., ERASE][..., : 4 * boxes] = erased.reshape(count, views, -1)
    if augment.mixes:
        draws[..., : CUT.stop] = _mixing(augment, image_size, random(4, 5)[::2, 0]).repeat(2, 0)[:count, None]
    draws[..., CUSTOM] = random(5, CUSTOM.stop - CUSTOM.start)
    draws[..., TASK_KEY] = np.floor(random(11, 1)[..., 0] * KEYS)
    if augment.gamma or augment.blur or augment.sharpen or augment.noise:
        _draw_effects(draws, augment, random)
    if augment.elastic:
        draws[..., ELASTIC] = _waves(augment, image_size, random)
    if augment.policy != "none":
        _add_policy(draws, image_size, policies.strengths(augment, random(10, policies.RANDOM_NUMBERS)))
    return draws


def turns(seed: int, step: int, slots: np.ndarray) -> np.ndarray:
    """The quarter turns of the views at these places in the global batch."""
    return np.floor(4 * uniform(Stream.EFFECTS, seed, step, 1, slots, 0))


def _draw_effects(draws: np.ndarray, augment: Augment, random: _Random) -> None:
    applied = random(6, 4) < [augment.gamma, augment.blur, augment.sharpen, augment.noise]
    power, *others, key = np.moveaxis(random(7, 5), -1, 0)
    limits = [augment.blur_sigma, augment.sharpen_amount, augment.noise_sigma]
    draws[..., GAMMA] = augment.gamma_limit ** ((2 * power - 1) * applied[..., 0])
    # From a quarter of the limit up, since less would not show.
    draws[..., [BLUR, SHARPEN, NOISE]] = (0.25 + 0.75 * np.stack(others, -1)) * limits * applied[..., 1:]
    draws[..., NOISE_KEY] = np.floor(key * KEYS)


def _waves(augment: Augment, image_size: tuple[int, int], random: _Random) -> np.ndarray:
    applied = random(8, 1) < augment.elastic
    heights = (2 * random(9, 2 * WAVES**2) - 1).reshape(*applied.shape[:2], 2, WAVES, WAVES)
    sines = np.sin(np.pi * np.outer(np.arange(1, WAVES + 1), np.linspace(0, 1, 25)))
    furthest = np.abs(sines.T @ heights @ sines).max((-2, -1), keepdims=True)
    pixels = np.multiply(image_size, augment.elastic_shift)[:, None, None]
    return (heights / furthest * pixels).reshape(*applied.shape[:2], -1) * applied


def _add_policy(draws: np.ndarray, image_size: tuple[int, int], strength: dict[str, np.ndarray]) -> None:
    """It moves what the recipe's own map has moved. `warping` relies on the form of both."""
    angle, upward = np.radians(policies.DEGREES) * strength["rotate"], policies.SLOPE * strength["shear_y"]
    one, zero, cosine, sine = np.ones_like(angle), np.zeros_like(angle), np.cos(angle), np.sin(angle)
    down, right = (
        policies.SHIFT * side * strength[name] for side, name in zip(image_size, ("shift_y", "shift_x"), strict=True)
    )
    maps = draws[..., AFFINE].reshape(*angle.shape, 2, 3)
    for rows in (
        [[cosine, -sine, zero], [sine, cosine, zero]],
        [[one, zero, zero], [policies.SLOPE * strength["shear_x"], one, zero]],
        [[one, upward, down], [zero, one, right]],
    ):
        maps = maps @ np.moveaxis(np.array([*rows, [zero, zero, one]]), (0, 1), (-2, -1))
    draws[..., AFFINE] = maps.reshape(*angle.shape, 6)
    for column, name in enumerate(("brightness", "contrast", "saturation"), COLOUR.start):
        draws[..., column] *= 1 + policies.FACTOR * strength[name]
    draws[..., SHARPEN] += policies.FACTOR * strength["sharpness"]
    draws[..., AUTOCONTRAST], draws[..., EQUALIZE] = strength["autocontrast"], strength["equalize"]
    draws[..., POSTERIZE] = 2 ** np.round(policies.LOST_BITS * np.abs(strength["posterize"]))
    draws[..., SOLARIZE] = np.round(256 * (1 - np.abs(strength["solarize"])))


def _affine(augment: Augment, image_size: tuple[int, int], random: np.ndarray) -> np.ndarray:
    limits = [
        np.radians(augment.rotate),
        np.radians(augment.shear),
        augment.zoom,
        *np.multiply(image_size, augment.shift),
    ]
    angle, shear, zoom, down, right = np.moveaxis(random * limits, -1, 0)
    cosine, sine, slope = np.cos(angle) / (1 + zoom), np.sin(angle) / (1 + zoom), np.tan(shear)
    return np.stack([cosine, -sine, down, sine + slope * cosine, cosine - slope * sine, right], -1)


def _box(image_size: tuple[int, int], sides: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Whole pixels, inside the input. `sides` are shares of it."""
    extents = np.round(sides * image_size)
    starts = np.floor(place * (np.subtract(image_size, extents) + 1))
    return np.concatenate([starts, starts + extents], -1)


def _mixing(augment: Augment, image_size: tuple[int, int], random: np.ndarray) -> np.ndarray:
    from scipy.special import betaincinv

    chance, kind, quantile, place = random[:, 0], random[:, 1], random[:, 2], random[:, 3:]
    cuts = kind < (0.5 if augment.mixup and augment.cutmix else float(augment.cutmix > 0))
    alpha = np.where(cuts, augment.cutmix, augment.mixup)
    # The lower half of the distribution: the pair would otherwise just change places.
    share = betaincinv(alpha, alpha, quantile / 2) * (chance < augment.mix_chance)
    box = _box(image_size, np.sqrt(share * cuts)[:, None], place)
    covered = (box[:, 2:] - box[:, :2]).prod(1) / np.prod(image_size)
    return np.column_stack([np.where(cuts, covered, share), share * ~cuts, box])
