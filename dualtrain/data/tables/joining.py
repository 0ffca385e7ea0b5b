"""`data.table`: more columns for packed images, with no repacking."""

import unicodedata
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.data.indexed import find_column
from dualtrain.data.tables.table import Table
from dualtrain.errors import UserError


def join_table(
    table: Table, key: str | None, ids: pa.Array, packed: dict[str, pa.Array], notes: list[str]
) -> tuple[dict[str, pa.Array], np.ndarray]:
    """The table's other columns with one cell per image, and a mask of the images that have a row.

    An image without a row keeps its packed cells.
    """
    cells = {name: pa.array(column, pa.string()) for name, column in table.columns.items()}
    key = _id_column(table, cells, ids) if key is None else find_column(key, list(cells), table.path)
    _check_unique(table, key)
    keys = _composed(cells[key])
    by_folded = {name.casefold(): name for name in packed}
    # A key such as patient_id is matched with the packed column of its name, and any other with the ids.
    candidates = [packed[by_folded[key.casefold()]]] if key.casefold() in by_folded else []
    matches = (pc.index_in(_composed(side), value_set=keys) for side in (*candidates, ids))
    rows = min(matches, key=lambda rows: rows.null_count)
    if rows.null_count == len(rows):
        raise UserError(
            f"data.table: no cell of column {key} in {table.path}, such as {cells[key][0]}, is a sample's id, such as "
            f"{ids[0]}, or a packed cell of that column. Write the ids as they were packed, or set data.table_key."
        )
    if len(unused := np.setdiff1d(np.arange(len(table.rows)), rows.drop_null().to_numpy())):
        notes.append(f"{len(unused)} rows of {table.path} match no image, such as row {table.rows[unused[0]]}.")
    joined = {}
    for name in (name for name in cells if name != key):
        alike = by_folded.get(name.casefold(), name)
        own = name if name in packed or alike in cells else alike  # `A` beside `a` is a column of its own.
        joined[own] = pc.coalesce(cells[name].take(rows), packed.get(own, ""))
    return joined, rows.is_valid().to_numpy(zero_copy_only=False)


def _composed(cells: pa.Array) -> pa.Array:
    """macOS stores an accent apart from its letter, in file names and so in ids, and most tables don't."""
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return cells
    return pa.array([unicodedata.normalize("NFC", cell) for cell in cells.to_pylist()], pa.string())


def _id_column(table: Table, cells: dict[str, pa.Array], ids: pa.Array) -> str:
    ids = _composed(ids)
    # Distinct cells, or labels 0 and 1 would pass for ids.
    distinct = {name: _composed(pc.unique(column)) for name, column in cells.items()}
    found = {name: pc.sum(pc.is_in(column, value_set=ids)).as_py() for name, column in distinct.items()}
    best = [name for name, count in found.items() if count == max(found.values())]
    if not found[best[0]]:
        raise UserError(
            f"data.table: no column of {table.path} holds the samples' ids, such as {ids[0]}. Write the ids as they "
            "were packed, or name a column that both have in data.table_key."
        )
    if any(not cells[name].equals(cells[best[0]]) for name in best):
        raise UserError(f"data.table: {' and '.join(best)} of {table.path} each hold ids. Choose with data.table_key.")
    return best[0]


def _check_unique(table: Table, key: str) -> None:
    rows = defaultdict(list)
    for row, cell in zip(table.rows, table.columns[key], strict=True):
        rows[unicodedata.normalize("NFC", cell)].append(row)
    if "" in rows:
        raise UserError(f"data.table: {key} is empty in row {rows[''][0]} of {table.path}. Fill it in.")
    repeated = [f"{cell} in rows {', '.join(map(str, each[:10]))}" for cell, each in rows.items() if len(each) > 1]
    if repeated:
        raise UserError(
            f"data.table: {table.path} has {len(repeated)} duplicates in column {key}: {'; '.join(repeated[:10])}. "
            "Keep one row for each."
        )
