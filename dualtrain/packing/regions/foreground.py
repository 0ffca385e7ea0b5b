"""The largest shape that stands out from the background, such as a breast on black or a leaf on paper."""

import numpy as np
import scipy

from dualtrain.packing.regions.maps import Region, bounds, thumbnail

_SIDE = 384
_BORDER_SAMPLES = 64
_BACKGROUND_SHARE_OF_BORDER = 0.3
_NOISE_MULTIPLE = 6
_FAINTEST = 0.08
"""Of the shape's usual contrast. It is low, since a breast fades out towards the skin."""


def find_foreground(pixels: np.ndarray) -> Region | None:
    small = thumbnail(pixels, _SIDE)
    background, noise = _background(small)
    contrast = np.abs(small - background).max(axis=2)
    clear = _largest_shape(contrast > max(_NOISE_MULTIPLE * noise, 0.01 * contrast.max()))
    if clear is None:
        return None
    usual = np.average(contrast[clear], weights=contrast[clear])
    shape = _largest_shape(clear & (contrast > _FAINTEST * usual))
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


def _largest_shape(marked: np.ndarray) -> np.ndarray | None:
    """Burnt-in labels are smaller shapes. Opening cuts the thin lines and frames that may touch both."""
    labels, count = scipy.ndimage.label(scipy.ndimage.binary_opening(marked, np.ones((3, 3), bool)))
    return labels == np.bincount(labels.ravel())[1:].argmax() + 1 if count else None
