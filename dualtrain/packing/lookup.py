"""Finding the file that a table's cell names."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from pathlib import Path

from dualtrain.images.codecs import EXTENSIONS


class FileLookup:
    """Lists each folder once, where trying every extension would cost a dozen calls per cell."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listings: dict[str, dict[str, list[str]]] = {}

    def find(self, cell: str) -> list[str]:
        """The paths from `folder` that the cell may mean: none, one, or several if it is ambiguous."""
        return self._find(cell) or (self._find(cell.replace("\\", "/")) if "\\" in cell else [])

    def _find(self, cell: str) -> list[str]:
        parent, name = posixpath.split(cell)
        if parent not in self._listings:
            self._listings[parent] = _spellings(self.folder / parent)
        files = self._listings[parent].get(_spelling(name), [])
        return [posixpath.join(parent, file) for file in ([name] if name in files else files)]


def _spelling(name: str) -> str:
    # macOS stores an accent apart from its letter, and tables don't.
    stem, extension = posixpath.splitext(unicodedata.normalize("NFC", name).strip())
    return stem + (extension.lower() if extension.lower() in EXTENSIONS else extension)


def _spellings(folder: Path) -> dict[str, list[str]]:
    """The folder's files under each way to name them."""
    try:
        with os.scandir(folder) as scan:
            names = sorted(entry.name for entry in scan if not entry.is_dir())
    except OSError:
        return {}
    files = defaultdict(list)
    for name in names:
        files[_spelling(name)].append(name)
        stem, extension = posixpath.splitext(name)
        if extension.lower() in EXTENSIONS:
            files[_spelling(stem)].append(name)
    return files
