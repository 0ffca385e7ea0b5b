"""Writing the tars and their index."""

import hashlib
import io
import json
import os
import tarfile
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dualtrain.data.indexed import COLUMN_PREFIX, INDEX_NUMBERS, ORIGINAL_SIZE, with_provenance
from dualtrain.data.masks import LAYER
from dualtrain.data.parts import Part
from dualtrain.data.shards import INDEX, Manifest, ShardEntry
from dualtrain.data.slide_tiles import PLACE
from dualtrain.images.codecs import PackedImage
from dualtrain.images.levels import Levels
from dualtrain.images.provenance import Provenance
from dualtrain.images.settings import Packing
from dualtrain.packing.destination import remove_other_shards, shard_name
from dualtrain.packing.samples import Samples

SHARD_BYTES = 10**9
_PAGE_BYTES = 2**14

Place = tuple[int, int]
"""An image's shard, and its offset there."""


class ShardSetWriter:
    """Takes the images of each sample in turn. It writes over what an earlier attempt left."""

    def __init__(self, folder: Path, samples: Samples, samples_per_shard: int | None, images_per_sample: int) -> None:
        self._folder = folder
        self._samples = samples
        self._samples_per_shard = samples_per_shard
        self._fields = _json_fields(samples)
        self._numbers = np.zeros(len(samples) * images_per_sample, list(INDEX_NUMBERS.items()))
        self._owners = np.zeros(len(self._numbers), np.int64)
        self._checksums = np.zeros(len(samples), np.int64)
        self._original_sizes = np.zeros((len(samples), 2), np.int32)
        self._identities: dict[int, tuple[str, str]] = {}
        self._rows = 0
        self._levels: Levels | None = None
        self._places: list[np.ndarray] = []
        self._layers: dict[int, tuple[int, ...]] = {}
        """By row of the index."""
        self._content = hashlib.sha256(json.dumps(list(samples.columns)).encode())
        self._entries: list[ShardEntry] = []
        self._tar: _Tar | None = None

    @property
    def size_bytes(self) -> int:
        return sum(entry.bytes for entry in self._entries) + (self._tar.size_bytes if self._tar else 0)

    def bytes_for(self, index: int, images: Sequence[PackedImage]) -> int:
        """What `add` would append to the tar."""
        lengths = [len(self._record(index)), *(len(image.data) for image in images)]
        return sum(tarfile.BLOCKSIZE + length + -length % tarfile.BLOCKSIZE for length in lengths)

    def add(
        self, index: int, images: Sequence[PackedImage], provenance: Provenance, original_size: tuple[int, int] | None
    ) -> list[Place]:
        """`index` is the sample's position in the whole source."""
        if self._tar is None:
            self._tar = _Tar(self._folder / shard_name(len(self._entries)))
        record, self._checksums[index] = self._record(index), provenance.checksum
        self._original_sizes[index] = original_size or 0
        if provenance.patient or provenance.study:
            self._identities[index] = provenance.patient, provenance.study
        if images[0].place:
            self._places.append(tiles := np.array([image.place for image in images]))
            record = json.dumps(
                json.loads(record) | {"tile_corners": tiles[:, 1::-1].tolist(), "tile_side": int(tiles[0, 2])}
            ).encode()
        if (needed := self._rows + len(images)) > len(self._numbers):
            self._numbers, self._owners = (np.resize(each, 2 * needed) for each in (self._numbers, self._owners))
        described = hashlib.sha256(record).digest() if images[0].place else record
        # The key is a number because WebDataset ends a key at its first dot.
        places = [(len(self._entries), offset) for offset in self._tar.add(f"{index:09d}", images, record)]
        for image, place in zip(images, places, strict=True):
            crc32 = image.crc32
            self._numbers[self._rows] = (*place, len(image.data), crc32, *astuple(image.shape))
            self._owners[self._rows] = index
            if image.place and not images[0].place:
                self._layers[self._rows] = image.place
            self._rows += 1
            self._content.update(b"%s %d %d\n" % (described, len(image.data), crc32))
            if image.levels:
                self._levels = self._levels + image.levels if self._levels else image.levels
        limit = self._samples_per_shard
        full = self._tar.samples == limit if limit else self._tar.size_bytes >= SHARD_BYTES
        if full:
            self._finish_tar()
        return places

    def finish(self, packing: Packing, part: Part | None) -> Manifest:
        self._finish_tar()
        remove_other_shards(self._folder, {entry.name for entry in self._entries})
        encoded = self._encoded_index(packing)
        file = _HashedFile(self._folder / INDEX)
        file.write(encoded)
        return Manifest(
            fingerprint=self._content.hexdigest(),
            packing=packing.to_json(),
            part=part,
            index_sha256=file.finish(),
            shards=self._entries,
            levels=self._levels and asdict(self._levels),
        )

    def close(self) -> None:
        if self._tar is not None:
            self._tar.abandon()

    def _encoded_index(self, packing: Packing) -> bytes:
        pool = pa.system_memory_pool()  # Arrow's own pool takes several times the memory for this.
        texts = {COLUMN_PREFIX + name: cells for name, cells in self._samples.columns.items()}
        texts, owners = {"id": self._samples.ids} | texts, self._owners[: self._rows]
        index = pa.table(
            {name: pa.array(self._numbers[name][: self._rows], memory_pool=pool) for name in INDEX_NUMBERS}
            | {
                name: pa.array((cells[owner] for owner in owners), pa.string(), memory_pool=pool)
                for name, cells in texts.items()
            }
        )
        identities = [self._identities.get(owner, ("", "")) for owner in owners.tolist()] if self._identities else []
        index = with_provenance(index, self._checksums[owners], identities)
        if packing.size or self._original_sizes.any():
            for name, sides in zip(ORIGINAL_SIZE, self._original_sizes[owners].T, strict=True):
                index = index.append_column(name, pa.array(sides, mask=sides == 0))
        if self._places:
            places = np.concatenate(self._places)
            index = index.append_column(PLACE, pa.FixedSizeListArray.from_arrays(places.ravel(), places.shape[1]))
        if self._layers:
            layers = pa.array(map(self._layers.get, range(self._rows)), pa.list_(pa.int64()))
            index = index.append_column(LAYER, layers)
        return encode_index(index)

    def _record(self, index: int) -> bytes:
        return json.dumps({name: cells[index] for name, cells in self._fields.items()}).encode()

    def _finish_tar(self) -> None:
        if self._tar is not None:
            self._entries.append(self._tar.finish())
            self._tar = None


