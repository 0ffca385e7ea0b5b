"""Listing the images below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from dualtrain.errors import UserError
from dualtrain.images.codecs import EXTENSIONS, is_dicom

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
