"""`RowFormat`: named targets of fixed shapes as one row of numbers for each sample, and as JSON.

Everything beside the task, such as splits, checkpoints and the bootstrap, deals only in such rows.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualtrain.errors import UserError, shortened
from dualtrain.tasks.targets import Shape, Target

Arrays = dict[str, np.ndarray]
_MOST_NUMBERS = 2**29
_DECIMALS_OF_A_PIXEL, _DECIMALS = 2, 6


@dataclass(frozen=True)
class RowFormat:
    kinds: Mapping[str, Target]
    shapes: Mapping[str, Shape]
    names: Sequence[str]
    """The task's classes."""

    @property
    def has_coordinates(self) -> bool:
        return any(kind.coordinates for kind in self.kinds.values())

    @property
    def width(self) -> int:
        return sum(math.prod(self.shapes[name]) for name in self.kinds)

    def split(self, rows: Any) -> dict[str, Any]:
        """An array or a tensor for each name. In other data than the run's own, the lists may be longer."""
        row_widths = sum(len(kind.padding) for kind in self.kinds.values())
        longer, start, parts = (rows.shape[1] - self.width) // max(1, row_widths), 0, {}
        for name, kind in self.kinds.items():
            shape = self._lengthened(name, longer) if kind.padding else self.shapes[name]
            parts[name] = rows[:, start : (start := start + math.prod(shape))].reshape(len(rows), *shape)
        return parts

    def joined(self, arrays: Arrays) -> np.ndarray:
        return np.hstack([arrays[name].reshape(len(arrays[name]), -1) for name in self.kinds])

    def padded(self, samples: list[Arrays], key: str) -> np.ndarray:
        """The rows of these samples, whose lists are filled up to one length."""
        lists = [name for name, kind in self.kinds.items() if kind.padding]
        longer = max([0, *(len(each[name]) - self.shapes[name][0] for name in lists for each in samples)])
        shapes = {name: self._lengthened(name, longer if name in lists else 0) for name in self.kinds}
        if (count := len(samples) * sum(map(math.prod, shapes.values()))) > _MOST_NUMBERS:
            raise UserError(
                f"{key}: filled up to the longest list, the labels are {count:,} numbers, and the limit is "
                f"{_MOST_NUMBERS:,}. Leave the fullest images out, or cut them into pieces."
            )
        arrays = {name: np.empty((len(samples), *shape)) for name, shape in shapes.items()}
        for name, array in arrays.items():
            array[:] = self.kinds[name].padding or 0
            for place, each in enumerate(samples):
                array[place, ...][tuple(map(slice, each[name].shape))] = each[name]
        return self.joined(arrays)

    def scaled(self, arrays: Arrays, factors: np.ndarray) -> Arrays:
        """A copy with each sample's x and y multiplied by its two `factors`."""
        copies = {name: array.astype(np.float64) for name, array in arrays.items()}
        for name, kind in self.kinds.items():
            if kind.coordinates:
                copies[name][..., : kind.coordinates] *= np.tile(factors, kind.coordinates // 2)[:, None]
        return copies

    def rounded(self, arrays: Arrays) -> Arrays:
        """To what predictions.csv holds, so that `evaluate` finds the figures that `train` did."""
        copies = {name: array.round(_DECIMALS) for name, array in arrays.items()}
        for name, kind in self.kinds.items():
            if places := kind.coordinates:
                copies[name][..., :places] = arrays[name][..., :places].round(_DECIMALS_OF_A_PIXEL)
        return copies

    def lists(self, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        """Each sample as plain lists, without the padding."""
        arrays = self.split(rows)
        for place in range(len(rows)):
            yield {name: kind.listed(arrays[name][place], self.names) for name, kind in self.kinds.items()}

    def texts(self, rows: np.ndarray) -> list[str]:
        """Each sample as JSON: of its one target, or of an object with all of them."""
        lone = next(iter(self.kinds)) if len(self.kinds) == 1 else None
        return [json.dumps(each[lone] if lone else each, ensure_ascii=False) for each in self.lists(rows)]

    def of_texts(self, texts: Sequence[str | None]) -> np.ndarray:
        """Undo `texts` for predictions. Raises ValueError for other text."""
        rows = np.full((len(texts), self.width), np.nan)
        for row, text in zip(rows, texts, strict=True):
            if text is not None:
                lists = json.loads(text) if len(self.kinds) > 1 else dict.fromkeys(self.kinds, json.loads(text))
                try:
                    parts = [kind.unlisted(lists[at], self.shapes[at], self.names) for at, kind in self.kinds.items()]
                except (TypeError, LookupError) as error:
                    raise ValueError(f"{shortened(text)} is no prediction of this task") from error
                row[:] = np.concatenate(parts, axis=None)
        return rows

    def _lengthened(self, name: str, rows: int) -> Shape:
        return (self.shapes[name][0] + rows, *self.shapes[name][1:]) if rows else self.shapes[name]
