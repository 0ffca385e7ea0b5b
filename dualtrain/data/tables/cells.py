"""A column's text as categories or as numbers."""

import re
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.errors import UserError

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # Or three decimals: it can't be told.
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(["", "na", "n/a", "nan", "null", "none"], np.nan)


class Columns(Protocol):
    @property
    def ids(self) -> pa.Array: ...

    def column(self, name: str) -> pa.Array:
        """Each sample's cell, as text."""
        ...


def categories(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """The distinct values in order (numbers by value), and each cell's position among them: -1 if it is blank."""
    values = [value for value in pc.unique(cells).to_pylist() if value and value.strip()]
    numeric = all(value.removeprefix("-").isdecimal() for value in values)
    values.sort(key=lambda value: (int(value) if numeric else 0, value))
    return values, positions(cells, values)


def positions(cells: pa.Array, values: list[str]) -> np.ndarray:
    return pc.index_in(cells, value_set=pa.array(values, cells.type)).fill_null(-1).to_numpy().astype(np.int32)


def number(text: str) -> float | None:
    """NaN for a blank or a word for one, and None for other text."""
    text = text.strip().lower()
    if not _NUMBER.fullmatch(text) or _THOUSANDS.fullmatch(text):
        return _WORDS.get(text)
    value = float(text.replace(",", "."))
    return value if abs(value) < 1e30 else None


def numbers(table: Columns, name: str, key: str, remedy: str = "Mend it.") -> np.ndarray:
    """float64, with NaN for blank cells."""
    values, codes = categories(table.column(name))
    parsed = [number(value) for value in values]
    if None in parsed:
        wrong = parsed.index(None)
        sample = table.ids[int(np.argmax(codes == wrong))]
        raise UserError(f"{key}: {name} is {values[wrong]!r} for {sample}, which is not a plain number. {remedy}")
    return np.array([*parsed, np.nan], np.float64)[codes]


def refuse_blanks(table: Columns, blank: np.ndarray, name: str, key: str) -> None:
    if len(empty := np.flatnonzero(blank)):
        raise UserError(
            f"{key}: column {name} is empty for {len(empty)} of {len(blank)} samples "
            f"({', '.join(table.ids.take(empty[:5]).to_pylist())}). Fill them in, in data.table, or remove those "
            "rows and pack again."
        )


def groups(table: Columns, names: list[str], key: str, among: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The samples `among` grouped by these columns: each group's cells joined by `_`, and each sample's group."""
    columns = [categories(table.column(name)) for name in names]
    for name, (_, codes) in zip(names, columns, strict=True):
        refuse_blanks(table, (codes < 0) & np.isin(np.arange(len(codes)), among), name, key)
    keys, members = np.unique(np.stack([codes[among] for _, codes in columns], 1), axis=0, return_inverse=True)
    texts = ["_".join(values[code] for (values, _), code in zip(columns, row, strict=True)) for row in keys.tolist()]
    return texts, members.ravel()
