"""A JSON Lines file, or a JSON list of objects, as the text that a CSV file of it would hold."""

import json
import re
from pathlib import Path
from typing import Any

from dualtrain.data.tables.numbers import unambiguous
from dualtrain.errors import UserError


def is_json(text: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"', text) is not None


def read_json_lines(path: Path, lines: list[str]) -> tuple[dict[str, list[str]], list[int]]:
    """Read JSON Lines, or a JSON list, as columns. Also return each row's line, or its place in the list."""
    if (text := "".join(lines)).lstrip().startswith("["):
        rows = dict(enumerate(_parsed(path, text, 1), 1))
    else:
        rows = {number: _parsed(path, line, number) for number, line in enumerate(lines, 1) if line.strip()}
    for number, row in rows.items():
        if not isinstance(row, dict):
            raise UserError(f'{path}, row {number}, is not an object such as {{"file_name": "1.jpg"}}. Mend it.')
    names = dict.fromkeys(name for row in rows.values() for name in row)
    columns = {name: [_plain_cell(row.get(name)) for row in rows.values()] for name in names}
    for name in names:
        if not any(isinstance(row.get(name), str) for row in rows.values()):
            columns[name] = unambiguous(columns[name])
    try:
        "".join([*columns, *(cell for cells in columns.values() for cell in cells)]).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{path} holds half of a character, {error.object[error.start]!a}. Mend it.") from None
    return columns, list(rows)


def as_cell(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _plain_cell(value: Any) -> str:
    """One missing cell makes pandas write whole numbers as floats."""
    if isinstance(value, float):
        value = None if value != value else int(value) if value.is_integer() and abs(value) < 2**53 else value
    return as_cell(value).strip()


def _parsed(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UserError(
            f"{path}, row {line}, is not JSON ({getattr(error, 'msg', error)}). Write one whole object on each line."
        ) from None
