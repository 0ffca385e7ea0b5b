"""Label columns as the numbers that a model learns."""

from dataclasses import dataclass, field, replace

import numpy as np

from dualtrain.data.tables.cells import Columns, categories, number, numbers, refuse_blanks
from dualtrain.errors import UserError
from dualtrain.recipe.task import Task

MAX_DENSE_CELLS = 200_000_000


@dataclass(frozen=True)
class LabelSpace:
    kind: str
    names: list[str]
    """Its classes, labels or regression columns."""
    indexed: bool = False
    """A sample's target is one number, its class's position. Otherwise it has one number for each output."""
    counts: list[float] = field(default_factory=list)
    """For each name, the sum of the training samples' targets."""
    samples: int = 1
    spreads: list[float] = field(default_factory=list)
    """Of regression columns, which the model learns standardised."""

    @property
    def outputs(self) -> int:
        return 1 if self.kind == "binary" else len(self.names)

    @property
    def width(self) -> int:
        return 1 if self.indexed else self.outputs

    @property
    def means(self) -> np.ndarray:
        """The scores of a sample of which nothing is known."""
        return np.array(self.counts) / self.samples

    def fitted(self, values: np.ndarray) -> "LabelSpace":
        """With the statistics of the training samples' `values`."""
        known = np.maximum(1, (~np.isnan(values)).sum(0))
        if self.indexed:
            counts = np.bincount(values[~np.isnan(values)].astype(int), minlength=len(self.names))
            return replace(self, counts=counts.tolist(), samples=int(known[0]))
        means = np.nansum(values, 0, np.float64) / known
        spreads = np.sqrt(np.nansum((values - means) ** 2, 0) / known) if self.kind == "regression" else np.empty(0)
        means = np.array([1 - means[0], means[0]]) if self.kind == "binary" else means
        counts = (means * len(values)).round(6).tolist()
        return replace(self, counts=counts, samples=len(values), spreads=np.where(spreads > 0, spreads, 1).tolist())

    def learned(self, values: np.ndarray) -> np.ndarray:
        return (values - self.means) / self.spreads if self.kind == "regression" else values


def read_target(table: Columns, columns: list[str], kind: str, key: str, task: Task) -> tuple[LabelSpace, np.ndarray]:
    """The values are [samples, width], with NaN for a blank cell."""
    if len(columns) > 1 and kind in ("binary", "retrieval"):
        raise UserError(f"{key}: a {kind} task takes one column, not {', '.join(columns)}.")
    if kind == "regression":
        return LabelSpace(kind, columns), np.stack([numbers(table, name, key) for name in columns], 1)
    if len(columns) > 1:
        values = np.stack([_shares(table, name, key) for name in columns], 1)
        return LabelSpace(kind, columns), _normalised(table, values, columns, key) if kind == "multiclass" else values
    names, codes = categories(table.column(columns[0]))
    if kind == "multilabel":
        return _listed(names, codes, task.separator, key)
    if len(names) < 2:
        refuse_blanks(table, codes < 0, columns[0], key)
        raise UserError(f"{key}: every sample's {columns[0]} is {names[0]!r}; training needs two classes.")
    if kind == "binary":
        return _binary(table, columns[0], key, task.positive if key == "data.label" else None)
    return LabelSpace(kind, names, indexed=True), np.where(codes < 0, np.nan, codes).astype(np.float32)[:, None]


def look_alikes(names: list[str]) -> list[list[str]]:
    """Classes that differ only by letter case, spaces or a number's form."""
    forms: dict[object, list[str]] = {}
    for name in names:
        value = number(name) if "." in name else float(name) if name.isdecimal() and str(int(name)) == name else None
        forms.setdefault(" ".join(name.casefold().split()) if value is None else value, []).append(name)
    return [group for group in forms.values() if len(group) > 1]


def _shares(table: Columns, name: str, key: str) -> np.ndarray:
    values = numbers(table, name, key)
    if len(wrong := np.flatnonzero((values < 0) | (values > 1))):
        raise UserError(
            f"{key}: {name} is {values[wrong[0]]:g} for {table.ids[wrong[0]]}, and must lie from 0 to 1. "
            "Mend it, or choose another task.kind."
        )
    return values


def _normalised(table: Columns, values: np.ndarray, columns: list[str], key: str) -> np.ndarray:
    totals = values.sum(1, keepdims=True)
    if len(wrong := np.flatnonzero(np.abs(totals - 1) > 0.05)):
        raise UserError(
            f"{key}: {', '.join(columns)} add up to {totals[wrong[0], 0]:g} for {table.ids[wrong[0]]}, and soft labels "
            "must add up to 1. Mend that, or set task.kind=multilabel."
        )
    return values / totals


def _binary(table: Columns, name: str, key: str, positive: str | None) -> tuple[LabelSpace, np.ndarray]:
    names, codes = categories(table.column(name))
    parsed = [number(text) for text in names]
    numeric = positive is None and all(value is not None and not (value < 0 or value > 1) for value in parsed)
    if numeric and len(set(filter(lambda value: value == value, parsed))) > 1:
        return LabelSpace("binary", names if parsed == [0, 1] else ["0", "1"]), _shares(table, name, key)[:, None]
    if len(names) != 2 or positive not in (None, *names):
        need = "two classes, or numbers from 0 to 1" if len(names) != 2 else f"task.positive {positive!r} among them"
        raise UserError(f"{key}: {name} holds {', '.join(map(repr, names[:6]))}, and a binary task needs {need}.")
    flipped = positive == names[0]
    values = np.where(codes < 0, np.nan, 1 - codes if flipped else codes)
    return LabelSpace("binary", names[::-1] if flipped else names), values[:, None]


def _listed(cells: list[str], codes: np.ndarray, separator: str, key: str) -> tuple[LabelSpace, np.ndarray]:
    """Cells such as `rust scab`. A blank one has no label."""
    lists = [[part.strip() for part in cell.split(separator) if part.strip()] for cell in cells]
    names = sorted({name for labels in lists for name in labels})
    if not names or len(names) * len(codes) > MAX_DENSE_CELLS:
        raise UserError(
            f"{key} holds {len(names)} labels for {len(codes)} samples; from 1 to {MAX_DENSE_CELLS:,} pairs of them "
            "are possible. Check task.separator."
        )
    places, rows = {name: place for place, name in enumerate(names)}, np.zeros((len(cells) + 1, len(names)), np.float32)
    for row, labels in zip(rows, lists, strict=False):
        row[[places[name] for name in labels]] = 1
    return LabelSpace("multilabel", names), rows[codes]


def strata(target: LabelSpace, values: np.ndarray) -> np.ndarray:
    """A class for each sample, by which folds and subsets are balanced."""
    if target.kind == "regression":
        bins = min(10, max(1, len(values) // 20))
        return np.searchsorted(np.quantile(values[:, 0], np.arange(1, bins) / bins), values[:, 0]).astype(np.int32)
    if target.kind == "multilabel":  # The rarest of its labels.
        present = values >= 0.5
        rarity = np.where(present, present.sum(0, dtype=np.int32), np.int32(len(values) + 1))
        return np.where(present.any(1), rarity.argmin(1), values.shape[1]).astype(np.int32)
    return (values[:, 0] + 0.5 if target.width == 1 else values.argmax(1)).astype(np.int32)
