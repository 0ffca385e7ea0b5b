"""A frozen backbone's features on a local disk, within a size that all processes of a machine share.

A store is one folder, for one backbone and one source of images. It has a file for each orientation and each block of
consecutive images. A file is only ever replaced whole, so a kill leaves nothing half written, and no index is kept in
RAM.
"""

import fcntl
import math
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from dualtrain.errors import RunError
from dualtrain.system.cache import SPARE_DISK_BYTES, locked
from dualtrain.units import format_bytes, parse_bytes

VERSION = 1
"""It is part of each store's name, so a store of another version is never opened."""
LARGEST_IMAGE_BYTES = 2**19
_BLOCK_BYTES, _BLOCK_IMAGES = 2**26, 2048
_IN_USE = "in-use"
"""Each process that uses a store holds a shared lock on this file. It says to how many bytes the store may grow."""


class FeatureStore:
    """A block's file starts with an int16 for each image, which is its row or -1. The rows follow."""

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.folder, self._shape, self._dtype = folder, shape, dtype
        self.image_bytes = math.prod(shape) * dtype.itemsize
        self.block_images = min(_BLOCK_IMAGES, _BLOCK_BYTES // self.image_bytes)
        self.header_bytes = 2 * self.block_images

    def held(self, orientation: int, block: int) -> np.ndarray:
        """A mask of the block's images whose features are there."""
        return self._open(orientation, block)[0] >= 0

    def add(self, orientation: int, images: np.ndarray, features: np.ndarray) -> None:
        """Add the features of images that lie in one block. The caller holds that block's `claim`."""
        block, places = int(images[0]) // self.block_images, images % self.block_images
        numbers, rows = self._open(orientation, block)
        new, numbers = numbers[places] < 0, numbers.copy()
        numbers[places[new]] = len(rows) + np.arange(new.sum())
        added = torch.from_numpy(features[new]).to(self._dtype).contiguous().view(torch.uint8).numpy()
        path = self._path(orientation, block)
        draft = path.with_suffix(f".{secrets.token_hex(4)}.draft")
        try:
            with draft.open("wb") as file:
                for part in (numbers, rows, added):
                    file.write(part.data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise RunError(
                f"Can't write to the feature cache in {self.folder}: {error.strerror}. Make room there, or set "
                "hardware.cache_dir to another folder."
            ) from error

    def read(self, orientations: np.ndarray, images: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        """Copy each image's features, in its orientation, to its place in `into`."""
        blocks, within = np.divmod(images, self.block_images)
        files = blocks * 8 + orientations
        for file in np.unique(files).tolist():
            own = np.flatnonzero(files == file)
            numbers, rows = self._open(file % 8, file // 8)
            if ((wanted := numbers[within[own]]) < 0).any():
                raise RunError(
                    f"The feature cache in {self.folder} was deleted or damaged while it was in use. Run the same "
                    "command again."
                )
            into[places[own]] = torch.from_numpy(rows[wanted]).view(self._dtype).float().view(-1, *self._shape).numpy()

    @contextmanager
    def claim(self, orientation: int, block: int) -> Iterator[bool]:
        """Whether no other process is filling this block. The claim ends with the process."""
        with self._path(orientation, block).with_suffix(".claim").open("a") as file:
            yield _try_to_lock(file.fileno())

    def _path(self, orientation: int, block: int) -> Path:
        return self.folder / f"{orientation}-{block:06d}.features"

    def _open(self, orientation: int, block: int) -> tuple[np.ndarray, np.ndarray]:
        """Each image's row number, and the rows as bytes. A file that is missing or cut short holds nothing."""
        with suppress(OSError, ValueError), self._path(orientation, block).open("rb") as file:
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            numbers, rows = content[: self.header_bytes].view(np.int16), content[self.header_bytes :]
            if len(rows) and len(rows) == (int(numbers.max()) + 1) * self.image_bytes:
                return numbers, rows.reshape(-1, self.image_bytes)
        return np.full(self.block_images, -1, np.int16), np.empty((0, self.image_bytes), np.uint8)


def reserve_room(root: Path, growth: Mapping[Path, int], setting: str, held: ExitStack) -> str | None:
    """Make room for these stores to grow by so many bytes each, or say why there is none.

    The stores that were used longest ago give way. One that is in use never does, and these are until `held` closes.
    """
    with locked(root / ".lock"):
        sizes = {each: _bytes_in(each) for each in root.iterdir() if re.fullmatch("[0-9a-f]{32}", each.name)}
        available = shutil.disk_usage(root).free + sum(sizes.values())
        limit = available // 2 if setting == "auto" else min(parse_bytes(setting), available - SPARE_DISK_BYTES)
        promised = {folder: _promised_bytes(folder) for folder in sizes}
        own = {folder: max(sizes.get(folder, 0) + size, promised.get(folder) or 0) for folder, size in growth.items()}
        others = {folder: size for folder, size in sizes.items() if folder not in own}
        idle = [folder for folder in others if promised[folder] is None]
        busy = sum(max(size, promised[folder] or 0) for folder, size in others.items() if folder not in idle)
        if (total := sum(own.values()) + busy) > limit:
            beside = f", beside {format_bytes(busy)} that other runs are using" if busy else ""
            return (
                f"they take {format_bytes(total - busy)}{beside}, and hardware.feature_cache={setting} leaves "
                f"{format_bytes(max(limit, 0))} in {root}"
            )
        for folder in sorted(idle, key=_last_use, reverse=True):
            if total + sizes[folder] > limit:
                shutil.rmtree(folder, ignore_errors=True)
            else:
                total += sizes[folder]
        for folder, size in own.items():
            folder.mkdir(exist_ok=True)
            for draft in folder.glob("*.draft") if promised.get(folder) is None else ():
                draft.unlink(missing_ok=True)  # Of a process that was killed.
            (folder / _IN_USE).write_text(str(size))
            fcntl.flock(held.enter_context((folder / _IN_USE).open()), fcntl.LOCK_SH)
    return None


def disk_name(root: Path) -> str:
    """A name that is equal for the processes that see this folder on one disk."""
    with locked(root / ".lock"):
        if not (path := root / ".disk").exists():
            path.write_text(secrets.token_hex())
        return path.read_text()


def _bytes_in(folder: Path) -> int:
    total = 0
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # Another process's draft.
            total += entry.stat().st_size * (entry.name != _IN_USE)
    return total


def _promised_bytes(folder: Path) -> int | None:
    """The size to which a store may grow, or None if no process is using it."""
    with suppress(OSError, ValueError), (folder / _IN_USE).open("r+") as file:
        return None if _try_to_lock(file.fileno()) else int(file.read())
    return None


def _last_use(folder: Path) -> float:
    return (folder / _IN_USE).stat().st_mtime if (folder / _IN_USE).exists() else 0


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
