"""What an unfinished pack has done, so that the same command goes on from there.

Nothing in it is taken on trust. A sample counts as done while its row, its file and the libraries are as they
were and its images in the tar match their checksums, so no order of writes has to survive a power cut.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple
from importlib import metadata
from pathlib import Path
from typing import Any

from dualtrain.data.shards import VERSION
from dualtrain.errors import UserError
from dualtrain.images.codecs import PackedImage
from dualtrain.images.files import File
from dualtrain.images.levels import Levels
from dualtrain.images.provenance import Provenance
from dualtrain.images.shapes import Shape
from dualtrain.packing.destination import JOURNAL, shard_name
from dualtrain.packing.regions.cutting import PackedSample
from dualtrain.packing.samples import Samples
from dualtrain.packing.spool import Spool
from dualtrain.packing.writer import Place

_LIBRARIES = ("dualtrain", "imagecodecs", "numpy", "pillow", "pydicom", "simplejpeg", "tifffile")
_MOST_IN_RAM = 256


class Journal:
    """A line for the command's options, then one for each sample."""

    def __init__(
        self, folder: Path, samples: Samples, options: dict[str, Any], masks: str | None, neighbours: int = 0
    ) -> None:
        self._folder, self._samples, self._neighbours = folder, samples, neighbours
        self._salt = _digest([VERSION, list(samples.columns), list(map(_version, _LIBRARIES)), _folder_state(masks)])
        self._file = (folder / JOURNAL).open("a+b")
        self._file.seek(0)
        header, earlier = json.dumps(options).encode() + b"\n", self._file.readline()
        if earlier == header:
            return
        if self._file.readline() and (folder / shard_name(0)).exists():
            self.close()
            raise UserError(
                f"{folder} holds an unfinished pack with other options: {_differences(earlier, options)}. "
                "Repeat that command to finish it, or delete the folder, or give another."
            )
        self._file.truncate(0)
        self._file.write(header)
        self._file.flush()

    def stamp(self, index: int) -> str:
        """Changes with anything that the sample is made from."""
        cells = [column[index] for column in self._samples.columns.values()]
        files = [path for at in self._samples.around(index, self._neighbours) for path in self._samples.paths(at)]
        return _digest([self._salt, index, self._samples.ids[index], cells, *map(_file_state, files)])

    def replay(self, positions: range) -> Iterator[tuple[int, PackedSample | None]]:
        """The leading samples that still hold, with None for an unreadable one.

        A sample stays on record once the next is asked for. Call `drop_rest` after the last that is wanted.
        """
        self._kept_bytes = self._file.tell()
        for index in positions:
            line = self._file.readline()
            check, _, entry = line.partition(b" ")
            if check != _check(self.stamp(index), entry):
                return
            whole, images, provenance, size, *dropped = json.loads(entry)
            try:
                stored = (Spool if len(images) > _MOST_IN_RAM else list)(self._stored(*image) for image in images)
                size = size and tuple(size)
                sample = PackedSample(stored, Provenance(*provenance), whole, tuple(dropped), size) if images else None
            except (OSError, ValueError):
                return
            yield index, sample
            self._kept_bytes += len(line)

    def drop_rest(self) -> None:
        self._file.seek(self._kept_bytes)
        self._file.truncate()

    def record(self, stamp: str, sample: PackedSample | None, places: list[Place]) -> None:
        images = [
            [
                *place,
                len(image.data),
                image.crc32,
                image.extension,
                astuple(image.shape),
                image.levels and asdict(image.levels),
                image.place,
            ]
            for image, place in zip(sample.images if sample else [], places, strict=True)
        ]
        fields: list[Any] = [False, [], None, None]
        if sample:
            fields = [sample.whole, images, sample.provenance, sample.original_size, *sample.dropped]
        entry = json.dumps(fields).encode() + b"\n"
        self._file.write(_check(stamp, entry) + b" " + entry)
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _stored(
        self,
        shard: int,
        offset: int,
        length: int,
        crc32: int,
        extension: Any,
        shape: list,
        levels: Any = None,
        place: Any = None,
    ) -> PackedImage:
        with (self._folder / shard_name(shard)).open("rb") as tar:
            tar.seek(offset)
            data = tar.read(length)
        if len(data) != length or zlib.crc32(data) != crc32:
            raise ValueError("the image did not reach the disk")
        return PackedImage(data, extension, Shape(*shape), levels and Levels(**levels), place and tuple(place))


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _check(stamp: str, entry: bytes) -> bytes:
    return hashlib.sha256(stamp.encode() + entry).hexdigest()[:16].encode()


def _version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None


def _file_state(path: File) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _folder_state(folder: str | None) -> list[tuple[str, object]]:
    if folder is None:
        return []
    root = Path(folder).expanduser()
    paths = sorted(Path(parent, name) for parent, _, names in os.walk(root) for name in names) or [root]
    return [(str(path.relative_to(root)), _file_state(path)) for path in paths]


def _differences(header: bytes, options: dict[str, Any]) -> str:
    try:
        earlier, now = dict(json.loads(header)), json.loads(json.dumps(options))
    except (ValueError, TypeError):
        return "its record of them is damaged"
    changed = [name for name in earlier | now if earlier.get(name) != now.get(name)]
    return "; ".join(f"{name} was {json.dumps(earlier.get(name))}, not {json.dumps(now.get(name))}" for name in changed)
