"""The predictions table: `id`, `prediction`, then one score per class."""

import csv
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from dualtrain.console import warn
from dualtrain.data.tables.formulas import escaped, escaped_key, unescaped
from dualtrain.data.targets import LabelSpace
from dualtrain.evaluation.retrieval import RANKS, Matches
from dualtrain.evaluation.scores import decide, decide_each
from dualtrain.system.outputs import RUN, replacing
from dualtrain.units import format_number

LEADING_COLUMNS = ("id", "prediction")


@dataclass(frozen=True)
class Predictions:
    ids: Sequence[str]
    predictions: Sequence[str | None]
    """None for a sample that could not be read."""
    names: Sequence[str]
    scores: np.ndarray
    """[ids, names], with NaN for such a sample."""
    by_target: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """A multi-target task's predictions, which also get a column each."""

    @classmethod
    def of(cls, target: LabelSpace, ids: Sequence[str], scores: np.ndarray, threshold: float = 0.5) -> "Predictions":
        """A row without scores gets no prediction."""
        scored = ~np.isnan(scores).all(1)
        by_target = {name: _where(scored, texts) for name, texts in decide_each(target, scores).items()}
        return cls(ids, _where(scored, decide(target, scores, threshold)), target.names, scores, by_target)

    @classmethod
    def of_matches(
        cls, ids: Sequence[str], matches: Matches, names: list[str], new_label: str, readable: np.ndarray
    ) -> "Predictions":
        """Retrieval's five identities, with their similarities."""
        similarities = np.where(readable[:, None], matches.similarities, np.nan).astype(np.float32)
        return cls(ids, _where(readable, matches.texts(names, new_label)), RANKS, similarities)

    def to_arrow(self) -> pa.Table:
        """What could not be predicted is null."""
        columns = dict(zip(LEADING_COLUMNS, (self.ids, self.predictions), strict=True))
        for name, column in zip(self.names, self.scores.T, strict=True):
            columns[f"score_{name}"] = pa.array(column, from_pandas=True)
        return pa.table(columns | {f"prediction_{name}": each for name, each in self.by_target.items()})


def _where(kept: np.ndarray, texts: Sequence[str]) -> list[str | None]:
    return [text if keep else None for text, keep in zip(texts, kept.tolist(), strict=True)]


NO_PREDICTIONS = Predictions([], [], [], np.empty((0, 0)))


def write_predictions(path: Path, table: Predictions, kind: str = RUN) -> None:
    write_table(path, table.to_arrow(), kind)


def write_table(path: Path, table: pa.Table, kind: str, keeps_ids: bool = False) -> None:
    """Write CSV, with a blank cell for a null. With `keeps_ids`, the first column is for another program to match."""
    changed: set[str] = set()

    def cell(value: str | float, escape: Callable[[str], str] = escaped) -> str:
        if not isinstance(value, str):
            return format_number(value)
        if (text := escape(value)) != value:
            changed.add(value)
        return text

    with replacing(path, kind) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, table.column_names))
        for first, *others in zip(*map(_cells, table.columns), strict=True):
            writer.writerow([cell(first, escaped_key if keeps_ids else escaped), *map(cell, others)])
    if changed:
        warn(f"{path} has a ' before {len(changed)} text(s) that a spreadsheet would run, such as {min(changed)}")


def _cells(column: pa.ChunkedArray) -> Iterable[str | float]:
    """NumPy's scalars, which keep a float32 as short as it is."""
    if not column.null_count:
        return column.to_numpy()
    return ("" if null else cell for cell, null in zip(column.to_numpy(), column.is_null().to_numpy(), strict=True))


def read_predictions(path: Path, dtype: type[np.floating] = np.float64) -> Predictions:
    """A table that `write_predictions` wrote. Raises ValueError if it is damaged.

    Each row's scores become numbers as it is read, since as text they take over ten times the memory.
    """
    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
    ids, predictions, scores = [], [], []
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(map(_whole, file))
        header = next(rows, [])
        names = [name.removeprefix("score_") for name in header[2:] if not name.startswith("prediction_")]
        for row in rows:
            if len(row) != len(header) or not names:
                raise ValueError(f"row {rows.line_num} has {len(row)} cells")
            cells = row[2 : 2 + len(names)]
            ids.append(unescaped(row[0]))
            predictions.append(unescaped(row[1]) if any(cells) else None)
            scores.append(np.array(cells, dtype) if any(cells) else np.full(len(names), np.nan, dtype))
    if not ids:
        raise ValueError("it is cut short")
    return Predictions(ids, predictions, names, np.array(scores))


def check_columns(table: Predictions, target: LabelSpace) -> None:
    """Raise ValueError unless the table has the scores of this target, in their order."""
    if list(table.names) != (list(RANKS) if target.kind == "retrieval" else target.names):
        raise ValueError("columns are missing or have moved")


def _whole(line: str) -> str:
    if not line.endswith(("\n", "\r")) or "\0" in line:
        raise ValueError("it is cut short")
    return line
