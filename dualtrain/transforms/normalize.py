"""From pixels between 0 and 1 to the model's input.

Channels that are data are first stretched over the set's own range. Augmentations then mean what they do for a photo,
and the padding is as dark as the darkest pixel, and not hundreds of spreads below it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

_ROWS_OF_DATA = 4


def scaling_of(config: Mapping[str, Sequence[float]]) -> list[float]:
    """Each channel's mean, and then each one's spread. For data, those after the stretch, and then its low and span."""
    mean, std = (np.array(config.get(key, [0.5] * 3), float) for key in ("mean", "std"))
    if "span" not in config:
        return [*mean.tolist(), *std.tolist()]
    low, span = np.array(config["low"]), np.array(config["span"])
    return np.concatenate([(mean - low) / span, std / span, low, span]).tolist()


def _rows(scaling: Tensor) -> Tensor:
    return scaling.view(2 if len(scaling) % _ROWS_OF_DATA else _ROWS_OF_DATA, -1, 1, 1)


def stretched(images: Tensor, scaling: Tensor) -> Tensor:
    rows = _rows(scaling)
    return images if len(rows) == 2 else (images - rows[2]).clamp_(min=0).div_(rows[3])


def normalised(images: Tensor, scaling: Tensor) -> Tensor:
    """Grey widens to three channels here."""
    mean, std = _rows(scaling)[:2]
    return (images - mean).div_(std)
