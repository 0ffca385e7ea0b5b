"""A column's text as categories and groups."""

from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.errors import UserError


class Columns(Protocol):
    @property
    def ids(self) -> pa.Array: ...

    def column(self, name: str) -> pa.Array:
        """Each sample's cell, as text."""
        ...


def categories(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """The distinct values in order (numbers by value), and each cell's position among them: -1 if it is blank."""
    values = [value for value in pc.unique(cells).to_pylist() if value and value.strip()]
    numeric = all(value.removeprefix("-").isdecimal() and len(value) < 1000 for value in values)
    values.sort(key=lambda value: (int(value) if numeric else 0, value))
    return values, positions(cells, values)


def positions(cells: pa.Array, values: list[str]) -> np.ndarray:
    return pc.index_in(cells, value_set=pa.array(values, cells.type)).fill_null(-1).to_numpy().astype(np.int32)


def refuse_blanks(table: Columns, blank: np.ndarray, name: str, key: str, remedy: str = "") -> None:
    if len(empty := np.flatnonzero(blank)):
        raise UserError(
            f"{key}: column {name} is empty for {len(empty)} of {len(blank)} samples "
            f"({', '.join(table.ids.take(empty[:5]).to_pylist())}). Fill them in, in data.table, or leave those "
            f"rows out with data.where.{name}.without=null.{remedy}"
        )


def groups(table: Columns, names: list[str], key: str, among: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The samples `among` grouped by these columns: each group's cells joined by `_`, and each sample's group."""
    columns = [categories(table.column(name)) for name in names]
    for name, (_, codes) in zip(names, columns, strict=True):
        refuse_blanks(table, (codes < 0) & np.isin(np.arange(len(codes)), among), name, key)
    keys, members = np.unique(np.stack([codes[among] for _, codes in columns], 1), axis=0, return_inverse=True)
    texts = ["_".join(values[code] for (values, _), code in zip(columns, row, strict=True)) for row in keys.tolist()]
    return texts, members.ravel()
