"""The output folder: claimed by one pack, and a shard set only once it is whole."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dualtrain.data.shards import INDEX, MANIFEST, UNFINISHED_MANIFEST, is_shard_set
from dualtrain.errors import UserError
from dualtrain.images.files import is_hidden

JOURNAL = "journal.unfinished"
UNREADABLE = "unreadable.jsonl"


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def check_free(folder: Path) -> None:
    """Refuse a folder that holds anything but the remains of an unfinished pack."""
    try:
        names = sorted(os.listdir(folder))
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"Can't pack into {folder}: {error.strerror}. Give a new or empty folder.") from error
    check_names(folder, names, packed=MANIFEST in names and is_shard_set(folder))


def check_names(folder: str | Path, names: list[str], packed: bool) -> None:
    if packed:
        raise UserError(
            f"{folder} already holds a packing. Give each packing or part its own folder, or delete this one first."
        )
    if UNFINISHED_MANIFEST in names:
        names = [name for name in names if name not in (UNFINISHED_MANIFEST, JOURNAL) and not is_written_by_pack(name)]
    foreign = [name for name in names if not is_hidden(name) and name != "lost+found"]
    if foreign:
        raise UserError(f"{folder} is not empty: it holds {foreign[0]}. Give a new or empty folder.")


@contextmanager
def claim(folder: Path) -> Iterator[BinaryIO]:
    """Hold the folder, and yield the file to write the manifest to.

    That file is the lock, and the sign that the folder's shards are a pack's remains. A killed process
    loses the lock and leaves the sign. One rename ends both roles and publishes the shards.
    A failure leaves the remains to resume from, or nothing if no work was done.
    """
    check_free(folder)
    created = not folder.exists()
    marker = folder / UNFINISHED_MANIFEST
    with _locked(marker) as manifest:
        try:
            # Another pack may have finished since the first look.
            check_free(folder)
        except UserError:
            marker.unlink()
            raise
        try:
            manifest.truncate(0)
            yield manifest
            manifest.flush()
            os.fsync(manifest.fileno())
        except BaseException:
            with suppress(OSError):
                if not any(map(is_written_by_pack, os.listdir(folder))):
                    (folder / JOURNAL).unlink(missing_ok=True)
                    marker.unlink()
                    if created:
                        folder.rmdir()
            raise
        marker.rename(folder / MANIFEST)
        (folder / JOURNAL).unlink(missing_ok=True)


@contextmanager
def _locked(marker: Path) -> Iterator[BinaryIO]:
    folder = marker.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = marker.open("ab")
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Give another folder.") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The holder may have renamed or removed the file between the open and the lock.
            held = os.path.samestat(os.fstat(file.fileno()), marker.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        if not held:
            raise UserError(f"Another pack is writing to {folder}. Wait for it, or give another folder.")
        yield file


def is_written_by_pack(name: str) -> bool:
    return name in (INDEX, UNREADABLE) or _is_shard(name)


def shard_bytes(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in filter(_is_shard, os.listdir(folder)))


def remove_other_shards(folder: Path, wanted: set[str]) -> None:
    """An earlier attempt may have got further with a longer source."""
    for name in set(filter(_is_shard, os.listdir(folder))) - wanted:
        (folder / name).unlink()


def _is_shard(name: str) -> bool:
    return re.fullmatch(r"shard-\d{6,}\.tar", name) is not None
