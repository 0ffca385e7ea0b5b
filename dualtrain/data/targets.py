"""Label columns as the numbers that a model learns."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np

from dualtrain.data.class_names import in_order, read_classes, spellings
from dualtrain.data.label_lists import read_lists, split_cells
from dualtrain.data.presence import read_presence
from dualtrain.data.tables.cells import Columns, categories, refuse_blanks
from dualtrain.data.tables.numbers import numbers, read_numbers
from dualtrain.errors import UserError, quoted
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
    separator: str = " "
    """Between the labels or values of one prediction."""
    columns: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """Of a multi-target task: each column, and how many of the names, which read `column=class`, are its classes."""
    ranges: list[list[float]] = field(default_factory=list)
    """Of regression columns: the least and the greatest label of the whole data set, which bound kappa's grades."""

    @classmethod
    def of_columns(cls, classes: dict[str, list[str]], separator: str = " ") -> "LabelSpace":
        names = [f"{column}={name}" for column, own in classes.items() for name in own]
        return cls(
            "multitarget", names, separator=separator, columns=list(classes), sizes=list(map(len, classes.values()))
        )

    @property
    def parts(self) -> list[tuple[slice, "LabelSpace"]]:
        """Each of those columns' outputs, as a multi-class target."""
        places = [slice(*each) for each in pairwise([0, *accumulate(self.sizes)])]
        return [
            (place, LabelSpace("multiclass", [name[len(column) + 1 :] for name in self.names[place]]))
            for column, place in zip(self.columns, places, strict=True)
        ]

    @property
    def even_chances(self) -> np.ndarray:
        """Each name's probability if nothing is known."""
        if self.kind == "multitarget":
            return 1 / np.repeat(self.sizes, self.sizes)
        return np.full(len(self.names), 0.5 if self.kind == "multilabel" else 1 / len(self.names))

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
        """A copy with the statistics of the training samples' `values`."""
        known = np.maximum(1, (~np.isnan(values)).sum(0))
        if self.indexed:
            counts = np.bincount(values[~np.isnan(values)].astype(int), minlength=len(self.names))
            return replace(self, counts=counts.tolist(), samples=int(known[0]))
        means = np.nansum(values, 0, np.float64) / known
        spreads = np.sqrt(np.nansum((values - means) ** 2, 0) / known) if self.kind == "regression" else np.empty(0)
        means = np.array([1 - means[0], means[0]]) if self.kind == "binary" else means
        sums = means * len(values)
        counts = (sums if self.kind == "regression" else sums.round(6)).tolist()
        return replace(self, counts=counts, samples=len(values), spreads=np.where(spreads > 0, spreads, 1).tolist())

    def learned(self, values: np.ndarray) -> np.ndarray:
        return (values - self.means) / self.spreads if self.kind == "regression" else values


def read_target(table: Columns, columns: list[str], kind: str, key: str, task: Task) -> tuple[LabelSpace, np.ndarray]:
    """The values are [samples, width], with NaN for a blank cell."""
    if len(columns) > 1 and kind in ("binary", "retrieval"):
        raise UserError(f"{key}: a {kind} task takes one column, not {', '.join(columns)}.")
    if len(set(columns)) < len(columns):
        raise UserError(f"{key} names a column twice. Remove one.")
    by_columns = LabelSpace(kind, columns, separator=task.separator or " ")
    if kind == "regression":
        values = np.stack([numbers(table, name, key) for name in columns], 1)
        ranges = np.column_stack([np.fmin.reduce(values), np.fmax.reduce(values)])
        return replace(by_columns, ranges=np.nan_to_num(ranges).tolist()), values
    if kind == "multitarget":
        return _several(table, columns, key, by_columns.separator)
    if len(columns) > 1:
        values = np.stack([read_shares(table, name, key) for name in columns], 1)
        return by_columns, _normalised(table, values, columns, key) if kind == "multiclass" else values
    if kind == "multilabel":
        return _listed(*categories(table.column(columns[0])), task.separator, key)
    names, codes = read_classes(table.column(columns[0]))
    positive = task.positive if key == "data.label" else None
    if kind == "binary" and (found := _yes_or_no(names, codes, positive)):
        return found
    if len(names) < 2:
        refuse_blanks(table, codes < 0, columns[0], key)
        raise UserError(f"{key}: every sample's {columns[0]} is {quoted(names)}; training needs two classes.")
    if kind == "binary":
        return _binary(table, columns[0], key, positive)
    return LabelSpace(kind, names, indexed=True), np.where(codes < 0, np.nan, codes).astype(np.float32)[:, None]


def _several(table: Columns, columns: list[str], key: str, separator: str) -> tuple[LabelSpace, np.ndarray]:
    found = {name: read_classes(table.column(name)) for name in columns}
    for name, (classes, _) in found.items():
        if len(classes) < 2:
            raise UserError(
                f"{key}: every sample's {name} is {quoted(classes) or 'blank'}; training needs two classes."
            )
    target = LabelSpace.of_columns({name: classes for name, (classes, _) in found.items()}, separator)
    if len(target.names) * len(table.ids) > MAX_DENSE_CELLS:
        raise UserError(
            f"{key} holds {len(target.names):,} classes for {len(table.ids):,} samples, and the limit is "
            f"{MAX_DENSE_CELLS:,} pairs of them. Is one column a column of ids?"
        )
    return target, np.hstack([one_hot(codes, len(classes)) for classes, codes in found.values()])


