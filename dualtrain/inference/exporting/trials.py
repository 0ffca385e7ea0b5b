"""Generated samples on which an export is compared with `predict`, in the form that each of them takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from dualtrain.data.inputs import Input


@dataclass(frozen=True)
class Trial:
    images: list[Any]
    table: dict[str, list[Any]] | None
    inputs: dict[str, np.ndarray]


def trials(
    image_size: tuple[int, int],
    bits: int,
    scales: dict[str, list[float]] | None,
    views: int,
    numbers: list[Input],
    categories: dict[str, list[str]],
) -> Iterator[Trial]:
    """The first is fit for tracing, since no axis has a length of 1. Two are large enough to be reduced."""
    random = np.random.default_rng(0)
    low, span = (np.array(scales[key]) for key in ("low", "span")) if scales else ([0] * (3 if bits == 8 else 1), 1)
    for count, shares, most in ((2, (0.9, 1.3), 3), (1, (2.3, 2.1), 1), (3, (0.7, 0.4), 2), (1, (3.1, 0.6), 1)):
        height, width = (max(9, round(side * share)) | 1 for side, share in zip(image_size, shares, strict=True))
        sizes = np.array([height, width]) - 2 * np.arange(min(most, views))[:, None] + np.zeros((count, 1, 1), int)
        sizes[1:, -1] *= sizes.shape[1] == 1  # A sample that lacks a view.
        pixels = np.zeros((*sizes.shape[:2], height, width, len(low)), f"uint{bits}")
        bags: list[list[np.ndarray]] = [[] for _ in range(count)]
        for sample, view in np.argwhere(sizes[..., 0]):
            image = pixels[sample, view, : sizes[sample, view, 0], : sizes[sample, view, 1]]
            coarse = ndimage.zoom(
                random.random((5, 5, image.shape[2])), np.divide(image.shape, (5, 5, image.shape[2])), order=1
            )
            image[:] = (low + span * (0.8 * coarse + 0.2 * random.random(image.shape))).clip(max=1) * (2**bits - 1)
            bags[sample].append(image[None] if scales else image)  # As a frame, which leaves no doubt of its axes.
        inputs: dict[str, np.ndarray] = {"images": pixels, "sizes": sizes} if views > 1 else {"images": pixels[:, 0]}
        table: dict[str, list[Any]] = {}
        if numbers:
            values = np.stack([random.normal(each.mean, each.spread, count) for each in numbers], 1).astype(np.float32)
            values[2:] = np.nan
            inputs["numbers"] = values
            table |= {each.column: column.tolist() for each, column in zip(numbers, values.T, strict=True)}
        if categories:
            codes = np.stack([random.integers(len(names), size=count) for names in categories.values()], 1)
            codes[2:] = -1
            inputs["categories"] = codes
            for (column, names), own in zip(categories.items(), codes.T, strict=True):
                table[column] = [[*names, ""][code] for code in own]
        yield Trial(bags if views > 1 else [bag[0] for bag in bags], table or None, inputs)
