"""Tars and TFRecords as one source of images."""

import hashlib
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Console
from rich.progress import track

from dualtrain.data.containers.converting import SHAPE_COLUMNS, StoredFiles, conversion_of, converted
from dualtrain.data.containers.indexes import BARE, HEADER, PLAIN, VERSION, index_path, load_index, remarks
from dualtrain.data.indexed import COLUMN_PREFIX, IndexedImages
from dualtrain.data.roles import role_in
from dualtrain.errors import UserError
from dualtrain.images.codecs import PackedImage
from dualtrain.images.files import skipped_notes
from dualtrain.images.header import Header
from dualtrain.images.settings import Packing
from dualtrain.recipe.schema import Hardware, Source
from dualtrain.system.addresses import absolute
from dualtrain.system.cache import cache_folder
from dualtrain.system.retries import reason
from dualtrain.system.transfer import describe_all

_FILES_AT_ONCE = 8
_CONVERTED_FILES = 8
"""So many stay in memory, since a sample's frames are read one by one."""


class ForeignSet(IndexedImages):
    """An image that is not an upright grey or RGB JPEG or PNG is converted at each read, as `pack` would."""

    def __init__(self, source: Source, files: list[str], hardware: Hardware, packing: Packing | None = None) -> None:
        """`packing` is that of a run, whose steps are to be repeated. Without it, one is chosen from the images."""
        self._source, self._hardware, self._given = source, hardware, packing
        files = [absolute(file) for file in files]
        try:
            indexes, self.file_versions = _indexes(source, files, hardware)
        except OSError as error:
            raise UserError(f"Can't read {source.path}: {reason(error)}.") from error
        scans = list(map(remarks, indexes))
        self.faults = [f"{file} {fault}" for file, scan in zip(files, scans, strict=True) for fault in scan.faults]
        index = _joined(indexes)
        if not len(index):
            raise UserError(self.faults[0] if self.faults else f"{source.path} holds no samples.")
        self.notes = list(dict.fromkeys(note for scan in scans for note in scan.notes))
        self.notes += skipped_notes(source.path, sum((scan.skipped for scan in scans), Counter[str]()))
        self.outer_folders = _outer_folders(index)
        """Those that may be the classes in place of the folders inside them."""
        if repeats := len(index) - pc.count_distinct(index["id"]).as_py():
            self.notes.append(
                f"{repeats:,} samples of {source.path} have the id of another, so rows can't be told apart by it. Set "
                "id_feature."
            )
        fingerprint = _fingerprint(index)
        self._stored = IndexedImages(source.path, files, index, fingerprint, hardware)
        stored = StoredFiles(source.path, self._stored.ids, self._stored.read)
        folder = cache_folder(hardware.cache_dir, "indexes")
        conversion = conversion_of(stored, _headers(index), packing, folder, f"{VERSION} {fingerprint}")
        self.packing, self._plain = conversion.packing, index[PLAIN].to_numpy()
        self._samples, self._frames = np.arange(len(index)), np.zeros(len(index), np.int32)
        if (images := conversion.images) is not None:
            self.faults = [*self.faults, *conversion.faults]
            if not len(images):
                raise UserError(conversion.faults[0])
            self._samples, self._frames = images["sample"].to_numpy(), images["frame"].to_numpy()
            index, self._plain = index.take(self._samples), np.zeros(len(index), bool)
            for name in SHAPE_COLUMNS:
                index = index.set_column(index.column_names.index(name), name, images[name])
        self.bare = index[BARE].to_numpy()
        self._converted = lru_cache(_CONVERTED_FILES if self.packing.frames else 0)(self._convert)
        super().__init__(source.path, files, index, fingerprint, None)
        self._shapes = replace(self._shapes, levels=conversion.levels)

    def __reduce__(self) -> tuple[Any, ...]:
        return ForeignSet, (self._source, self.files, self._hardware, self._given)

    def read(self, index: int) -> bytes:
        sample = int(self._samples[index])
        return self._stored.read(sample) if self._plain[sample] else self._converted(sample)[self._frames[index]].data

    def _convert(self, sample: int) -> list[PackedImage]:
        return converted(self._stored.read(sample), self.packing)


def _headers(index: pa.Table) -> list[Header | None]:
    texts = index[HEADER].unify_dictionaries().combine_chunks()
    headers = [*map(Header.from_text, texts.dictionary.to_pylist()), None]
    return [headers[number] for number in texts.indices.fill_null(-1).to_pylist()]


def _indexes(source: Source, files: list[str], hardware: Hardware) -> tuple[list[pa.Table], list[str]]:
    """Each file's index, and the name of that, which changes with the file."""
    folder, jobs = cache_folder(hardware.cache_dir, "indexes"), []
    for file, entry in zip(files, describe_all(files), strict=True):
        if entry is None or entry.is_folder:
            raise UserError(f"{file} {'is not a file' if entry else 'does not exist'}. Check data.path.")
        jobs.append((index_path(folder, file, entry, source), file, entry, source))
    quiet = os.environ.get("LOCAL_RANK", "0") != "0" or all(path.exists() for path, *_ in jobs)
    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        indexes = pool.map(lambda job: load_index(*job), jobs)
        shown = track(indexes, "Indexing, once", len(jobs), console=Console(stderr=True), disable=quiet)
        return list(shown), [path.stem for path, *_ in jobs]
    finally:
        pool.shutdown(cancel_futures=True)


def _outer_folders(index: pa.Table) -> list[str]:
    """cat/2019/ in cat.tar can't be told from part1/cat/ in part1.tar, except by the names."""
    if (label := COLUMN_PREFIX + "label") not in index.column_names:
        return []
    firsts = index.take(np.unique(index["shard"].to_numpy(), return_index=True)[1])
    paths = [name.split("/") for name in firsts["id"].to_pylist()]
    outer = {path[0] for path, cell in zip(paths, firsts[label].to_pylist(), strict=True) if path[1:-1][:1] == [cell]}
    return sorted(outer) if len({re.sub(r"\d+", "", name) for name in outer if not role_in(name)}) > 1 else []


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
