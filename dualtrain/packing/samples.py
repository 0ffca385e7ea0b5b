"""What every kind of source is reduced to before packing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dualtrain.images.files import File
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

    def __len__(self) -> int:
        return len(self.ids)

    def path(self, index: int) -> File:
        if index in self.held:
            return self.held[index]
        return ArchivedFile(self.archive, self.files[index]) if self.archive else self.folder / self.files[index]

    def describe(self, index: int) -> str:
        return f"row {self.rows[index]}, {self.path(index)}" if self.rows else str(self.path(index))
