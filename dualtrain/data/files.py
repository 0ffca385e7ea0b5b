"""Raw image files as an ImageSource, packed on the fly."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pyarrow as pa

from dualtrain.data.images import EXTENSIONS, Packing, Shape, is_dicom, joint_shapes, pack_image, packed_shape
from dualtrain.data.source import ImageShapes, UnreadableImage
from dualtrain.errors import UserError

# Grey and 8 bits, so that an unreadable file never widens the others' canvas.
_UNREADABLE = Shape(height=1, width=1, channels=1, bits=8)
# Headers cost latency rather than CPU, above all on mounted drives.
_HEADER_THREADS = 8
# Listed although nothing here reads them: they are then reported by name instead of going missing.
_OTHER_IMAGES = (".avif", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(path: Path) -> bool:
    """By its extension. A file without one, or named by a UID such as 1.2.840.7, counts if it is a DICOM."""
    if path.name.lower().endswith(EXTENSIONS + _OTHER_IMAGES):
        return True
    if (path.suffix and not path.suffix[1:].isdigit()) or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return is_dicom(file)
    except OSError:
        # It is then reported as unreadable instead of going missing.
        return True


def list_images(folder: Path) -> list[str]:
    """The sorted POSIX paths of the images below a folder. There is at least one."""
    try:
        names = sorted(_walk(folder, "", frozenset()))
    except OSError as error:
        raise UserError(f"Can't list {error.filename}: {error.strerror}.") from error
    if not names:
        raise UserError(f"{folder} holds no images. Give a folder with {', '.join(EXTENSIONS)} files.")
    for name in names:
        _check_name(folder, name)
    return names


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    # Data sets are often assembled from links, so they are followed, but not round a loop.
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_hidden(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        elif is_image(folder / entry.name):
            yield prefix + entry.name


def _check_name(folder: Path, name: str) -> None:
    try:
        name.encode()
    except UnicodeEncodeError:
        raise UserError(f"The name of {os.fsencode(folder / name)!r} is not UTF-8. Rename it.") from None


class ImageFiles:
    """A folder of images, or one image, as `pack` would have stored them."""

    def __init__(self, path: str | Path, packing: Packing) -> None:
        self.path = Path(path)
        self.packing = packing
        if self.path.is_dir():
            self._folder, names = self.path.absolute(), list_images(self.path)
        elif not self.path.exists():
            raise UserError(f"{self.path} does not exist. Give a folder of images or one image.")
        elif is_image(self.path):
            _check_name(self.path.parent, self.path.name)
            self._folder, names = self.path.absolute().parent, [self.path.name]
        else:
            raise UserError(f"{self.path} is not an image. Give a folder, or a {', '.join(EXTENSIONS)} file.")
        self._ids = pa.array(names, pa.string())
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            self._rows = np.array(list(pool.map(self._header_row, names)), np.int32)
        self._shapes = joint_shapes(self._rows)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> pa.Array:
        return self._ids

    @property
    def shapes(self) -> ImageShapes:
        return self._shapes

    def read(self, index: int) -> bytes:
        path = self._folder / self._ids[index].as_py()
        try:
            image = pack_image(path, self.packing)
        except UnreadableImage as error:
            raise UnreadableImage(f"{path}: {error}") from error
        except (FileNotFoundError, PermissionError) as error:
            # A broken link or a locked file: unlike other failed reads, a retry would not help.
            raise UnreadableImage(f"{path}: {error.strerror}") from error
        if astuple(image.shape) != tuple(self._rows[index]):
            raise UnreadableImage(f"{path}: changed since its header was read")
        return image.data

    def _header_row(self, name: str) -> tuple[int, ...]:
        try:
            return astuple(packed_shape(self._folder / name, self.packing))
        except (UnreadableImage, OSError):
            return astuple(_UNREADABLE)
