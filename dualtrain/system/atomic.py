"""Files that are either whole or absent, whenever the process dies."""

import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dualtrain.errors import RunError

_SCRATCH = ".dualtrain-partial-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write, such as a full disk, with the file's name."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. Mend that and run the same command again."
        ) from error


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is on the disk.

    This replaces whatever is there, so it is for caches and claimed folders. All else goes through `outputs`.
    """
    # In a folder of its own, which also catches a library's temporary files.
    scratch = path.with_name(f"{_SCRATCH}{zlib.crc32(os.fsencode(path.name)):08x}")
    with writing(path):
        scratch.mkdir(exist_ok=True)
        try:
            yield (partial := scratch / path.name)
            _sync(partial)
            partial.replace(path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    # The new name must outlive a power cut before an older file is pruned. Some mounts can't sync a folder.
    with suppress(OSError):
        _sync(path.parent)


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Wait until no other process is within this context for the folder. Where the disk has no locks, none waits."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".turn").open("a")
    with lock:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def remove_unfinished(folder: Path) -> None:
    """Delete what a kill left of writes into a folder that no other process is using."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(scratch, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
