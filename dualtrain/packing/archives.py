"""Zips and tars whose files are read in place, in any order, by many threads."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import shutil
import tempfile
import weakref
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol

from dualtrain.console import say
from dualtrain.data.containers.found import Malformed
from dualtrain.data.containers.kinds import START_BYTES, kind_of
from dualtrain.data.containers.members import tar_members
from dualtrain.errors import UserError
from dualtrain.images.files import is_hidden
from dualtrain.images.shapes import UnreadableImage

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)


class Archive(Protocol):
    """A zip or tar whose members can be read by name. It can be pickled."""

    path: Path
    names: list[str]

    def read(self, name: str) -> bytes: ...


@dataclass(frozen=True)
class ArchivedFile:
    archive: Archive
    member: str

    def __str__(self) -> str:
        return f"{self.archive.path}/{self.member}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.member)

    def read_bytes(self) -> bytes:
        return self.archive.read(self.member)

    def beside(self, name: str) -> "ArchivedFile | None":
        member, names = posixpath.join(posixpath.dirname(self.member), name), self.archive.names
        place = bisect_left(names, member)
        return ArchivedFile(self.archive, member) if names[place : place + 1] == [member] else None

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self.read_bytes())

    def stat(self) -> os.stat_result:
        return self.archive.path.stat()


class Zip:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            entries = self._file.infolist()
        except _DAMAGE as error:
            raise UserError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
        if any(entry.flag_bits & 1 for entry in entries):
            raise UserError(f"{path} has a password. Unpack it, and give the folder.")
        named = {_zip_name(entry): entry.filename for entry in entries}
        self._stored = {name: stored for name, stored in named.items() if _is_shown(name)}
        self.names = sorted(self._stored)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_file"}

    @cached_property
    def _file(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.path)

    def read(self, name: str) -> bytes:
        try:
            return self._file.read(self._stored[name])
        except NotImplementedError as error:
            raise UserError(f"{self.path} can't be read in place ({error}). Unpack it, and give the folder.") from None
        except _DAMAGE as error:
            raise UnreadableImage(f"damaged in the zip ({error})") from None


class Tar:
    def __init__(self, path: Path, compressed: bool) -> None:
        self.path = self._plain = path.absolute()
        if compressed:
            self._decompress()
        try:
            with self._plain.open("rb") as file:
                self._members = {each.name.lstrip("/"): each for each in tar_members(file) if _is_shown(each.name)}
        except Malformed as error:
            raise UserError(f"{path} {error}") from None
        self.names = sorted(self._members)

    def read(self, name: str) -> bytes:
        with self._plain.open("rb") as file:
            return self._members[name].read(file)

    def _decompress(self) -> None:
        """A compressed stream can be read only from its start."""
        with self.path.open("rb") as file:
            decompressor = _DECOMPRESSORS.get(file.read(2))
        unpack = f"{self.path} is compressed, and not a tar in gzip, bzip2 or xz. Unpack it, and give what it holds."
        if decompressor is None:
            raise UserError(unpack)
        descriptor, name = tempfile.mkstemp(".tar", "dualtrain-")
        self._plain = Path(name)
        weakref.finalize(self, self._plain.unlink, missing_ok=True)
        try:
            with open(descriptor, "wb") as copy, decompressor(self.path) as stream:
                if kind_of(start := stream.read(START_BYTES)) != "tar":
                    raise UserError(unpack)
                say(f"Decompressing {self.path.name} into {self._plain.parent} for the time being.")
                copy.write(start)
                shutil.copyfileobj(stream, copy, 2**20)
        except (*_DAMAGE, OSError) as error:
            remedy = "Make room, or set TMPDIR" if getattr(error, "errno", None) else "Copy it again"
            raise UserError(f"Can't decompress {self.path} into {self._plain.parent}: {error}. {remedy}.") from None


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Windows may write backslashes, and macOS writes UTF-8 without the flag that says so."""
    name = entry.filename
    if not entry.flag_bits & 0x800:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def _is_shown(name: str) -> bool:
    return not name.endswith("/") and not any(map(is_hidden, name.split("/")))
