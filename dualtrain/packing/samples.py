"""What every kind of source is reduced to before packing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dualtrain.images.files import File
from dualtrain.images.formats import JPEG_EXTENSIONS
from dualtrain.images.header import Header
from dualtrain.images.survey import read_headers
from dualtrain.packing.archives import Archive, ArchivedFile


@dataclass(frozen=True)
class Samples:
    """Lists of equal length, in packing order."""

    folder: Path
    files: list[str]
    """Paths from `folder`."""
    ids: list[str]
    columns: dict[str, list[str]]
    image_column: str | None = None
    rows: list[int] | None = None
    """Each sample's row in its table, if it has one."""
    archive: Archive | None = None
    """What holds the files, if `folder` is not a folder."""
    notes: list[str] = field(default_factory=list)
    """What was left out of the source, for the user."""
    held: Mapping[int, File] = field(default_factory=dict)
    """By position, the files that lie in memory."""
    more_files: list[list[str]] = field(default_factory=list)
    """Where each channel has a file: those of the second, the third and so on."""
    neighbours: list[tuple[int, int]] = field(default_factory=list)
    """In a series, the positions of the slices before and after each. At an end, its own."""

    def __len__(self) -> int:
        return len(self.ids)

    def path(self, index: int) -> File:
        if index in self.held:
            return self.held[index]
        return ArchivedFile(self.archive, self.files[index]) if self.archive else self.folder / self.files[index]

    def paths(self, index: int) -> list[File]:
        return [self.path(index), *(self.folder / files[index] for files in self.more_files)]

    def headers(self) -> list[Header | None]:
        """Each file's header, or None for an unreadable file."""
        # The images inside a Parquet file have their names as their ids.
        names = [
            name if name.lower().endswith(JPEG_EXTENSIONS) else file
            for name, file in zip(self.ids, self.files, strict=True)
        ]
        return read_headers(names if self.archive else self.files, self.path)

    def around(self, index: int, count: int) -> list[int]:
        """A slice's index, between those of `count` slices on either side."""
        found = [index]
        for _ in range(count if self.neighbours else 0):
            found = [self.neighbours[found[0]][0], *found, self.neighbours[found[-1]][1]]
        return found

    def in_order(self, order: list[int]) -> "Samples":
        """The samples at these positions. Those of a series must all be among them."""
        places = {old: new for new, old in enumerate(order)}

        def taken(values: list[Any]) -> list[Any]:
            return [values[index] for index in order]

        return replace(
            self,
            files=taken(self.files),
            ids=taken(self.ids),
            columns={name: taken(cells) for name, cells in self.columns.items()},
            rows=self.rows and taken(self.rows),
            held={places[index]: file for index, file in self.held.items() if index in places},
            more_files=list(map(taken, self.more_files)),
            neighbours=[
                (places[before], places[after]) for before, after in self.neighbours and taken(self.neighbours)
            ],
        )

    def describe(self, index: int) -> str:
        return f"row {self.rows[index]}, {self.path(index)}" if self.rows else str(self.path(index))
