"""Writing and reading predictions.csv, and other tables as CSV."""

import csv
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from dualtrain.console import warn
from dualtrain.data.tables.formulas import escaped, escaped_key, unescaped
from dualtrain.system.outputs import RUN, replacing
from dualtrain.tasks.predictions import Predictions
from dualtrain.units import format_number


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
    ids, predictions, scores = [], list[str | None](), []
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(map(_whole, file))
        header = next(rows, [])
        names = [name.removeprefix("score_") for name in header[2:] if not name.startswith("prediction_")]
        by_target: dict[str, list[str | None]] = {
            name.removeprefix("prediction_"): [] for name in header[2 + len(names) :]
        }
        for row in rows:
            if len(row) != len(header) or len(row) < 2:
                raise ValueError(f"row {rows.line_num} has {len(row)} cells")
            cells = row[2 : 2 + len(names)]
            ids.append(unescaped(row[0]))
            for texts, text in zip([predictions, *by_target.values()], [row[1], *row[2 + len(names) :]], strict=True):
                texts.append(unescaped(text) if any(cells or [text]) else None)
            scores.append(np.array(cells, dtype) if any(cells) else np.full(len(names), np.nan, dtype))
    if not ids:
        raise ValueError("it is cut short")
    return Predictions(ids, predictions, names, np.array(scores), by_target)


def _whole(line: str) -> str:
    if not line.endswith(("\n", "\r")) or "\0" in line:
        raise ValueError("it is cut short")
    return line
