"""The predictions table: `id`, `prediction`, then one score per class."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from dualtrain.console import warn
from dualtrain.data.targets import LabelSpace
from dualtrain.evaluation.scores import decide, decide_each
from dualtrain.storage.atomic import replacing
from dualtrain.units import format_number

LEADING_COLUMNS = ("id", "prediction")
# A leading sign alone is left as it is, since -1 is a common label and -x7Q a common id.
_FORMULA = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)


@dataclass(frozen=True)
class Predictions:
    ids: Sequence[str]
    predictions: Sequence[str]
    names: Sequence[str]
    scores: np.ndarray
    """[ids, names]"""
    by_target: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A multi-target task's predictions, which also get a column each."""

    @classmethod
    def of(cls, target: LabelSpace, ids: Sequence[str], scores: np.ndarray, threshold: float = 0.5) -> "Predictions":
        return cls(ids, decide(target, scores, threshold), target.names, scores, decide_each(target, scores))

    def to_arrow(self) -> pa.Table:
        scores = {f"score_{name}": column for name, column in zip(self.names, self.scores.T, strict=True)}
        return pa.table(
            dict(zip(LEADING_COLUMNS, (self.ids, self.predictions), strict=True))
            | scores
            | {f"prediction_{name}": each for name, each in self.by_target.items()}
        )


NO_PREDICTIONS = Predictions([], [], [], np.empty((0, 0)))


def write_predictions(path: Path, table: Predictions) -> None:
    header = [*LEADING_COLUMNS, *(f"score_{name}" for name in table.names)]
    header += [f"prediction_{name}" for name in table.by_target]
    rows = zip(table.ids, table.predictions, table.scores, *table.by_target.values(), strict=True)
    write_rows(path, header, ([name, prediction, *row, *more] for name, prediction, row, *more in rows))


def write_table(path: Path, table: pa.Table) -> None:
    write_rows(path, table.column_names, zip(*(column.to_numpy() for column in table.columns), strict=True))


def as_written(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    formulas: set[str] = set()

    def cell(value: str | float) -> str:
        if not isinstance(value, str):
            return format_number(value)
        if (text := as_written(value)) != value:
            formulas.add(value)
        return text

    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, header))
        writer.writerows(map(cell, row) for row in rows)
    if formulas:
        warn(f"{path} has a ' before {len(formulas)} text(s) that a spreadsheet would run, such as {min(formulas)}")


def read_predictions(path: Path) -> Predictions:
    """A table that `write_predictions` wrote. Texts keep any leading '. Raises ValueError if it is damaged."""
    data = path.read_bytes()
    if not data.endswith(b"\n") or b"\0" in data:
        raise ValueError("it is cut short")
    csv.field_size_limit(max(csv.field_size_limit(), len(data)))
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    names = [name.removeprefix("score_") for name in header[2:] if not name.startswith("prediction_")]
    scores = np.array([row[2 : len(row) - len(header) + 2 + len(names)] for row in rows], float)
    return Predictions([row[0] for row in rows], [row[1] for row in rows], names, scores)
