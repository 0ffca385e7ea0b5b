"""Writing the tars and their index."""

import hashlib
import json
import os
import tarfile
import zlib
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.data.images import PackedImage, Packing
from dualtrain.data.packing.destination import shard_name
from dualtrain.data.packing.samples import Samples
from dualtrain.data.shards import COLUMN_PREFIX, INDEX, INDEX_NUMBERS, Manifest, ShardEntry

SHARD_BYTES = 10**9


class ShardSetWriter:
    """Takes the images of each sample in turn."""

    def __init__(self, folder: Path, samples: Samples, samples_per_shard: int | None, images_per_sample: int) -> None:
        self._folder = folder
        self._samples = samples
        self._samples_per_shard = samples_per_shard
        self._fields = _json_fields(samples)
        self._numbers = np.zeros(len(samples) * images_per_sample, list(INDEX_NUMBERS.items()))
        self._owners = np.zeros(len(self._numbers), np.int64)
        self._rows = 0
        self._content = hashlib.sha256(json.dumps(list(samples.columns)).encode())
        self._entries: list[ShardEntry] = []
        self._tar: _Tar | None = None
        self._count = 0

    def add(self, images: list[PackedImage]) -> None:
        if self._tar is None:
            self._tar = _Tar(self._folder / shard_name(len(self._entries)))
        index = self._count
        record = json.dumps({name: cells[index] for name, cells in self._fields.items()}).encode()
        # The key is a number because WebDataset ends a key at its first dot.
        for image, offset in zip(images, self._tar.add(f"{index:09d}", images, record), strict=True):
            crc32 = zlib.crc32(image.data)
            self._numbers[self._rows] = (len(self._entries), offset, len(image.data), crc32, *astuple(image.shape))
            self._owners[self._rows] = index
            self._rows += 1
            self._content.update(b"%s %d %d\n" % (record, len(image.data), crc32))
        self._count += 1
        limit = self._samples_per_shard
        full = self._tar.samples == limit if limit else self._tar.size_bytes >= SHARD_BYTES
        if full or self._count == len(self._samples):
            self._entries.append(self._tar.finish())
            self._tar = None

    def finish(self, packing: Packing) -> Manifest:
        texts = {COLUMN_PREFIX + name: cells for name, cells in self._samples.columns.items()}
        texts, owners = {"id": self._samples.ids} | texts, self._owners[: self._rows]
        index = pa.table(
            {name: pa.array(self._numbers[name][: self._rows]) for name in INDEX_NUMBERS}
            | {name: pa.array(cells, pa.string()).take(owners) for name, cells in texts.items()}
        )
        encoded = pa.BufferOutputStream()
        pq.write_table(index, encoded, compression="zstd")
        file = _HashedFile(self._folder / INDEX)
        file.write(encoded.getvalue().to_pybytes())
        return Manifest(
            fingerprint=self._content.hexdigest(),
            packing=packing.to_json(),
            index_sha256=file.finish(),
            shards=self._entries,
        )

    def close(self) -> None:
        if self._tar is not None:
            self._tar.abandon()


def _json_fields(samples: Samples) -> dict[str, list[str]]:
    """`id` and every column. A column `id` that is not the sample's id becomes `source_id`."""
    other_id = "id"
    if samples.columns.get("id", samples.ids) != samples.ids:
        while other_id in samples.columns:
            other_id = f"source_{other_id}"
    return {"id": samples.ids} | {other_id if name == "id" else name: cells for name, cells in samples.columns.items()}


class _HashedFile:
    """Hashes what passes through, which saves reading each gigabyte back."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        self._sha256 = hashlib.sha256()

    def write(self, data: bytes) -> None:
        # An abandoned tarfile still writes its ending when it is collected.
        if not self._file.closed:
            self._sha256.update(data)
            self._file.write(data)

    def finish(self) -> str:
        with self._file:
            self._file.flush()
            # The manifest must not reach the disk before what it vouches for.
            os.fsync(self._file.fileno())
        return self._sha256.hexdigest()

    def abandon(self) -> None:
        self._file.close()


class _Tar:
    def __init__(self, path: Path) -> None:
        # webdataset imports torch, which takes seconds: every check of the input comes first.
        from webdataset import TarWriter

        self._path = path
        self._file = _HashedFile(path)
        self._writer = TarWriter(self._file, encoder=False, compress=False, mtime=0)
        self.samples = self.images = 0

    @property
    def size_bytes(self) -> int:
        return self._writer.tarstream.offset

    def add(self, key: str, images: list[PackedImage], record: bytes) -> list[int]:
        """Returns the offsets of the images' bytes."""
        offsets = []
        for rank, image in enumerate(images):
            # One write for each member, so that the image's place does not depend on the library's order.
            self._writer.write({"__key__": key, f"{rank}.{image.extension}" if rank else image.extension: image.data})
            offsets.append(self.size_bytes - len(image.data) - -len(image.data) % tarfile.BLOCKSIZE)
        self._writer.write({"__key__": key, "json": record})
        # tarfile would keep an object for every member.
        self._writer.tarstream.members.clear()
        self.samples += 1
        self.images += len(images)
        return offsets

    def finish(self) -> ShardEntry:
        self._writer.close()
        sha256 = self._file.finish()
        size_bytes = self._path.stat().st_size
        return ShardEntry(
            name=self._path.name, bytes=size_bytes, samples=self.samples, images=self.images, sha256=sha256
        )

    def abandon(self) -> None:
        self._file.abandon()
