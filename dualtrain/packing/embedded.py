"""Samples from Parquet files that hold their images, as Hugging Face's data sets do."""

import json
import threading
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.data.indexed import find_column
from dualtrain.data.roles import role_in
from dualtrain.data.tables.parquet import as_columns, holds_bytes
from dualtrain.errors import UserError
from dualtrain.images.held import HeldFile
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.survey import header_of
from dualtrain.packing.samples import Samples

_ONE_READER = threading.Lock()


class _Images:
    """An archive whose names are FILE/ROW, from row 1."""

    def __init__(self, source: Path, files: dict[str, Path], column: str) -> None:
        self.path, self._column = source.absolute(), column
        self._files = {name: file.absolute() for name, file in files.items()}
        self._starts = {name: _group_starts(pq.read_metadata(file)) for name, file in files.items()}
        self.names = [f"{name}/{row + 1}" for name, starts in self._starts.items() for row in range(starts[-1])]

    def read(self, name: str) -> bytes:
        key, _, number = name.rpartition("/")
        row, starts, file = int(number) - 1, self._starts[key], self._files[key]
        group = bisect_right(starts, row) - 1
        try:
            with _ONE_READER:
                cell = _row_group(file, file.stat().st_mtime_ns, self._column, group)[row - starts[group]].as_py()
        except pa.ArrowException as error:
            raise UnreadableImage(f"damaged in the Parquet file ({error})") from None
        if isinstance(cell, dict) and not cell["bytes"] and cell.get("path"):
            return (file.parent / cell["path"]).read_bytes()
        if not (data := cell["bytes"] if isinstance(cell, dict) else cell):
            raise UnreadableImage("its cell is empty")
        return data


@lru_cache(2)
def _row_group(file: Path, version: int, column: str, group: int) -> pa.ChunkedArray:
    return pq.ParquetFile(file).read_row_group(group, [column], use_threads=False)[column]


def _group_starts(metadata: Any) -> list[int]:
    return [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]


def image_columns(file: Path) -> list[str]:
    """The columns of a Parquet file that hold images. Empty for any other file."""
    with suppress(pa.ArrowException, OSError):
        parquet = pq.ParquetFile(file)
        fields = [field for field in parquet.schema_arrow if holds_bytes(field.type)]
        return [field.name for field in fields if pa.types.is_struct(field.type) or _holds_images(parquet, field.name)]
    return []


def _holds_images(parquet: pq.ParquetFile, column: str) -> bool:
    """Bytes may also be text or a checksum."""
    cells = (cell for batch in islice(parquet.iter_batches(8, columns=[column]), 1) for cell in batch[0].to_pylist())
    return any(header_of(HeldFile("", cell or b"")) for cell in cells)


def count_rows(files: Iterable[Path]) -> int:
    return sum(pq.read_metadata(file).num_rows for file in files)


def embedded_samples(source: Path, files: dict[str, Path], image_column: str | None) -> Samples:
    """`files` are by their paths from the source."""
    candidates = image_columns(next(iter(files.values())))
    if image_column is None and len(candidates) > 1 and "image" not in candidates:
        raise UserError(
            f"The columns {' and '.join(candidates)} of {source} each hold files. Choose with --image-column."
        )
    column = find_column(
        image_column or ("image" if "image" in candidates else candidates[0]), candidates, f"Among its images, {source}"
    )
    images, tables = _Images(source, files, column), [_cells(name, file, column) for name, file in files.items()]
    if not images.names:
        raise UserError(f"{source} has no rows. It needs one row per image.")
    names = dict.fromkeys(name for table in tables for name in table)
    columns = {
        name: [cell for table in tables for cell in table.get(name, [""] * len(table[column]))] for name in names
    }
    paths = columns.pop(column)
    roles: list[str] = [role_in(name.rpartition("/")[0]) or "" for name in images.names]
    if len(set(roles)) > 1:
        columns.setdefault("split", roles)
    ids = paths if all(paths) and len(set(paths)) == len(paths) else images.names
    notes = [f"Column {other} of {source} holds files too, and is left out." for other in candidates if other != column]
    rows = [int(name.rpartition("/")[2]) for name in images.names]
    return Samples(source, images.names, ids, columns, column, rows, images, notes)


def _cells(name: str, file: Path, column: str) -> dict[str, list[str]]:
    """The other columns, and under `column` the images' own names."""
    if column not in (with_files := image_columns(file)):
        raise UserError(f"{file} has no images in a column {column}, as the files beside it have. Move it away.")
    try:
        parquet = pq.ParquetFile(file)
        schema = parquet.schema_arrow
        cells = as_columns(file, parquet.read([name for name in schema.names if name not in with_files]))
        kind, cells[column] = schema.field(column).type, [""] * parquet.metadata.num_rows
        if pa.types.is_struct(kind) and kind.get_field_index("path") >= 0:
            cells[column] = [
                (cell or {}).get("path") or "" for cell in parquet.read([f"{column}.path"])[column].to_pylist()
            ]
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} is not a whole Parquet file ({error}). Save or copy it again.") from error
    for label, classes in _class_names(schema).items():
        cells[label] = [_named(cell, classes) for cell in cells[label]]
    return cells


def _named(cell: str, classes: dict[str, str]) -> str:
    if not cell.startswith("["):
        return classes.get(cell, cell)
    return json.dumps([classes.get(str(number), number) for number in json.loads(cell)], ensure_ascii=False)


def _class_names(schema: pa.Schema) -> dict[str, dict[str, str]]:
    """Hugging Face stores a class as its number, and -1 for none."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: {"-1": ""} | {str(number): str(text) for number, text in enumerate(feature["names"])}
            for name, feature in ((name, _element(feature)) for name, feature in features.items())
            if name in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _element(feature: Any) -> Any:
    """Of a list, the feature of its items."""
    if isinstance(feature, list):
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) else feature
