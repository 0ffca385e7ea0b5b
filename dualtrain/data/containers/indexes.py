"""A container's index. It is kept in `hardware.cache_dir`, so the container's own folder may be read-only."""

import hashlib
import json
from collections import Counter
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.data.containers.found import Malformed, Scan
from dualtrain.data.containers.kinds import START_BYTES, kind_of
from dualtrain.data.containers.tars import scan_tar
from dualtrain.data.containers.tfrecords import scan_tfrecords
from dualtrain.data.indexed import COLUMN_PREFIX, INDEX_NUMBERS, with_provenance
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Source
from dualtrain.system.addresses import base_name
from dualtrain.system.atomic import atomically
from dualtrain.system.cache import locked
from dualtrain.system.transfer import Entry, open_stream

VERSION = 5
"""Part of each index's name, so an index of another version is made again."""
PLAIN = "plain"
"""The column that says whether the loader can decode an image as it is stored."""
BARE = "bare"
HEADER = "header"
"""The column with each image's `Header` as text, or null if it is unreadable."""
_PACK_IT = "Pack it with `dualtrain pack`, and name the shards."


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
        with atomically(path) as partial:
            pq.write_table(index, partial, compression="zstd", write_page_checksum=True)
        return index


def remarks(index: pa.Table) -> Scan:
    """What the scan found beside its samples."""
    faults, skipped, notes = json.loads(index.schema.metadata[b"remarks"])
    return Scan([], faults, Counter(skipped), notes)


def _scan(file: BinaryIO, name: str, source: Source) -> Scan:
    kind = kind_of(file.read(START_BYTES))
    file.seek(0)
    if kind == "tfrecord":
        return scan_tfrecords(file, name, source)
    if kind == "compressed":
        raise Malformed(
            f"is compressed, and images are read by their offset. Decompress it, as with gunzip. Or: {_PACK_IT}"
        )
    if kind in ("zip", "parquet"):
        raise Malformed(f"is a {kind} file, which training does not read. {_PACK_IT}")
    if kind is None and ".tfrec" in name.lower():
        raise Malformed("is empty, damaged or not a TFRecord file. Copy it again.")
    return scan_tar(file, source)


def _table(scan: Scan) -> pa.Table:
    samples = scan.samples
    numbers = [(0, *each.image[:3], *astuple(each.image.shape)) for each in samples]
    records = np.array(numbers, list(INDEX_NUMBERS.items()))
    texts = {"id": [each.id for each in samples]}
    names = dict.fromkeys(name for each in samples for name in each.columns)
    texts |= {COLUMN_PREFIX + name: [each.columns.get(name, "") for each in samples] for name in names}
    try:
        columns = {name: pa.array(cells, pa.string()) for name, cells in texts.items()}
    except UnicodeError as error:
        raise Malformed(f"has a name or a label that is not UTF-8 ({error}). Mend it.") from error
    marks = {
        PLAIN: [each.image.plain for each in samples],
        BARE: [each.bare for each in samples],
    }
    columns |= {name: pa.array(values, pa.bool_()) for name, values in marks.items()}
    headers = {header: header.to_text() for header in {each.image.header for each in samples} if header}
    columns[HEADER] = pa.array(
        [each.image.header and headers[each.image.header] for each in samples], pa.string()
    ).dictionary_encode()
    metadata = {"remarks": json.dumps([scan.faults, scan.skipped, scan.notes])}
    index = pa.table({name: records[name] for name in INDEX_NUMBERS} | columns, metadata=metadata)
    sources = [each.image.provenance for each in samples]
    checksums = np.array([each.checksum for each in sources], np.int64)
    return with_provenance(index, checksums, [(each.patient, each.study) for each in sources])
