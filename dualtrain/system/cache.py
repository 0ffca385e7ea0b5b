"""Images kept on a local disk, within a size that all processes of a machine share.

An epoch reads each image once, in a fresh order, so no image is worth more than another. A full cache therefore
keeps what it has, and makes room only by dropping data sets that are no longer read.
"""

import fcntl
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dualtrain.errors import UserError

IDLE_SECONDS = 600
"""A data set that nobody has read for this long gives way to another."""
_RECHECK_SECONDS = 10
SPARE_DISK_BYTES = 10**9
_BLOCK_BYTES = 4096
_LEDGER = "bytes"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Excludes other threads and processes, and ends with the process."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cache_folder(cache_dir: str, name: str) -> Path:
    folder = Path(cache_dir).expanduser().absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".writable").touch()
    except OSError as error:
        raise UserError(
            f"Can't write to {folder}: {error.strerror}. Set hardware.cache_dir to another folder."
        ) from None
    return folder


class DiskCache:
    """The caller checks what it gets: an entry may be half written, or damaged."""

    def __init__(self, root: Path, data_set: str, limit_bytes: int) -> None:
        self._root, self._folder, self._limit_bytes = root, root / data_set, limit_bytes
        self._touch_at = self._full_until = 0.0
        self._warned = False

    def get(self, name: str) -> bytes | None:
        with suppress(OSError):
            if time.monotonic() >= self._touch_at:
                self._touch_at = time.monotonic() + _RECHECK_SECONDS
                (self._folder / _LEDGER).touch()
            return (self._folder / name).read_bytes()
        return None

    def put(self, name: str, data: bytes) -> None:
        """A cache that fails costs time, and never the run."""
        path = self._folder / name
        if time.monotonic() < self._full_until and not path.exists():
            return
        try:
            with locked(self._root / ".lock"):
                if not path.exists() and not self._reserve(-(-len(data) // _BLOCK_BYTES) * _BLOCK_BYTES):
                    self._full_until = time.monotonic() + _RECHECK_SECONDS
                    return
                file = path.open("wb")
            with file:
                file.write(data)
        except OSError as error:
            self._full_until = time.monotonic() + _RECHECK_SECONDS
            if not self._warned:
                self._warned = True
                logging.getLogger("dualtrain").warning("Warning: can't add to the cache in %s: %s", self._root, error)

    def _reserve(self, size: int) -> bool:
        """The ledger grows before the file is written, so a kill leaves it too high and never too low."""
        held = {ledger.parent: _held_bytes(ledger) for ledger in self._root.glob(f"*/{_LEDGER}")}
        for folder in sorted(held, key=_last_read):
            # More than the limit is held only after the limit has been lowered.
            is_over = held[folder] > self._limit_bytes
            is_idle = folder != self._folder and time.time() - _last_read(folder) > IDLE_SECONDS
            if is_over or (is_idle and sum(held.values()) + size > self._limit_bytes):
                shutil.rmtree(folder)
                del held[folder]
        if sum(held.values()) + size > self._limit_bytes:
            return False
        if shutil.disk_usage(self._root).free < size + SPARE_DISK_BYTES:
            raise OSError("the disk is nearly full")
        self._folder.mkdir(exist_ok=True)
        (self._folder / _LEDGER).write_text(str(held.get(self._folder, 0) + size))
        return True


def _held_bytes(ledger: Path) -> int:
    try:
        return int(ledger.read_text())
    except ValueError:
        return sum(-(-path.stat().st_size // _BLOCK_BYTES) * _BLOCK_BYTES for path in ledger.parent.iterdir())


def _last_read(folder: Path) -> float:
    return (folder / _LEDGER).stat().st_mtime
