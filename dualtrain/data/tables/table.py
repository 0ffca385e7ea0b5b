"""Reading a CSV, TSV, JSON Lines or Parquet file as people save them. Every cell stays text."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from dualtrain.data.tables.formulas import unescaped
from dualtrain.data.tables.json_lines import is_json, read_json_lines
from dualtrain.data.tables.parquet import as_columns, read_parquet
from dualtrain.dataframes import Frame, as_arrow, is_frame
from dualtrain.errors import UserError
from dualtrain.system.addresses import checked
from dualtrain.system.retries import reason
from dualtrain.system.transfer import read_file

FRAME = Path("the frame")
"""What messages call one. Its images are looked for from the working directory."""
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ROWS_TO_JUDGE_BY = 200

_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[str]]
    rows: list[int]
    """The line of the file on which each row starts, from 1. In Parquet, the row's number."""
    header_row: int


def read_table(address: str | Path | Frame) -> Table:
    if is_frame(address):
        return _typed_table(FRAME, as_columns(FRAME, as_arrow(address)))
    path = Path(checked(address))
    try:
        data = read_file(checked(address))
    except OSError as error:
        raise UserError(f"Can't read {address}: {reason(error)}.") from error
    return parse_table(path, data)


def parse_table(path: Path, data: bytes) -> Table:
    if path.suffix.lower() in (".parquet", ".pq") or data[:4] == data[-4:] == b"PAR1":
        return _typed_table(path, read_parquet(path, data))
    lines = _lines(path, data)
    if (path.suffix.lower() in (".jsonl", ".ndjson") and any(map(str.strip, lines))) or is_json("".join(lines[:50])):
        return Table(path, *read_json_lines(path, lines), 0)
    return _text_table(path, lines)


def _typed_table(path: Path, columns: dict[str, list[str]]) -> Table:
    rows = [number for number, cells in enumerate(zip(*columns.values(), strict=True), 1) if any(cells)]
    if not rows:
        raise UserError(f"{path} has no rows. It needs one row per image.")
    return Table(path, {name: [cells[row - 1] for row in rows] for name, cells in columns.items()}, rows, 0)


def _text_table(path: Path, lines: list[str]) -> Table:
    rows = list(_split(path, lines, _separator(path, lines)))
    if not rows:
        raise UserError(f"{path} is empty. It needs a header row and one row per image.")
    start = _header_position(rows)
    (header_row, header), body = rows[start], rows[start + 1 :]
    if not body:
        raise UserError(f"{path} has no rows below its header. It needs one row per image.")
    for number, cells in body:
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, row {number}, has {len(cells)} cells, and the header in row {header_row} has "
                f"{len(header)}. Name every column, and put quotes round a cell that holds the separator."
            )

    columns: dict[str, list[str]] = {}
    for position, name in enumerate(header):
        column = [cells[position] if position < len(cells) else "" for _, cells in body]
        if not name and not any(column):
            continue
        name = name or f"column_{position + 1}"
        if name in columns:
            raise UserError(f"{path} has two columns named {name} in its header, row {header_row}. Rename one.")
        columns[name] = column
    return Table(path, columns, [number for number, _ in body], header_row)


def _lines(path: Path, data: bytes) -> list[str]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path} is not UTF-8 text (row {row}). Save it as CSV UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    # Run-length masks in a cell pass the csv module's limit, which exists only as a global.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    return io.StringIO(text, newline=None).readlines()


def _records(lines: list[str], separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, last line and cells of each row that is not empty."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    first = 1
    for raw in reader:
        cells = [unescaped(cell).strip() for cell in raw]
        if any(cells):
            yield first, reader.line_num, cells
        first = reader.line_num + 1


def _split(path: Path, lines: list[str], separator: str) -> Iterator[_Row]:
    for first, last, cells in _records(lines, separator):
        if last > first:
            # A stray quote would silently swallow the rows below it.
            try:
                next(csv.reader(lines[first - 1 : last], delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                raise UserError(f"{path}, row {first}, opens a quote and leaves it open. Close it.") from None
        yield first, cells


def _separator(path: Path, lines: list[str]) -> str:
    """The one that splits the most rows into the same number of cells."""
    scores = {}
    for separator in _SEPARATORS:
        widths = [len(cells) for _, _, cells in islice(_records(lines, separator), _ROWS_TO_JUDGE_BY)]
        split = [width for width in widths if width > 1]
        # In a table of one column, a few cells may hold a separator.
        if split and (widths[0] > 1 or 2 * len(split) >= len(widths)):
            width, count = Counter(split).most_common(1)[0]
            scores[separator] = (len(split), count, width)
    if not scores:
        return "\t"
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and "\t" not in best:
        raise UserError(
            f"The cells of {path} may be separated by {' or by '.join(_SEPARATORS[each] for each in best)}. "
            "Save it with quotes round the cells, or with tabs."
        )
    return "\t" if "\t" in best else best[0]


def _header_position(rows: list[_Row]) -> int:
    """The first row that names most columns. Titles and notes above it fill fewer."""
    sample = [cells for _, cells in rows[:_ROWS_TO_JUDGE_BY]]
    filled = Counter(position for cells in sample for position, cell in enumerate(cells) if cell)
    used = [position for position, count in filled.items() if 2 * count >= len(sample)]
    for start, (cells, below) in enumerate(pairwise([*sample, []])):
        if not any(cells[1:]) and any(below[1:]):
            continue
        unnamed = [position for position in used if position >= len(cells) or not cells[position]]
        spans = all(position < len(cells) for position in used)
        # pandas leaves its index column unnamed.
        if spans and (2 * len(unnamed) < len(used) or unnamed == [0]):
            return start
    return 0
