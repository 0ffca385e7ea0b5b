"""What a container's reader reports of its samples."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from dualtrain.images.codecs import describe_bytes
from dualtrain.images.header import Header
from dualtrain.images.held import HeldFile
from dualtrain.images.provenance import Provenance, provenance_of_bytes
from dualtrain.images.shapes import UNREADABLE_SHAPE, Shape, UnreadableImage
from dualtrain.images.survey import header_of


class StoredImage(NamedTuple):
    offset: int
    length: int
    crc32: int
    shape: Shape
    plain: bool
    """The loader can decode it as it is stored."""
    provenance: Provenance
    header: Header | None

    @classmethod
    def of(cls, offset: int, data: bytes) -> "StoredImage":
        try:
            shape, plain = describe_bytes(data)
        except UnreadableImage:
            shape, plain = UNREADABLE_SHAPE, False
        return cls(
            offset, len(data), zlib.crc32(data), shape, plain, provenance_of_bytes(data), header_of(HeldFile("", data))
        )


@dataclass
class Found:
    id: str
    image: StoredImage
    columns: dict[str, str]
    bare: bool = False
    """No file with labels lies beside its image."""


@dataclass
class Scan:
    samples: list[Found] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """For each sample that is left out, the rest of a sentence that begins with the container's name."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The files that nothing reads, by extension."""
    notes: list[str] = field(default_factory=list)


class Malformed(Exception):
    """What is wrong with a container or a sample, as the rest of a sentence that begins with the container's name."""
