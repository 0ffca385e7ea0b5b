"""Label columns as `data.label_map` and `data.blank_labels` have them read."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dualtrain.data.tables.cells import Columns, categories
from dualtrain.data.tables.numbers import number
from dualtrain.errors import UserError, quoted, suggest
from dualtrain.recipe.label_map import BLANK
from dualtrain.recipe.schema import Data


@dataclass(frozen=True)
class LabelCells:
    table: Columns
    data: Data
    main: list[str]
    """The columns of the main target, for which the map's plain entries hold."""

    @property
    def ids(self) -> pa.Array:
        return self.table.ids

    def column(self, name: str) -> pa.Array:
        cells = self.table.column(name)
        if not (entries := self._entries(name)):
            return cells
        texts, codes = categories(cells)
        spellings = {_form(text): text for text in texts if _form(text) not in entries}  # So 1 joins the cells 1.0.
        entries = {cell: spellings.get(_form(value), value) for cell, value in entries.items()}
        return pa.array([entries.get(_form(text), text) for text in [*texts, BLANK]], cells.type).take(
            codes % (len(texts) + 1)
        )

    def unknown(self, name: str) -> np.ndarray:
        """Where a cell is to add no loss and no metric."""
        blank = categories(self.column(name))[1] < 0
        if self.data.blank_labels == "ignore" or self._entries(name).get(BLANK) == BLANK:
            return blank
        return blank & (categories(self.table.column(name))[1] >= 0)

    def masked(self, values: np.ndarray) -> np.ndarray:
        """The main target's, with NaN also where a blank would otherwise mean no."""
        if not self.data.masks_labels:
            return values
        unknown = np.stack([self.unknown(name) for name in self.main], 1)
        return np.where(unknown, np.nan, values) if unknown.shape[1] in (1, values.shape[1]) else values

    def idle_entries(self, columns: list[str]) -> Iterator[str]:
        """`columns` are those of all targets."""
        for key, value in self.data.label_map.items():
            if isinstance(value, dict) and key.casefold() not in map(str.casefold, columns):
                raise UserError(f"data.label_map has a map for {key}, which is no label column.{suggest(key, columns)}")
            names, cells = ([key], list(value)) if isinstance(value, dict) else (self.main, [key])
            present = {_form(text) for name in names for text in self.table.column(name).unique().to_pylist()}
            if idle := [cell for cell in cells if _form(cell) not in present]:
                yield f"data.label_map: no cell of {quoted(names, 3)} is {quoted(idle)}. Check its spelling."

    def _entries(self, name: str) -> dict[str | float, str]:
        given = self.data.label_map
        plain = {cell: value for cell, value in given.items() if isinstance(value, str) and name in self.main}
        own = [each for key, each in given.items() if isinstance(each, dict) and key.casefold() == name.casefold()]
        for entries in (plain, *own):
            if len({(_form(cell), value) for cell, value in entries.items()}) > len(set(map(_form, entries))):
                raise UserError(f"data.label_map gives two values to one cell, among {quoted(entries)}. Remove one.")
        return {_form(cell): value for entries in (plain, *own) for cell, value in entries.items()}


def _form(cell: str | None) -> str | float:
    """-1 and -1.0 are one cell, and so are Yes and yes."""
    text = (cell or BLANK).strip().casefold()
    value = number(text)
    return text if value is None or value != value else value
