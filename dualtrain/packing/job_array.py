"""Packing by the tasks of a Slurm job array. Each packs one part into a folder below OUT, and the last joins them.

Joining writes only an index and a manifest, which make OUT one shard set. The tars stay where they are.
"""

import hashlib
from dataclasses import asdict
from functools import reduce
from operator import add
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dualtrain.data.indexed import DICOM_COLUMNS
from dualtrain.data.parts import Part
from dualtrain.data.shards import INDEX, MANIFEST, Manifest, ShardSet
from dualtrain.errors import RunError, UserError
from dualtrain.images.levels import Levels
from dualtrain.packing.destination import check_names
from dualtrain.packing.writer import encode_index
from dualtrain.system.addresses import checked, is_remote, join
from dualtrain.system.atomic import atomically, exclusively
from dualtrain.system.retries import reason
from dualtrain.system.transfer import describe, describe_all, list_folder, read_file, write_file


def part_name(part: Part) -> str:
    return f"part-{part[0]}-of-{part[1]}"


def check_holds_only_parts(out: str, count: int) -> None:
    """Refuse a folder with anything but the work of an array of this size."""
    ours = {part_name((number, count)) for number in range(1, count + 1)}
    try:
        names = set(list_folder(checked(out)))
    except OSError as error:
        raise UserError(f"Can't pack into {out}: {reason(error)}. Give a new or empty folder.") from error
    if ours <= names:
        names -= {INDEX, MANIFEST}  # Another task has joined them.
    check_names(out, sorted(names - ours), packed=MANIFEST in names)


def finished_manifest(address: str) -> Manifest | None:
    return ShardSet(address).manifest if describe(join(checked(address), MANIFEST)) else None


def join_parts(out: str, count: int) -> bool:
    """Make `out` a shard set, if all its parts are packed. Returns whether they are."""
    out = checked(out)
    try:
        if is_remote(out):
            return _join(out, count)
        with exclusively(Path(out)):
            return _join(out, count)
    except OSError as error:
        raise RunError(
            f"Could not join the parts in {out}: {reason(error)}. Submit the same job array again."
        ) from error


def _join(out: str, count: int) -> bool:
    names = [part_name((number, count)) for number in range(1, count + 1)]
    if not all(describe_all([join(join(out, name), MANIFEST) for name in names])):
        return False
    parts = {name: ShardSet(join(out, name)).manifest for name in names}
    first = parts[names[0]]
    if other := next((name for name, part in parts.items() if part.packing != first.packing), None):
        raise UserError(f"{names[0]} and {other} of {out} were packed with different options. Pack into a new folder.")
    index = encode_index(_joined_index(out, parts))
    levels = [Levels(**part.levels) for part in parts.values() if part.levels]
    whole = Manifest(
        fingerprint=hashlib.sha256("".join(part.fingerprint for part in parts.values()).encode()).hexdigest(),
        packing=first.packing,
        index_sha256=hashlib.sha256(index).hexdigest(),
        shards=[
            shard.model_copy(update={"name": f"{name}/{shard.name}"})
            for name, part in parts.items()
            for shard in part.shards
        ],
        levels=asdict(reduce(add, levels)) if levels else None,
    )
    _write(join(out, INDEX), index)
    _write(join(out, MANIFEST), whole.text().encode())
    return True


def _joined_index(out: str, parts: dict[str, Manifest]) -> pa.Table:
    tables, earlier_shards = [], 0
    for name, part in parts.items():
        table = pq.ParquetFile(pa.BufferReader(read_file(join(join(out, name), INDEX)))).read()
        shards = pc.add(table["shard"], earlier_shards).cast(table["shard"].type)
        tables.append(table.set_column(table.column_names.index("shard"), "shard", shards))
        earlier_shards += len(part.shards)
    index = pa.concat_tables(tables, promote_options="default")
    for name in set(DICOM_COLUMNS) & set(index.column_names):  # A part without DICOM files has no such column.
        index = index.set_column(index.column_names.index(name), name, index[name].fill_null(""))
    return index


def _write(address: str, data: bytes) -> None:
    if is_remote(address):
        write_file(address, data)
    else:
        with atomically(Path(address)) as draft:
            draft.write_bytes(data)
