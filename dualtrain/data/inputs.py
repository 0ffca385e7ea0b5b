"""Table columns as extra inputs of the model."""

from dataclasses import dataclass

import numpy as np

from dualtrain.data.tables.cells import Columns, categories, positions
from dualtrain.data.tables.numbers import is_numeric, numbers
from dualtrain.errors import UserError

MAX_CATEGORIES = 256
FURTHEST_DEVIATIONS = 10


@dataclass(frozen=True)
class Input:
    """A category is one-hot, and all zeros if it is blank or new. A number is standardised, beside a flag for blank."""

    column: str
    categories: list[str] | None = None
    mean: float = 0.0
    spread: float = 1.0

    @property
    def width(self) -> int:
        return 2 if self.categories is None else len(self.categories)

    def encode(self, table: Columns) -> np.ndarray:
        if self.categories is not None:
            return positions(table.column(self.column), self.categories)[:, None] == np.arange(self.width)
        values = (numbers(table, self.column, "data.inputs") - self.mean) / self.spread
        values = values.clip(-FURTHEST_DEVIATIONS, FURTHEST_DEVIATIONS)
        return np.stack([np.nan_to_num(values), np.isnan(values)], 1)


def fit_input(table: Columns, name: str, categorical: bool, training: np.ndarray) -> Input:
    texts, _ = categories(table.column(name).take(training))
    if not texts:
        raise UserError(f"data.inputs: {name} is empty for every training sample. Remove it.")
    # A few words among many numbers are a mistake, which `numbers` names.
    numeric = sum(map(is_numeric, texts))
    if not categorical and 2 * numeric > len(texts):
        values = numbers(table, name, "data.inputs", "Mend it, or name the column in data.categorical.")[training]
        known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
        return Input(name, None, float(known.mean()), float(known.std()) or 1.0)
    if len(texts) > MAX_CATEGORIES:
        raise UserError(f"data.inputs: {name} has {len(texts)} categories, and the limit is {MAX_CATEGORIES}.")
    return Input(name, texts)


def encode_inputs(table: Columns, inputs: list[Input]) -> np.ndarray | None:
    return np.hstack([each.encode(table) for each in inputs]).astype(np.float32) if inputs else None
