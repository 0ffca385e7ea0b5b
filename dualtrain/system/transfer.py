"""Files at any address, local or remote. Every call is retried, and raises OSError when that fails."""

import io
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dualtrain.system.addresses import base_name, is_http, is_remote
from dualtrain.system.clients import client
from dualtrain.system.retries import GaveUp, retrying
from dualtrain.system.signed import SignedReader

BLOCK_BYTES = 8 * 2**20
_CALLS_AT_ONCE, _BLOCKS_AT_ONCE = 32, 4
_VERSION_KEYS = ("generation", "ETag", "etag", "LastModified", "Last-Modified", "last_modified", "mtime", "created")


@dataclass(frozen=True)
class Entry:
    bytes: int
    version: str
    """Changes with the content, as far as the store tells."""
    is_folder: bool = False


def describe(address: str) -> Entry | None:
    """Describe what is at an address, or return None if nothing is."""
    filesystem, path = client(address)
    try:
        return _entry(retrying(lambda: filesystem.info(path), address))
    except (FileNotFoundError, NotADirectoryError):
        return None


def describe_all(addresses: Sequence[str]) -> list[Entry | None]:
    with ThreadPoolExecutor(_CALLS_AT_ONCE if any(map(is_remote, addresses)) else 1) as pool:
        return list(pool.map(describe, addresses))


def list_folder(address: str) -> dict[str, bool]:
    """Each name, and whether it is a folder. Over HTTP these are the links of the folder's page, if it has one."""
    if not is_remote(address):
        return retrying(lambda: _list_local(address), address)
    filesystem, path = client(address)
    path = f"{path}/" if is_http(address) else path.rstrip("/")
    try:
        found = retrying(lambda: filesystem.ls(path, detail=True), address)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except PermissionError:
        if is_http(address):
            return {}
        raise
    # A bucket may list the folder's own marker, and a file lists as itself.
    inside = [info for info in found if info["name"].strip("/") != path.strip("/")]
    return dict(sorted((base_name(info["name"]), info["type"] == "directory") for info in inside))


def _list_local(folder: str) -> dict[str, bool]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as scan:
        return dict(sorted((entry.name, entry.is_dir()) for entry in scan))
    return {}


def read_file(address: str) -> bytes:
    filesystem, path = client(address)
    return retrying(lambda: filesystem.cat_file(path), address)


def read_range(address: str, offset: int, length: int) -> bytes:
    read = range_reader(address)
    return retrying(lambda: read(offset, length), address, known_to_exist=True)


def range_reader(address: str) -> Callable[[int, int], bytes]:
    """One try at exactly `length` bytes from `offset`. It holds no file open, and any thread may call it."""
    filesystem, path = client(address)
    signed = SignedReader(address) if address.startswith(("s3://", "s3a://")) else None

    def read(offset: int, length: int) -> bytes:
        if signed and (data := signed.read(offset, length)):
            return data
        data = filesystem.cat_file(path, start=offset, end=offset + length)
        if len(data) != length:
            raise OSError(f"{address} gave {len(data):,} of the {length:,} bytes at {offset:,}")
        return data

    def read_local(offset: int, length: int) -> bytes:
        with open(address, "rb") as file:
            file.seek(offset)
            if len(data := file.read(length)) == length:
                return data
            fault = GaveUp if os.fstat(file.fileno()).st_size < offset + length else OSError
        raise fault(f"{address} gave {len(data):,} of the {length:,} bytes at {offset:,}")

    return read if is_remote(address) else read_local


def open_stream(address: str, size: int) -> io.BufferedReader:
    """Open an address for reading from start to end. A fault costs one block, not the whole file."""
    return io.BufferedReader(_Blocks(address, size), BLOCK_BYTES)


def download(address: str, size: int, path: Path) -> None:
    """`path` is then whole, or as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".download-") as folder:
        partial = Path(folder) / path.name
        if size <= BLOCK_BYTES:
            partial.write_bytes(read_file(address))
        else:
            with partial.open("wb") as file, ThreadPoolExecutor(_BLOCKS_AT_ONCE) as pool:
                for first in range(0, size, _BLOCKS_AT_ONCE * BLOCK_BYTES):
                    starts = range(first, size, BLOCK_BYTES)[:_BLOCKS_AT_ONCE]
                    file.writelines(pool.map(lambda at: read_range(address, at, min(BLOCK_BYTES, size - at)), starts))
        partial.replace(path)


def upload(path: Path, address: str) -> None:
    """Upload a file. In a bucket, the address then holds all of it, or what it held before."""
    filesystem, target = _writer(address)
    retrying(lambda: filesystem.put_file(str(path), target), address)


def write_file(address: str, data: bytes) -> None:
    filesystem, target = _writer(address)
    retrying(lambda: filesystem.pipe_file(target, data), address)


def remove(address: str) -> None:
    filesystem, path = client(address, writing=True)
    with suppress(FileNotFoundError):
        retrying(lambda: filesystem.rm_file(path), address)


def _writer(address: str) -> tuple[Any, str]:
    if is_http(address):
        raise GaveUp("an HTTP address can only be read")
    filesystem, target = client(address, writing=True)
    # Buckets have no folders, and their clients' `makedirs` would create a mistyped bucket.
    if not filesystem.async_impl:
        retrying(lambda: filesystem.makedirs(target.rpartition("/")[0], exist_ok=True), address)
    return filesystem, target


def _entry(info: dict[str, Any]) -> Entry:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(info.get("size") or 0, version, info["type"] == "directory" or info.get("mimetype") == "text/html")


class _Blocks(io.RawIOBase):
    def __init__(self, address: str, size: int) -> None:
        self._address, self._size, self._position = address, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = max(0, min(len(buffer), BLOCK_BYTES, self._size - self._position))
        if length:
            buffer[:length] = read_range(self._address, self._position, length)
        self._position += length
        return length
