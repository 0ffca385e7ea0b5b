"""Images that an index places by file, offset and checksum: what every kind of container is read through."""

import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.data.slide_tiles import SlideTiles
from dualtrain.errors import UserError, suggest
from dualtrain.images.provenance import stored_key
from dualtrain.images.shapes import ImageShapes, UnreadableImage, joint_shapes
from dualtrain.recipe.schema import Hardware
from dualtrain.system.addresses import is_remote
from dualtrain.system.cache import DiskCache, cache_folder
from dualtrain.system.retries import retrying
from dualtrain.system.transfer import range_reader
from dualtrain.units import parse_bytes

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
ORIGINAL_SIZE = ("original_height", "original_width")
"""Of each image before it was shrunk. An index has these only if it may have been."""
SOURCE = "source_checksum"
"""`Provenance.checksum`. It is null where that equals the stored image's key. An index may lack the column."""
DICOM_COLUMNS = ("dicom_patient", "dicom_study")
"""Hashes from a DICOM's header. They are offered as columns, and are no part of the fingerprint."""
COLUMN_PREFIX = "column:"
"""Sets the source's columns apart from the index's own, so that a table may have a `width` or an `id`."""
_EQUAL_READS = 4
"""This many reads in a row that give the same wrong bytes show that the file is damaged, not the transfer."""


class IndexedImages:
    faults: Sequence[str] = ()
    notes: Sequence[str] = ()
    tiles: SlideTiles | None = None

    def __init__(
        self, path: str | Path, files: list[str], index: pa.Table, fingerprint: str, hardware: Hardware | None
    ) -> None:
        self.path, self.files, self.fingerprint = path, files, fingerprint
        self.file_numbers, self._offset, self._length, self._crc32 = (
            index[name].to_numpy() for name in ("shard", "offset", "length", "crc32")
        )
        self._shapes = joint_shapes(
            np.column_stack([index[name].to_numpy() for name in ("height", "width", "channels", "bits")])
        )
        self.recorded_sizes = None
        """`ORIGINAL_SIZE`, if the index has it."""
        if ORIGINAL_SIZE[0] in index.column_names:
            pairs = zip(ORIGINAL_SIZE, ("height", "width"), strict=True)
            self.recorded_sizes = np.column_stack([pc.coalesce(index[own], index[stored]) for own, stored in pairs])
        self._ids = index["id"].combine_chunks()
        self._columns = {
            name.removeprefix(COLUMN_PREFIX): index[name]
            for name in index.column_names
            if name.startswith(COLUMN_PREFIX)
        }
        for name in (name for name in DICOM_COLUMNS if name in index.column_names):
            self._columns.setdefault(name, index[name].fill_null(""))
        self._source_checksums = index[SOURCE] if SOURCE in index.column_names else None
        self._readers: dict[tuple[int, str], Callable[[int, int], bytes]] = {}
        self._damaged: dict[int, int] = {}
        self._cache = None
        if hardware is not None and hardware.cache is not None:
            root = cache_folder(hardware.cache_dir, "images")
            # The fingerprint comes from a file, and must not name a folder elsewhere.
            self._cache = DiskCache(root, fingerprint.encode()[:16].hex() or "0", parse_bytes(hardware.cache))

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> pa.Array:
        return self._ids

    @property
    def shapes(self) -> ImageShapes:
        return self._shapes

    @property
    def image_bytes(self) -> int:
        return self.tiles.image_bytes if self.tiles else int(self._length.sum())

    @property
    def content_keys(self) -> np.ndarray:
        return stored_key(self._length, self._crc32)

    @property
    def source_keys(self) -> np.ndarray:
        if self._source_checksums is None:
            return np.zeros(len(self), np.int64)
        return pc.coalesce(self._source_checksums, pa.array(self.content_keys)).to_numpy()

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def column(self, name: str) -> pa.Array:
        """A column of the source, as text. The name's letter case matters only between two columns."""
        return self._columns[find_column(name, self.columns, self.path)].combine_chunks()

    def read(self, index: int) -> bytes:
        """Of a slide, its first tile."""
        if self.tiles:
            return self.tiles.read(int(self.tiles.firsts[index]))
        return self.read_stored(index, index, *(int(each[index]) for each in (self._offset, self._length, self._crc32)))

    def read_stored(self, number: int, image: int, offset: int, length: int, crc32: int) -> bytes:
        """Bytes of this image's file. `number` tells them from all others, as a slide's tiles need."""
        if self._cache is None:
            return self._fetch(number, image, offset, length, crc32)
        data = self._cache.get(str(number))
        if data is None or len(data) != length or zlib.crc32(data) != crc32:
            data = self._fetch(number, image, offset, length, crc32)
            self._cache.put(str(number), data)
        return data

    def _fetch(self, number: int, image: int, offset: int, length: int, crc32: int) -> bytes:
        file, wrong = self.files[self.file_numbers[image]], list[int]()

        def attempt() -> bytes | None:
            data = self._reader(file)(offset, length)
            if (checksum := zlib.crc32(data)) == crc32:
                return data
            wrong.append(checksum)
            if wrong[-_EQUAL_READS:] == [checksum] * _EQUAL_READS or self._damaged.get(number) == checksum:
                self._damaged[number] = checksum
                return None
            _forget_pages(file)
            raise OSError(f"image {self._ids[image]} arrived damaged")

        data = retrying(attempt, file, known_to_exist=True)
        if data is None:
            raise UnreadableImage(f"image {self._ids[image]} in {file} does not match its checksum")
        return data

    def _reader(self, file: str) -> Callable[[int, int], bytes]:
        key = os.getpid(), file  # A client does not survive a fork.
        if key not in self._readers:
            self._readers[key] = range_reader(file)
        return self._readers[key]


def with_provenance(index: pa.Table, checksums: np.ndarray, identities: Sequence[Sequence[str]]) -> pa.Table:
    """Add each image's source checksum, and its DICOM patient and study where there are any."""
    unchanged = checksums == stored_key(index["length"].to_numpy(), index["crc32"].to_numpy())
    index = index.append_column(SOURCE, pa.array(checksums, mask=unchanged))
    for name, cells in zip(DICOM_COLUMNS, zip(*identities, strict=True), strict=False):
        if any(cells):
            index = index.append_column(name, pa.array(cells, pa.string()))
    return index


def _forget_pages(file: str) -> None:
    """Or the kernel would repeat a mounted drive's wrong answer."""
    if not is_remote(file) and hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def find_column(name: str, columns: list[str], where: str | Path) -> str:
    """The column that the user means by `name`."""
    if name in columns:
        return name
    alike = [column for column in columns if column.casefold() == name.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    known = f"Its columns are {', '.join(columns)}." if columns else "It holds images only."
    raise UserError(f"{where} has no column {name}.{suggest(name, columns)} {known}")
