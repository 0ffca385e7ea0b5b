"""Regions that a table gives, in four columns."""

import numpy as np

from dualtrain.data.indexed import find_column
from dualtrain.errors import UserError
from dualtrain.images.roi import Roi
from dualtrain.packing.regions.maps import Box, Region
from dualtrain.packing.samples import Samples

_MAP_SIDE = 512
_BLANKS = {"", "na", "n/a", "nan", "null", "none"}


class Boxes:
    """A cell may hold several numbers, separated by spaces, one for each of an image's boxes."""

    def __init__(self, samples: Samples, roi: Roi) -> None:
        assert roi.boxes is not None
        if samples.rows is None:
            raise UserError(f"The boxes are in the columns {', '.join(roi.boxes)}: give a table, not a folder.")
        columns = [samples.columns[find_column(name, list(samples.columns), "The table")] for name in roi.boxes]
        self._boxes = [
            _parse(cells, row, roi) for row, cells in zip(samples.rows, zip(*columns, strict=True), strict=True)
        ]
        if 0 < max(boxes.max(initial=0) for boxes in self._boxes) <= 2:
            raise UserError(f"The boxes in {', '.join(roi.boxes)} are shares of the image: give them in pixels.")

    def __call__(self, index: int, pixels: np.ndarray) -> Region | None:
        size = np.array(pixels.shape[:2])
        boxes = self._boxes[index].clip(0, np.tile(size, 2))
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]
        if not len(boxes):
            return None
        interest = np.zeros(np.minimum(size, _MAP_SIDE), np.float32)
        for box in boxes:
            Box(*box * np.tile(interest.shape / size, 2)).cut(interest)[:] = 1
        return Region(Box(*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)), interest)


def _parse(cells: tuple[str, ...], row: int, roi: Roi) -> np.ndarray:
    """[boxes, 4]: top, left, bottom and right."""
    if all(cell.casefold() in _BLANKS for cell in cells):
        return np.empty((0, 4))
    try:
        numbers = np.array([cell.split() for cell in cells], float)
    except ValueError:
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        raise UserError(
            f"The box in row {row} is {' | '.join(cells)}. Give four numbers, with a point for decimals, or none."
        )
    left, top, right, bottom = numbers
    if roi.box_format == "xywh":
        right, bottom = left + right, top + bottom
    if (right < left).any() or (bottom < top).any():
        raise UserError(
            f"The box in row {row}, {' | '.join(cells)}, ends before it starts as {roi.box_format}. "
            "Check the columns' order and --box-format."
        )
    return np.column_stack([top, left, bottom, right])
