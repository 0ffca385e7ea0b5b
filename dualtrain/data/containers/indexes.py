"""A container's index. It is kept in `hardware.cache_dir`, so the container's own folder may be read-only."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.data.containers.found import Found, Malformed
from dualtrain.data.containers.tars import scan_tar
from dualtrain.data.containers.tfrecords import is_tfrecord, scan_tfrecords
from dualtrain.data.indexed import COLUMN_PREFIX, INDEX_NUMBERS
from dualtrain.errors import UserError
from dualtrain.images.codecs import describe_bytes
from dualtrain.images.shapes import UNREADABLE_SHAPE, UnreadableImage
from dualtrain.recipe.schema import Source
from dualtrain.storage.addresses import base_name
from dualtrain.storage.atomic import replacing
from dualtrain.storage.cache import locked
from dualtrain.storage.transfer import Entry, open_stream

VERSION = 1
"""Part of each index's name, so an index of another version is made again."""
PLAIN = "plain"
"""The column that says whether the loader can decode an image as it is stored."""
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x78\x9c")


def index_path(folder: Path, address: str, entry: Entry, source: Source) -> Path:
    key = json.dumps([VERSION, address, entry.bytes, entry.version, source.image_feature, source.id_feature])
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.parquet"


def load_index(path: Path, address: str, entry: Entry, source: Source) -> pa.Table:
    """The first process to ask reads the container, and the others wait for it."""
    with locked(path.with_suffix(".lock")):
        with suppress(OSError, pa.ArrowException):
            return pq.ParquetFile(path, page_checksum_verification=True).read()
        try:
            with open_stream(address, entry.bytes) as file:
                index = _table(_scan(file, base_name(address), source))
        except Malformed as error:
            raise UserError(f"{address} {error}") from error
        with replacing(path) as partial:
            pq.write_table(index, partial, compression="zstd", write_page_checksum=True)
        return index


def _scan(file: BinaryIO, name: str, source: Source) -> Iterator[Found]:
    start = file.read(12)
    file.seek(0)
    if is_tfrecord(start):
        return scan_tfrecords(file, name, source)
    if start.startswith(_COMPRESSED):
        raise Malformed("is compressed, and images are read by their offset. Decompress it, as with gunzip.")
    if ".tfrec" in name.lower():
        raise Malformed("is empty, damaged or not a TFRecord file. Copy it again.")
    return scan_tar(file, source)


def _table(samples: Iterator[Found]) -> pa.Table:
    numbers, ids, plains, rows = [], [], [], []
    for sample in samples:
        try:
            shape, plain = describe_bytes(sample.image)
        except UnreadableImage:
            shape, plain = UNREADABLE_SHAPE, False
        numbers.append((0, sample.offset, len(sample.image), zlib.crc32(sample.image), *astuple(shape)))
        ids.append(sample.id)
        plains.append(plain)
        rows.append(sample.columns)
    records = np.array(numbers, list(INDEX_NUMBERS.items()))
    names = dict.fromkeys(name for row in rows for name in row)
    texts = {"id": ids} | {COLUMN_PREFIX + name: [row.get(name, "") for row in rows] for name in names}
    try:
        columns = {name: pa.array(cells, pa.string()) for name, cells in texts.items()}
    except UnicodeError as error:
        raise Malformed(f"has a name or a label that is not UTF-8 ({error}). Mend it.") from error
    return pa.table({name: records[name] for name in INDEX_NUMBERS} | columns | {PLAIN: np.array(plains, bool)})
