"""The shard format, and reading it by byte offset."""

import errno
import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from dualtrain.data.indexed import INDEX_NUMBERS, IndexedImages
from dualtrain.data.masks import LAYER, StoredMasks
from dualtrain.data.slide_tiles import PLACE, SlideTiles
from dualtrain.errors import UserError
from dualtrain.images.levels import Levels
from dualtrain.images.settings import Packing
from dualtrain.recipe.schema import Hardware
from dualtrain.redaction import redacted_values
from dualtrain.system.addresses import absolute, checked, join
from dualtrain.system.retries import reason
from dualtrain.system.transfer import BLOCK_BYTES, Entry, describe, describe_all, download, read_file

FORMAT = "dualtrain-shards"
VERSION = 5
"""Each version has only added to the one before, so all are read alike."""
MANIFEST = "manifest.json"
UNFINISHED_MANIFEST = "manifest.json.unfinished"
INDEX = "index.parquet"

_REMEDY = "Copy it again, or pack again into a new folder."
_ROWS_AT_ONCE = 2**16


class ShardEntry(BaseModel):
    # A file name, or one in a part that a job array packed: a manifest can't point outside its folder.
    name: str = Field(pattern=r"^(part-\d+-of-\d+/)?\w[\w.-]*\.tar$")
    bytes: int = Field(gt=0)
    samples: int = Field(gt=0)
    images: int | None = Field(None, gt=0)
    """Its rows of the index, which patches make more than its samples."""
    sha256: str


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    fingerprint: str
    packing: dict[str, Any]
    part: tuple[int, int] | None = None
    """Part I of N, counted from 1, if `pack --part` wrote it."""
    index_sha256: str
    shards: list[ShardEntry] = Field(min_length=1)
    levels: dict[str, Any] | None = None
    """Of channels that are data, as `Levels`."""

    def text(self) -> str:
        public = self.model_copy(update={"packing": redacted_values(self.packing)})
        return public.model_dump_json(indent=2, exclude=None if self.levels else {"levels"}) + "\n"


def is_shard_set(path: str | Path) -> bool:
    """Whether `pack` wrote this folder. It may be damaged or unfinished, which opening it reports."""
    folder = checked(path)
    try:
        names = (MANIFEST, UNFINISHED_MANIFEST, INDEX, "shard-000000.tar")
        manifest, unfinished, index, tar = describe_all([join(folder, name) for name in names])
        if unfinished or (index and tar):
            return True
        return manifest is not None and FORMAT.encode() in read_file(join(folder, MANIFEST))
    except OSError:
        return False