def one_hot(codes: np.ndarray, size: int) -> np.ndarray:
    """A blank cell's row is NaN."""
    return np.where(codes[:, None] < 0, np.float32(np.nan), codes[:, None] == np.arange(size))


def read_presences(names: list[str], codes: np.ndarray) -> np.ndarray | None:
    """Read yes or no as 1 or 0, or return None. In a column that holds only ticks, a blank means no."""
    values = read_presence(names)
    return None if values is None else np.array([*values, 0 if all(values) else np.nan])[codes]


def _yes_or_no(names: list[str], codes: np.ndarray, positive: str | None) -> tuple[LabelSpace, np.ndarray] | None:
    """Each class is called as its first spelling."""
    meanings, values = read_presence(names), read_presences(names, codes)
    if meanings is None or values is None or not {0, 1} <= set(values.tolist()):
        return None
    classes = [names[meanings.index(0)] if 0 in meanings else "0" if names == ["1"] else "no", names[meanings.index(1)]]
    if positive is not None and positive not in names:
        return None
    flipped = positive is not None and not meanings[names.index(positive)]
    return LabelSpace("binary", classes[::-1] if flipped else classes), (1 - values if flipped else values)[:, None]


def read_shares(table: Columns, name: str, key: str) -> np.ndarray:
    if (present := read_presences(*categories(table.column(name)))) is not None:
        return present
    values = numbers(table, name, key, "Write 1 and 0, or yes and no.")
    if len(wrong := np.flatnonzero((values < 0) | (values > 1))):
        raise UserError(
            f"{key}: {name} is {values[wrong[0]]:g} for {table.ids[wrong[0]]}, and must lie from 0 to 1. "
            "Mend it, say what it stands for in data.label_map, or choose another task.kind."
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
    names, codes = read_classes(table.column(name))
    parsed = read_numbers(names)
    numeric = positive is None and all(value is not None and not (value < 0 or value > 1) for value in parsed)
    if numeric and len(set(filter(lambda value: value == value, parsed))) > 1:
        return LabelSpace("binary", names if parsed == [0, 1] else ["0", "1"]), read_shares(table, name, key)[:, None]
    if len(names) != 2 or positive not in (None, *names):
        need = "two classes, or numbers from 0 to 1" if len(names) != 2 else f"task.positive {positive!r} among them"
        raise UserError(f"{key}: {name} holds {quoted(names)}, and a binary task needs {need}.")
    flipped = positive == names[0]
    values = np.where(codes < 0, np.nan, 1 - codes if flipped else codes)
    return LabelSpace("binary", names[::-1] if flipped else names), values[:, None]


def _listed(cells: list[str], codes: np.ndarray, separator: str | None, key: str) -> tuple[LabelSpace, np.ndarray]:
    """Cells such as `rust scab`. A blank one has no label."""
    lists, separator = read_lists(cells) if separator is None else (split_cells(cells, separator), separator)
    spelling = spellings({name for labels in lists for name in labels})
    names = in_order(set(spelling.values()))
    if not names or len(names) * len(codes) > MAX_DENSE_CELLS:
        raise UserError(
            f"{key} holds {len(names)} labels for {len(codes)} samples; from 1 to {MAX_DENSE_CELLS:,} pairs of them "
            "are possible. Check task.separator."
        )
    places, rows = {name: place for place, name in enumerate(names)}, np.zeros((len(cells) + 1, len(names)), np.float32)
    for row, labels in zip(rows, lists, strict=False):
        row[[places[spelling[name]] for name in labels]] = 1
    return LabelSpace("multilabel", names, separator=separator), rows[codes]


def strata(target: LabelSpace, values: np.ndarray) -> np.ndarray:
    """A class for each sample, by which folds and subsets are balanced."""
    if target.kind in ("multilabel", "multitarget"):  # The rarest of its labels.
        present = values >= 0.5
        rarity = np.where(present, present.sum(0, dtype=np.int32), np.int32(len(values) + 1))
        return np.where(present.any(1), rarity.argmin(1), values.shape[1]).astype(np.int32)
    if (blank := np.isnan(values[:, 0])).any():  # They form one more.
        known = strata(target, values[~blank])
        classes = np.full(len(values), known.max() + 1, np.int32)
        classes[~blank] = known
        return classes
    if target.kind == "regression":
        bins = min(10, max(1, len(values) // 20))
        return np.searchsorted(np.quantile(values[:, 0], np.arange(1, bins) / bins), values[:, 0]).astype(np.int32)
    return (values[:, 0] + 0.5 if target.width == 1 else values.argmax(1)).astype(np.int32)
