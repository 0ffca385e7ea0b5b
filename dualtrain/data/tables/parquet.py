"""A Parquet file's columns as the text that a CSV file of it would hold."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dualtrain.data.tables.numbers import unambiguous
from dualtrain.errors import UserError

_PANDAS_ROW_NUMBERS = "__index_level_0__"


def read_parquet(path: Path, data: bytes) -> dict[str, list[str]]:
    """Read a Parquet table as columns of text, without the columns that hold files."""
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        has_files = any(holds_bytes(field.type) and pa.types.is_struct(field.type) for field in file.schema_arrow)
        return as_columns(
            path,
            file.read(
                [field.name for field in file.schema_arrow if not holds_bytes(field.type)] if has_files else None
            ),
        )
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Save or copy it again.") from error


def holds_bytes(kind: pa.DataType) -> bool:
    """Whether a column holds bytes, by themselves or as Hugging Face's `{bytes, path}`."""
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def as_columns(path: Path, table: pa.Table) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for position, (name, values) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if name == _PANDAS_ROW_NUMBERS and pa.types.is_integer(values.type):
            continue
        name = name.strip() or f"column_{position + 1}"
        if name in columns:
            raise UserError(f"{path} has two columns named {name}. Rename one.")
        try:
            columns[name] = _as_text(values)
        except (pa.ArrowException, TypeError) as error:
            raise UserError(
                f"Column {name} of {path} holds {values.type}, which is not text or numbers. Drop it."
            ) from error
    return columns


def _as_text(values: pa.ChunkedArray) -> list[str]:
    if pa.types.is_nested(values.type):
        return ["" if cell is None else json.dumps(cell, ensure_ascii=False) for cell in values.to_pylist()]
    if pa.types.is_floating(values.type):
        # One missing cell makes pandas store whole numbers as floats, and Arrow writes large ones as 1e+10.
        pairs = zip(values.to_pylist(), values.cast(pa.string()).to_pylist(), strict=True)
        return unambiguous(
            ["" if text in (None, "nan") else str(int(cell)) if cell.is_integer() else text for cell, text in pairs]
        )
    return pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("").to_pylist()
