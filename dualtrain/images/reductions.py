"""Whether a small image is a reduction of a large one, or shows something else."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

_COMPARED_SIDE = 256
_TOLERANCE = 0.3
"""Of the picture's spread."""
_ROUNDING_LEVELS = 2
_FILTERS = (Image.Resampling.BOX, Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS)


def is_reduction(small: np.ndarray, large: np.ndarray) -> bool:
    """Compare two images of [height, width, channels]. Of different types, only their patterns of brightness count."""
    is_alike = (small.dtype, small.shape[2]) == (large.dtype, large.shape[2])
    rounding = _ROUNDING_LEVELS if is_alike and small.dtype.kind in "ui" else 0
    if not is_alike:
        small, large = (each[..., :3].mean(2, np.float32, keepdims=True) for each in (small, large))
    height, width = small.shape[:2]
    grid = min(-(-width // 2), _COMPARED_SIDE), min(-(-height // 2), _COMPARED_SIDE)

    def coarse(planes: list[Image.Image]) -> np.ndarray:
        values = np.stack([np.asarray(each.resize(grid, Image.Resampling.BOX), np.float64) for each in planes])
        return values if is_alike else (values - values.mean()) / (values.std() or 1)

    found = coarse(list(_planes(small)))
    return any(
        np.mean((found - expected) ** 2) ** 0.5 <= _TOLERANCE * expected.std((1, 2)).mean() + rounding
        for expected in map(coarse, _reductions(large, height, width))
    )


def _reductions(large: np.ndarray, height: int, width: int) -> Iterator[list[Image.Image]]:
    """Reduce it in each of the usual ways, since they differ much on fine texture."""
    for method in _FILTERS:
        yield [each.resize((width, height), method) for each in _planes(large)]
    step = round(len(large) / height)
    yield list(_planes(large[::step, ::step][:height, :width]))


def _planes(image: np.ndarray) -> Iterator[Image.Image]:
    return (Image.fromarray(np.nan_to_num(each.astype(np.float32, "C"))) for each in np.moveaxis(image, 2, 0))
