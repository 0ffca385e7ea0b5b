"""What every kind of source is reduced to before packing."""

from dataclasses import dataclass
from pathlib import Path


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

    def __len__(self) -> int:
        return len(self.ids)

    def path(self, index: int) -> Path:
        return self.folder / self.files[index]

    def describe(self, index: int) -> str:
        return f"row {self.rows[index]}, {self.path(index)}" if self.rows else str(self.path(index))
