"""What the training and the validation samples have in common."""

import re

import numpy as np
import pyarrow.compute as pc

from dualtrain.data.dataset import Dataset

_GROUP_WORDS = "patient|subject|person|individual|sender|user|lesion|study|case|exam|group"


def likely_groups(columns: list[str]) -> list[str]:
    return [name for name in columns if re.fullmatch(rf"({_GROUP_WORDS})[\W_]?(u?id)?", name, re.IGNORECASE)]


def image_sides(dataset: Dataset, training: np.ndarray, validation: np.ndarray) -> np.ndarray:
    """For each image: 0 in training, 1 in validation, and -1 if it is in neither."""
    sides = np.full(len(dataset), -1, np.int8)
    sides[training], sides[validation] = 0, 1
    if dataset.views is None:
        return sides
    present, of_images = dataset.views.images >= 0, np.full(len(dataset.image_ids), -1, np.int8)
    of_images[dataset.views.images[present]] = np.repeat(sides, present.sum(axis=1))
    return of_images


def leaking_values(dataset: Dataset, column: str, sides: np.ndarray) -> list[str]:
    cells = dataset.image_column(column)
    trained, validated = (pc.unique(cells.filter(sides == side)) for side in (0, 1))
    return [value for value in validated.filter(pc.is_in(validated, value_set=trained)).to_pylist() if value]