class ShardSet(IndexedImages):
    """A packed folder, at any address."""

    masks: StoredMasks | None = None

    def __init__(self, path: str | Path, hardware: Hardware | None = None) -> None:
        # Workers and notebooks change directory.
        self._folder, self._hardware, named = absolute(path), hardware, checked(path)
        try:
            self.manifest, self.packing = _read_manifest(named)
            shards = [join(named, shard.name) for shard in self.manifest.shards]
            for address, entry, shard in zip(shards, describe_all(shards), self.manifest.shards, strict=True):
                _check_size(address, entry, shard.bytes)
            if self.packing.tiling:
                self.tiles = self._read_tiles(join(named, INDEX))
            index = self.tiles.slides if self.tiles else _read_index(join(named, INDEX), self.manifest)
        except OSError as error:
            raise UserError(f"Can't read {named}: {reason(error)}.") from error
        self.part, self.file_versions = self.manifest.part, [shard.sha256 for shard in self.manifest.shards]
        files = [join(self._folder, shard.name) for shard in self.manifest.shards]
        fingerprint, masking = self.manifest.fingerprint, self.packing.masking
        super().__init__(path, files, index.filter(index[LAYER].is_null()) if masking else index, fingerprint, hardware)
        if masking:
            layers = index.filter(index[LAYER].is_valid())
            self.masks = StoredMasks(
                masking, self, IndexedImages(path, files, layers, f"m{fingerprint}", hardware), layers
            )
        if self.manifest.levels:
            self._shapes = replace(self._shapes, levels=Levels(**self.manifest.levels))

    def _read_tiles(self, index: str) -> SlideTiles:
        try:
            return SlideTiles(_index_in_batches(index, self.manifest), self.read_stored)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UserError(
                f"{tempfile.gettempdir()} has no room for the tiles of {index}. Set TMPDIR to a folder that has."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardSet, (self._folder, self._hardware)


def _read_manifest(folder: str) -> tuple[Manifest, Packing]:
    path = join(folder, MANIFEST)
    try:
        saved = json.loads(read_file(path))
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise UserError(f"{path} is not a dualtrain manifest. Make shards with `dualtrain pack`.")
        if saved["version"] > VERSION:
            raise UserError(
                f"{folder} has shard format {saved['version']}, and this dualtrain reads up to {VERSION}. "
                "Upgrade dualtrain, or pack again with this one."
            )
        manifest = Manifest.model_validate_json(json.dumps(saved), strict=True)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(_why_no_manifest(folder)) from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. {_REMEDY}") from error
    try:
        return manifest, Packing.from_json(manifest.packing)
    except (UserError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. {_REMEDY}") from error


def _why_no_manifest(folder: str) -> str:
    if describe(join(folder, UNFINISHED_MANIFEST)):
        return f"The packing in {folder} is unfinished. Wait for it, or run the same `dualtrain pack` again."
    if is_shard_set(folder):
        return f"{join(folder, MANIFEST)} is missing. {_REMEDY}"
    if describe(folder) is None:
        return f"{folder} does not exist. Make shards with `dualtrain pack SOURCE {folder}`."
    return (
        f"{folder} is not a folder of shards: it has no {MANIFEST}. Give the OUT folder of `dualtrain pack SOURCE OUT`."
    )


def _check_size(path: str, found: Entry | None, expected_bytes: int) -> None:
    if found is None:
        raise UserError(f"Shard {path} is missing. {_REMEDY}")
    if found.bytes != expected_bytes:
        fault = "is truncated" if found.bytes < expected_bytes else "has changed"
        raise UserError(f"Shard {path} {fault}: {found.bytes:,} bytes, not {expected_bytes:,}. {_REMEDY}")


def _read_index(path: str, manifest: Manifest) -> pa.Table:
    try:
        data = read_file(path)
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {_REMEDY}") from None
    _check_digest(path, [data], manifest)
    with suppress(pa.ArrowException, OSError):
        index = pq.ParquetFile(pa.BufferReader(data)).read()
        if len(index) == _rows_of(manifest)[-1] and _agrees(index, 0, manifest):
            return index
    raise _wrong_index(path)


def _index_in_batches(path: str, manifest: Manifest) -> Iterator[pa.RecordBatch]:
    """The index of slides, of which only a part is in RAM at a time."""
    if (entry := describe(path)) is None:
        raise UserError(f"{path} is missing. {_REMEDY}")
    with tempfile.TemporaryDirectory() as folder:
        download(path, entry.bytes, copy := Path(folder, INDEX))
        with copy.open("rb") as file:
            _check_digest(path, iter(partial(file.read, BLOCK_BYTES), b""), manifest)
        first = 0
        with suppress(pa.ArrowException), pq.ParquetFile(copy, pre_buffer=False) as index:
            for batch in index.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                if PLACE not in batch.schema.names or not _agrees(batch, first, manifest):
                    raise _wrong_index(path)
                first += len(batch)
                yield batch
        if first != _rows_of(manifest)[-1]:
            raise _wrong_index(path)


def _check_digest(path: str, blocks: Iterable[bytes], manifest: Manifest) -> None:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    if digest.hexdigest() != manifest.index_sha256:
        raise UserError(f"{path} is damaged, or belongs to another packing. {_REMEDY}")


def _wrong_index(path: str) -> UserError:
    return UserError(f"{path} does not describe the shards in {MANIFEST}. {_REMEDY}")


def _rows_of(manifest: Manifest) -> np.ndarray:
    """The row of the index at which each shard ends."""
    return np.cumsum([entry.images or entry.samples for entry in manifest.shards])


def _agrees(rows: pa.Table | pa.RecordBatch, first: int, manifest: Manifest) -> bool:
    """Whether the index's rows from `first` on lie in the shards where the manifest says."""
    if not {"id", *INDEX_NUMBERS} <= set(rows.schema.names):
        return False
    counts = np.diff(_rows_of(manifest).clip(first, first + len(rows)), prepend=first)
    shard, offset, length = (rows[name].to_numpy() for name in ("shard", "offset", "length"))
    if not np.array_equal(shard, np.repeat(np.arange(len(counts)), counts)):
        return False
    shard_bytes = np.repeat([entry.bytes for entry in manifest.shards], counts)
    return bool(((offset >= 0) & (length > 0) & (offset + length <= shard_bytes)).all())
