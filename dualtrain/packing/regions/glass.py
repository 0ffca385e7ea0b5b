"""Telling a slide's tissue from its glass, whatever the tint of the glass, and whether or not any glass shows."""

from collections.abc import Callable

import numpy as np
import scipy

_WHITE = np.full(3, 255.0)
_UNSCANNED = 25
"""No channel of a part that was not scanned is brighter."""
_DIMMEST_GLASS, _STRONGEST_TINT, _SAME_COLOUR = 140, 60, 8
_DARKEST_GLASS, _TINTED_GLASS, _PALEST_STAIN = 100, 225, 195
"""Where it surrounds something darker, glass may be grey down to the first, or have any tint above the second."""
_DARKER, _STAINED = 15, 7
"""Tissue is darker than the glass by the first, or by the second if it also has another hue."""
_ROUGHEST_GLASS = 7
"""A standard deviation at the tiles' scale. A camera's noise stays below it, and cells do not."""


def find_tissue(picture: np.ndarray, close_up: Callable[[float, float], np.ndarray | None]) -> np.ndarray:
    """A mask of the RGB overview. `close_up` gives a few pixels at the tiles' scale, by shares of the two sides."""
    glass = _glass_colour(picture, close_up).round().astype(np.int16)
    absorbed = glass[:, None, None] - np.moveaxis(picture, 2, 0)
    most, least = np.maximum.reduce(absorbed), np.minimum.reduce(absorbed)
    # Opening removes the single pixels that noise would give.
    pale = scipy.ndimage.binary_opening((most > _STAINED) & (most - least > _STAINED - 2), np.ones((3, 3), bool))
    return ((most > _DARKER) | pale) & (np.maximum.reduce(np.moveaxis(picture, 2, 0)) > _UNSCANNED)


def _glass_colour(picture: np.ndarray, close_up: Callable[[float, float], np.ndarray | None]) -> np.ndarray:
    """Glass absorbs the least light, so it is the brightest colour, unless that is itself tissue. It is then white."""
    step = max(1, max(picture.shape) // 512)
    small = picture[::step, ::step].astype(np.float32)
    scanned = small.max(2) > _UNSCANNED
    padding = small.min(2) >= 254
    if padding.any() and (scanned & ~padding).any():
        # Scanners fill what they skipped with pure white, beside glass that is a little darker.
        colour, area = _brightest(small, scanned & ~padding)
        is_glass = np.ptp(colour) < _SAME_COLOUR or not _has_stains_hue(colour)
        if is_glass and colour.max() > 215 and not _is_tissue(colour, area, scanned & ~padding, close_up):
            return colour
    if not scanned.any():
        return _WHITE
    colour, area = _brightest(small, scanned)
    return _WHITE if _is_tissue(colour, area, scanned, close_up) else colour


def _brightest(small: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The brightest colour that covers some area, and that area."""
    pixels = small[among]
    brightness = pixels.sum(1)
    colour = np.median(pixels[brightness >= np.quantile(brightness, 0.98)], axis=0)
    for _ in range(4):  # From the bright end of its noise to its middle.
        distances = np.abs(pixels - colour).max(1)
        colour = np.median(pixels[distances <= max(_SAME_COLOUR, distances.min())], axis=0)
    return colour, among & (np.abs(small - colour).max(2) <= _DARKER)


def _has_stains_hue(colour: np.ndarray) -> bool:
    """Haematoxylin and eosin absorb green the most. A lamp's tint runs from yellow to blue instead."""
    red, green, blue = colour
    return bool(green <= min(red, blue) + 2 and np.ptp(colour) >= 10)


def _is_tissue(
    colour: np.ndarray, area: np.ndarray, scanned: np.ndarray, close_up: Callable[[float, float], np.ndarray | None]
) -> bool:
    border = np.concatenate([area[0], area[-1], area[:, 0], area[:, -1]])
    is_alone = not scipy.ndimage.binary_erosion(scanned & ~area, iterations=2).any()
    surrounds = border.mean() >= 0.9 and not is_alone
    is_strong = colour.max() < _DIMMEST_GLASS or np.ptp(colour) > _STRONGEST_TINT
    is_bright_or_grey = colour.max() > _TINTED_GLASS or (colour.max() > _DARKEST_GLASS and np.ptp(colour) < 20)
    if is_strong and (_has_stains_hue(colour) or not (surrounds and is_bright_or_grey)):
        return True
    inner = np.argwhere(scipy.ndimage.binary_erosion(area, iterations=3))
    if not len(inner):  # Mere gaps between cells.
        return bool(np.ptp(colour) >= 10)
    places = (inner[np.linspace(0, len(inner) - 1, 9).astype(int)] + 0.5) / area.shape
    patches = [patch for place in places if (patch := close_up(*place)) is not None]
    if patches and np.median([patch.mean(2).std() for patch in patches]) > _ROUGHEST_GLASS:
        return True
    fills, is_deep = area.sum() > 0.9 * scanned.sum(), colour.mean() < _PALEST_STAIN and np.ptp(colour) >= 30
    if fills and ((is_deep and colour.max() <= _TINTED_GLASS) or (is_alone and _has_stains_hue(colour))):
        return True
    if not (_has_stains_hue(colour) and colour.max() < 238):
        return False
    # An even, pale stain and dim, pink glass look alike. Glass surrounds a fair amount of something else.
    return bool(fills or border.mean() < 0.9)
