"""Any number of channels as a picture."""

import colorsys

import numpy as np

_RED_GREEN_BLUE_YELLOW = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0)]


def in_colour(shares: np.ndarray) -> np.ndarray:
    """Turn [..., channels] from 0 to 1 into uint8 [..., 3]. Each channel has a hue, and the brightest shows."""
    count, shares = shares.shape[-1], shares.clip(0, 1)
    if count not in (1, 3):
        hues = (
            _RED_GREEN_BLUE_YELLOW[:count]
            if count <= 4
            else [colorsys.hsv_to_rgb(at / count, 1, 1) for at in range(count)]
        )
        shares = np.stack([(shares * each).max(-1) for each in np.array(hues, np.float32).T], -1)
    return np.broadcast_to(shares * 255, (*shares.shape[:-1], 3)).round().astype(np.uint8)


def stretched(image: np.ndarray) -> np.ndarray:
    """Each channel of [height, width, channels] over its own range, but for the few most extreme pixels."""
    low, high = np.quantile(image, [0.001, 0.999], axis=(0, 1))
    return (image - low) / np.maximum(high - low, 1e-9)