def _json_fields(samples: Samples) -> dict[str, list[str]]:
    """`id` and every column. A column `id` that is not the sample's id becomes `source_id`."""
    other_id = "id"
    if samples.columns.get("id", samples.ids) != samples.ids:
        while other_id in samples.columns:
            other_id = f"source_{other_id}"
    return {"id": samples.ids} | {other_id if name == "id" else name: cells for name, cells in samples.columns.items()}


class _HashedFile:
    """Hashes what passes through, which saves reading each gigabyte back.

    Bytes that the file holds already are left alone, so that a resume puts nothing at risk.
    """

    def __init__(self, path: Path) -> None:
        self._unchanged = path.exists()
        self._file = path.open("r+b") if self._unchanged else path.open("xb")
        self._sha256 = hashlib.sha256()

    def write(self, data: bytes) -> None:
        # An abandoned tarfile still writes its ending when it is collected.
        if self._file.closed:
            return
        self._sha256.update(data)
        if self._unchanged:
            found = self._file.read(len(data))
            if found == data:
                return
            self._unchanged = False
            self._file.seek(-len(found), os.SEEK_CUR)
        self._file.write(data)

    def finish(self) -> str:
        with self._file:
            self._file.truncate()
            self._file.flush()
            # The manifest must not reach the disk before what it vouches for.
            os.fsync(self._file.fileno())
        return self._sha256.hexdigest()

    def abandon(self) -> None:
        self._file.close()


class _Tar:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = _HashedFile(path)
        # webdataset's own writer would import torch, which takes longer than packing a thousand small photos.
        self._writer = tarfile.open(fileobj=self._file, mode="w|")  # type: ignore[call-overload]  # noqa: SIM115
        self.samples = self.images = 0

    @property
    def size_bytes(self) -> int:
        return self._writer.offset

    def add(self, key: str, images: Sequence[PackedImage], record: bytes) -> list[int]:
        """Write one sample, and return the offsets of its images' bytes."""
        offsets = []
        for rank, image in enumerate(images):
            field = "mask" if rank == 1 and image.place and not images[0].place else rank
            self._write(f"{key}.{field}.{image.extension}" if rank else f"{key}.{image.extension}", image.data)
            offsets.append(self.size_bytes - len(image.data) - -len(image.data) % tarfile.BLOCKSIZE)
        self._write(f"{key}.json", record)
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

    def _write(self, name: str, data: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size, member.mode = len(data), 0o444
        member.uname = member.gname = "bigdata"  # As webdataset writes them. The fingerprint covers these bytes.
        self._writer.addfile(member, io.BytesIO(data))
        self._writer.members.clear()  # tarfile would keep an object for every member.


def encode_index(index: pa.Table) -> bytes:
    encoded = io.BytesIO()
    # A dictionary would hold every id and checksum once more, and a page is buffered whole.
    pq.write_table(index, encoded, compression="zstd", use_dictionary=False, data_page_size=_PAGE_BYTES)
    return encoded.getvalue()
