"""Finding the file that a table's cell names."""

import glob
import os
import posixpath
import unicodedata
from collections import defaultdict
from pathlib import Path

from dualtrain.images.files import is_hidden
from dualtrain.images.formats import ARRAY_EXTENSIONS, EXTENSIONS, SLIDE_EXTENSIONS, USUAL_EXTENSIONS, split_extension

_DEEPEST = 4


class FileLookup:
    """Lists each folder once, where trying every extension would cost a dozen calls per cell."""

    def __init__(self, folder: Path, below: bool = False) -> None:
        """With `below`, a cell may also start from any folder a few levels down."""
        self.folder = folder
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._below = _folders_by_ending(folder) if below else None

    def find(self, cell: str) -> list[str]:
        """The paths from `folder` that the cell may mean: none, one, or several if it is ambiguous."""
        return self._find(cell) or (self._find(cell.replace("\\", "/")) if "\\" in cell else [])

    def _find(self, cell: str) -> list[str]:
        parent, name = posixpath.split(cell)
        if parent not in self._listings:
            self._listings[parent] = _spellings(self.folder, self._folders(parent))
        files = self._listings[parent].get(_spelling(name), [])
        return [file for file in files if posixpath.basename(file) == name] or files

    def _folders(self, parent: str) -> list[str]:
        if self._below is not None:
            return self._below.get(posixpath.normpath(parent), [])
        if "*" in parent and not os.path.isdir(self.folder / parent):
            return sorted(glob.glob("*".join(map(glob.escape, parent.split("*"))), root_dir=self.folder))
        return [parent]


def _folders_by_ending(root: Path) -> dict[str, list[str]]:
    """a/b is listed under `a/b`, `b` and `.`"""
    found, seen = defaultdict(list), set()
    for place, inner, _ in os.walk(root, followlinks=True):
        parts, real = Path(place).relative_to(root).parts, os.path.realpath(place)
        inner[:] = sorted(name for name in inner if not is_hidden(name) and len(parts) < _DEEPEST and real not in seen)
        for start in range(len(parts) + 1) if real not in seen else ():
            found["/".join(parts[start:]) or "."].append("/".join(parts))
        seen.add(real)
    return found


def _spelling(name: str) -> str:
    # macOS stores an accent apart from its letter, and tables don't.
    stem, extension = posixpath.splitext(unicodedata.normalize("NFC", name).strip())
    return stem + (extension.lower() if extension.lower() in EXTENSIONS else extension)


def _spellings(root: Path, folders: list[str]) -> dict[str, list[str]]:
    """The paths of the folders' files, under each way to name them."""
    files, rare, others = (defaultdict[str, list[str]](list) for _ in range(3))
    for folder in folders:
        for name in _file_names(root / folder):
            path, (stem, extension) = posixpath.join(folder, name), split_extension(name)
            files[_spelling(name)].append(path)
            if extension.lower() in EXTENSIONS:
                (files if extension.lower() in USUAL_EXTENSIONS else rare)[_spelling(stem)].append(path)
            elif extension.lower() in ARRAY_EXTENSIONS + SLIDE_EXTENSIONS:
                others[_spelling(stem)].append(path)
    return others | rare | files


def _file_names(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as scan:
            return sorted(entry.name for entry in scan if not entry.is_dir())
    except (OSError, ValueError):
        return []
