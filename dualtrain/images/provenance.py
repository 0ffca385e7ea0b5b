"""What identifies a source file however it is packed: a checksum, and the patient and study in a DICOM's header."""

import hashlib
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

import imagecodecs

from dualtrain.images.codecs import as_unreadable, dicom_reader
from dualtrain.images.files import File
from dualtrain.images.formats import is_dicom
from dualtrain.images.shapes import UnreadableImage

_PLACEHOLDERS = {"", "-", "-1", "?", "#n/a", "<na>", "n/a", "na", "nan", "none", "null", "unknown", "missing"}
_PLACEHOLDERS |= {"anon", "anonymous", "anonymized", "anonymised", "removed"}
"""In place of a patient's id, these say that the patient is not known."""

_WHOLE_BYTES = 2**28
_STRETCHES, _STRETCH_BYTES = 16, 2**20


class Provenance(NamedTuple):
    checksum: int
    """A signed 64-bit number. That of a JPEG equals `stored_key` of the same bytes."""
    patient: str = ""
    """A hash of the PatientID."""
    study: str = ""
    """A hash of the StudyInstanceUID."""


def stored_key(length: Any, crc32: Any) -> Any:
    """An image's identity as any index knows it, from two numbers or two arrays."""
    return length << 32 | crc32


def provenance_of(files: Sequence[File]) -> Provenance:
    """The provenance of one image, whose channels may lie in several files. Raises OSError for a failed read."""
    found = []
    for each in files:
        with each.open("rb") as file:
            found.append(Provenance(_checksum(file), *_dicom_identity(file)))
    if len(found) == 1:
        return found[0]
    return found[0]._replace(checksum=hashed(repr([each.checksum for each in found]).encode()))


def provenance_of_bytes(data: bytes) -> Provenance:
    file = io.BytesIO(data)
    return Provenance(_checksum(file), *_dicom_identity(file))


def normalised(name: str) -> str:
    """`P07` and `p07 ` are one patient, and so are 7, 7.0 and 007. It is blank for a name such as `unknown`."""
    text = name.strip().casefold()
    text = text.removesuffix(".0") if text.removesuffix(".0").removeprefix("-").isdecimal() else text
    text = (text.lstrip("0") or "0") if text.isdecimal() else text  # A spreadsheet drops leading zeros.
    return "" if text in _PLACEHOLDERS else text


def pseudonym(name: str) -> str:
    """A hash of a patient's or a study's id, which is blank if the id says nothing."""
    return (text := normalised(name)) and hashlib.sha256(text.encode()).hexdigest()[:16]


def hashed(data: bytes) -> int:
    """A hash of the bytes, as a signed 64-bit number."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


def _checksum(file: IO[bytes]) -> int:
    size = file.seek(0, os.SEEK_END)
    if size > _WHOLE_BYTES:  # A slide of several gigabytes is known by evenly spaced stretches.
        stretches = [str(size).encode()]
        for number in range(_STRETCHES):
            file.seek((size - _STRETCH_BYTES) * number // (_STRETCHES - 1))
            stretches.append(file.read(_STRETCH_BYTES))
        return hashed(b"".join(stretches))
    file.seek(0)
    data = file.read()
    # JPEGs differ in length, which makes up for the few bits of a CRC. Files of other formats may all have one length.
    return stored_key(size, imagecodecs.deflate_crc32(data)) if data.startswith(b"\xff\xd8\xff") else hashed(data)


def _dicom_identity(file: IO[bytes]) -> list[str]:
    file.seek(0)
    names: Sequence[str] = ()
    if is_dicom(file):
        with suppress(UnreadableImage), as_unreadable():
            names = dicom_reader().read_identity(file)
    return list(map(pseudonym, names))
