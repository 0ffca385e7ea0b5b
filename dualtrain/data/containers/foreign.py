"""Tars and TFRecords as one source of images."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from rich.console import Console
from rich.progress import track

from dualtrain.data.containers.indexes import PLAIN, index_path, load_index
from dualtrain.data.indexed import COLUMN_PREFIX, IndexedImages
from dualtrain.errors import UserError
from dualtrain.images.codecs import pack_bytes
from dualtrain.images.settings import Packing
from dualtrain.recipe.schema import Hardware, Source
from dualtrain.storage.addresses import absolute
from dualtrain.storage.cache import cache_folder
from dualtrain.storage.retries import reason
from dualtrain.storage.transfer import describe_all

_FILES_AT_ONCE = 8


class ForeignSet(IndexedImages):
    """An image that is not an upright grey or RGB JPEG or PNG is converted at each read, as `pack` would."""

    def __init__(self, source: Source, files: list[str], hardware: Hardware) -> None:
        self._source, self._hardware, self.packing = source, hardware, Packing()
        files = [absolute(file) for file in files]
        try:
            index = _joined(_indexes(source, files, hardware))
        except OSError as error:
            raise UserError(f"Can't read {source.path}: {reason(error)}.") from error
        if not len(index):
            raise UserError(f"{source.path} holds no samples.")
        self._plain = index[PLAIN].to_numpy()
        super().__init__(source.path, files, index, _fingerprint(index), hardware)

    def __reduce__(self) -> tuple[Any, ...]:
        return ForeignSet, (self._source, self.files, self._hardware)

    def read(self, index: int) -> bytes:
        data = super().read(index)
        return data if self._plain[index] else pack_bytes(data, self.packing).data


def _indexes(source: Source, files: list[str], hardware: Hardware) -> list[pa.Table]:
    folder, jobs = cache_folder(hardware.cache_dir, "indexes"), []
    for file, entry in zip(files, describe_all(files), strict=True):
        if entry is None or entry.is_folder:
            raise UserError(f"{file} {'is not a file' if entry else 'does not exist'}. Check data.path.")
        jobs.append((index_path(folder, file, entry, source), file, entry, source))
    quiet = os.environ.get("LOCAL_RANK", "0") != "0" or all(path.exists() for path, *_ in jobs)
    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        indexes = pool.map(lambda job: load_index(*job), jobs)
        return list(track(indexes, "Indexing, once", len(jobs), console=Console(stderr=True), disable=quiet))
    finally:
        pool.shutdown(cancel_futures=True)


def _joined(indexes: list[pa.Table]) -> pa.Table:
    """A column that some files lack is empty in those."""
    index = pa.concat_tables(indexes, promote_options="default")
    shards = np.repeat(np.arange(len(indexes), dtype=np.int32), list(map(len, indexes)))
    columns = {name: index[name].fill_null("") for name in index.column_names if name.startswith(COLUMN_PREFIX)}
    return pa.table({name: index[name] for name in index.column_names} | columns | {"shard": shards})


def _fingerprint(index: pa.Table) -> str:
    """Whatever the files' names, and the order of a record's features."""
    content = hashlib.sha256(index["crc32"].to_numpy().astype("<u4").tobytes())
    for name in ["id", *sorted(name for name in index.column_names if name.startswith(COLUMN_PREFIX))]:
        content.update(f"\1{name}\1".encode())
        for start in range(0, len(index), 2**16):
            content.update("".join(f"{cell}\0" for cell in index[name][start : start + 2**16].to_pylist()).encode())
    return content.hexdigest()
