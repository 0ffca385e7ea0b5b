"""The shard format, and reading it by byte offset."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from dualtrain.data.images import Packing, joint_shapes
from dualtrain.data.source import ImageShapes, UnreadableImage
from dualtrain.errors import UserError, suggest

FORMAT = "dualtrain-shards"
VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED_MANIFEST = "manifest.json.unfinished"
INDEX = "index.parquet"
INDEX_NUMBERS = {
    "shard": np.int32,
    "offset": np.int64,
    "length": np.int64,
    "crc32": np.uint32,
    "height": np.int32,
    "width": np.int32,
    "channels": np.uint8,
    "bits": np.uint8,
}
COLUMN_PREFIX = "column:"
"""Sets the source's columns apart from the index's own, so that a table may have a `width` or an `id`."""

_REMEDY = "Copy it again, or pack again into a new folder."


class ShardEntry(BaseModel):
    # A bare file name: a manifest can't point outside its folder.
    name: str = Field(pattern=r"^\w[\w.-]*\.tar$")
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


def is_shard_set(path: str | Path) -> bool:
    """Whether `pack` wrote this folder. It may be damaged or unfinished, which opening it reports."""
    folder = Path(path)
    try:
        if (folder / UNFINISHED_MANIFEST).exists() or any(folder.glob("shard-000000.tar")):
            return True
        return FORMAT.encode() in (folder / MANIFEST).read_bytes()
    except OSError:
        return False


class ShardSet:
    """A packed folder as an ImageSource."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        # Workers and notebooks change directory.
        self._folder = self.path.absolute()
        manifest, self.packing = _read_manifest(self.path)
        for shard in manifest.shards:
            _check_size(self.path / shard.name, shard.bytes)
        self.fingerprint, self.part = manifest.fingerprint, manifest.part
        self._shard_paths = [self._folder / shard.name for shard in manifest.shards]

        index = _read_index(self.path / INDEX, manifest)
        self._shard, self._offset, self._length, self._crc32 = (
            index[name].to_numpy() for name in ("shard", "offset", "length", "crc32")
        )
        self._shapes = joint_shapes(
            np.column_stack([index[name].to_numpy() for name in ("height", "width", "channels", "bits")])
        )
        self._ids = index["id"].combine_chunks()
        self._columns = {
            name.removeprefix(COLUMN_PREFIX): index[name]
            for name in index.column_names
            if name.startswith(COLUMN_PREFIX)
        }

    def __reduce__(self) -> tuple[type["ShardSet"], tuple[Path]]:
        return ShardSet, (self._folder,)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> pa.Array:
        return self._ids

    @property
    def shapes(self) -> ImageShapes:
        return self._shapes

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def column(self, name: str) -> pa.Array:
        """A column of the source, as text. The name's letter case matters only between two columns."""
        return self._columns[find_column(name, self.columns, self.path)].combine_chunks()

    def read(self, index: int) -> bytes:
        path, length = self._shard_paths[self._shard[index]], int(self._length[index])
        with path.open("rb") as shard:
            shard.seek(int(self._offset[index]))
            data = shard.read(length)
        if len(data) != length:
            raise OSError(f"{path} gave {len(data)} of the {length} bytes of image {self._ids[index]}")
        if zlib.crc32(data) != self._crc32[index]:
            raise UnreadableImage(f"image {self._ids[index]} in {path} does not match its checksum")
        return data


def find_column(name: str, columns: list[str], where: str | Path) -> str:
    """The column that the user means by `name`."""
    if name in columns:
        return name
    alike = [column for column in columns if column.casefold() == name.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    known = f"Its columns are {', '.join(columns)}." if columns else "It holds images only."
    raise UserError(f"{where} has no column {name}.{suggest(name, columns)} {known}")


def _read_manifest(folder: Path) -> tuple[Manifest, Packing]:
    path = folder / MANIFEST
    try:
        if not path.exists():
            raise UserError(_why_no_manifest(folder))
        saved = json.loads(path.read_bytes())
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise UserError(f"{path} is not a dualtrain manifest. Make shards with `dualtrain pack`.")
        if saved["version"] > VERSION:
            raise UserError(
                f"{folder} has shard format {saved['version']}, and this dualtrain reads up to {VERSION}. "
                "Upgrade dualtrain, or pack again with this one."
            )
        manifest = Manifest.model_validate_json(json.dumps(saved), strict=True)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. {_REMEDY}") from error
    try:
        return manifest, Packing.from_json(manifest.packing)
    except (UserError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. {_REMEDY}") from error


def _why_no_manifest(folder: Path) -> str:
    if not folder.exists():
        return f"{folder} does not exist. Make shards with `dualtrain pack SOURCE {folder}`."
    if (folder / UNFINISHED_MANIFEST).exists():
        return f"The packing in {folder} is unfinished. Wait for it, or run the same `dualtrain pack` again."
    if is_shard_set(folder):
        return f"{folder / MANIFEST} is missing. {_REMEDY}"
    return (
        f"{folder} is not a folder of shards: it has no {MANIFEST}. Give the OUT folder of `dualtrain pack SOURCE OUT`."
    )


def _check_size(path: Path, expected_bytes: int) -> None:
    try:
        found_bytes = path.stat().st_size
    except FileNotFoundError:
        raise UserError(f"Shard {path} is missing. {_REMEDY}") from None
    except OSError as error:
        raise UserError(f"Can't read shard {path}: {error.strerror}.") from error
    if found_bytes != expected_bytes:
        fault = "is truncated" if found_bytes < expected_bytes else "has changed"
        raise UserError(f"Shard {path} {fault}: {found_bytes:,} bytes, not {expected_bytes:,}. {_REMEDY}")


def _read_index(path: Path, manifest: Manifest) -> pa.Table:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. {_REMEDY}") from error
    if hashlib.sha256(data).hexdigest() != manifest.index_sha256:
        raise UserError(f"{path} is damaged, or belongs to another packing. {_REMEDY}")
    try:
        index = pq.ParquetFile(pa.BufferReader(data)).read()
        if _agrees(index, manifest.shards):
            return index
    except (pa.ArrowException, OSError):
        pass
    raise UserError(f"{path} does not describe the shards in {MANIFEST}. {_REMEDY}")


def _agrees(index: pa.Table, shards: list[ShardEntry]) -> bool:
    if not {"id", *INDEX_NUMBERS} <= set(index.column_names):
        return False
    samples = [entry.images or entry.samples for entry in shards]
    if len(index) != sum(samples):
        return False
    shard, offset, length = (index[name].to_numpy() for name in ("shard", "offset", "length"))
    shard_bytes = np.repeat([entry.bytes for entry in shards], samples)
    in_order = np.array_equal(shard, np.repeat(np.arange(len(shards)), samples))
    return in_order and bool(((offset >= 0) & (length > 0) & (offset + length <= shard_bytes)).all())
