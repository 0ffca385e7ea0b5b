"""What stands out from the background, such as a breast on black, a leaf on paper, or tissue on a slide."""

import numpy as np
import scipy

from dualtrain.packing.regions.maps import Region, bounds, thumbnail

_SIDE = 384
_BORDER_SAMPLES = 64
_BACKGROUND_SHARE_OF_BORDER = 0.3
_NOISE_MULTIPLE = 6
_FAINTEST = 0.08
"""Of the shape's usual contrast. It is low, since a breast fades out towards the skin."""
_SMALLEST_PIECE = {"all": 0.02, "comparable": 0.2}
"""Of the largest one's area, for each `Roi.pieces`. Less than the first is taken for dust."""


def find_foreground(pixels: np.ndarray, pieces: str = "largest") -> Region | None:
    small = thumbnail(pixels, _SIDE)
    background, noise = _background(small)
    contrast = np.abs(small - background).max(axis=2)
    clear = _shapes(contrast > max(_NOISE_MULTIPLE * noise, 0.01 * contrast.max()), contrast, pieces)
    if clear is None:
        return None
    usual = np.average(contrast[clear], weights=contrast[clear])
    shape = _shapes(clear & (contrast > _FAINTEST * usual), contrast, pieces)
    if shape is None:
        return None
    box = bounds(scipy.ndimage.binary_dilation(shape), pixels.shape)  # Its edge fills cells only in part.
    return Region(box, contrast * shape)


def _background(small: np.ndarray) -> tuple[np.ndarray, float]:
    """The border's most common colour, and its spread. A median would fail where the subject fills most of it."""
    border = np.concatenate([small[0], small[-1], small[:, 0], small[:, -1]])
    candidates = border[:: max(1, len(border) // _BORDER_SAMPLES)]
    spreads = np.quantile(np.abs(candidates[:, None] - border).max(axis=2), _BACKGROUND_SHARE_OF_BORDER, axis=1)
    return candidates[spreads.argmin()], float(spreads.min())


def _shapes(marked: np.ndarray, contrast: np.ndarray, kept: str) -> np.ndarray | None:
    """The largest, or all that are large enough and no label. Opening cuts the thin lines that may join them."""
    labels, count = scipy.ndimage.label(scipy.ndimage.binary_opening(marked, np.ones((3, 3), bool)))
    if not count:
        return None
    areas = np.bincount(labels.ravel())[1:]
    largest = labels == areas.argmax() + 1
    if kept == "largest":
        return largest
    pieces = np.flatnonzero(areas >= _SMALLEST_PIECE[kept] * areas.max()) + 1
    # A burnt-in label is small, and much of it has the image's strongest contrast, which the subject lacks.
    strongest = scipy.ndimage.mean(contrast >= 0.97 * contrast.max(), labels, pieces) > 0.2
    stands_out = np.quantile(contrast[largest], 0.9) < 0.75 * contrast.max()
    return largest | np.isin(labels, pieces[~(strongest & stands_out & (areas[pieces - 1] < 0.15 * areas.max()))])
