"""A recipe's `data` section as one list of samples: its sources in order, its table joined, its views grouped."""

import hashlib
from typing import Any

import numpy as np
import pyarrow as pa

from dualtrain.console import speaks_for_all, warn
from dualtrain.data.indexed import find_column
from dualtrain.data.opening import open_source
from dualtrain.data.parts import part_notes
from dualtrain.data.source import IndexedSource
from dualtrain.data.tables.joining import join_table
from dualtrain.data.tables.table import read_table
from dualtrain.data.views import ViewTable, group_patches, group_views
from dualtrain.errors import UserError
from dualtrain.host.heap import returnable_tables
from dualtrain.images.shapes import ImageShapes
from dualtrain.recipe.schema import Data, Hardware, Recipe
from dualtrain.storage.addresses import absolute, is_distant


class Dataset:
    """An ImageSource with columns. `notes` tells the user what was left out or kept along the way."""

    def __init__(self, data: Data, hardware: Hardware | None = None) -> None:
        self.name = " and ".join(source.path for source in data.sources)
        self.sources = [open_source(source, hardware or Hardware()) for source in data.sources]
        marks = [source.training_only for source in data.sources]
        if all(marks) and data.validation is not None:
            raise UserError("Every source in data.path is training_only: unmark one, or set data.validation=null.")
        self.packing = self.sources[int(np.argmin(marks))].packing
        """Of the first source that is validated on. `predict` repeats it."""
        self.notes = part_notes(self.sources)
        self.is_distant = any(is_distant(source.path) for source in data.sources)
        self._starts = np.cumsum([0, *map(len, self.sources)])
        self.image_ids = _chained([source.ids for source in self.sources])
        self._joined: dict[str, pa.Array] = {}
        if data.table is not None:
            table = read_table(data.table)
            self._joined = join_table(table, data.table_key, self.image_ids, self._packed_columns(), self.notes)
        self.views = self._group(data)
        """None if each image is a sample."""
        self.ids = self.image_ids if self.views is None else self.views.ids
        self.training_only = np.repeat(marks, np.diff(self._starts))
        sizes = _chained([source.shapes.sizes for source in self.sources])
        if self.views is not None:
            self.training_only, sizes = self.training_only[self.views.images[:, 0]], self.views.sizes(sizes)
        channels, bits = (max(getattr(each.shapes, name) for each in self.sources) for name in ("channels", "bits"))
        self.shapes = ImageShapes(sizes, channels, bits)
        self.fingerprint = self._fingerprint(marks)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*(name for source in self.sources for name in source.columns), *self._joined]))

    def column(self, name: str) -> pa.Array:
        """Each sample's cell, as text. The name's letter case matters only between two columns."""
        cells = self.image_column(name)
        return cells if self.views is None else self.views.common(cells, name)

    def image_column(self, name: str) -> pa.Array:
        name = find_column(name, self.columns, self.name)
        return self._joined[name] if name in self._joined else self._packed_column(name)

    def read(self, index: int) -> bytes:
        return self.read_image(index if self.views is None else int(self.views.images.flat[index]))

    def read_image(self, image: int) -> bytes:
        source, position = self.locate(image)
        return source.read(position)

    def locate(self, image: int) -> tuple[IndexedSource, int]:
        number = int(self._starts.searchsorted(image, "right")) - 1
        return self.sources[number], image - int(self._starts[number])

    def _packed_columns(self) -> dict[str, pa.Array]:
        return {name: self._packed_column(name) for name in self.columns}

    def _packed_column(self, name: str) -> pa.Array:
        """Empty for the images of a source that lacks it."""
        parts = []
        for source in self.sources:
            has = name.casefold() in map(str.casefold, source.columns)
            parts.append(source.column(name) if has else pa.repeat("", len(source)))
        return _chained(parts)

    def _group(self, data: Data) -> ViewTable | None:
        patches = max((each.packing.roi and each.packing.roi.patches) or 0 for each in self.sources)
        if data.views is not None:
            keys = {name: self.image_column(name) for name in data.views.by}
            # A later part continues the source before it, so a sample may straddle the two.
            begins = [(getattr(each, "part", None) or (1, 1))[0] == 1 for each in self.sources[1:]]
            starts = self._starts[[True, *begins, True]]
            return group_views(keys, self.image_ids, starts, data.views.count, patches or 1, self.notes)
        return group_patches(self.image_ids, self._starts, patches) if patches > 1 else None

    def _fingerprint(self, marks: list[bool]) -> str:
        if marks == [False] and not self._joined:
            return self.sources[0].fingerprint
        content = hashlib.sha256(repr([[each.fingerprint for each in self.sources], marks]).encode())
        for name, cells in sorted(self._joined.items()):
            content.update(repr([name, cells.to_pylist()]).encode())
        return content.hexdigest()


def _chained(parts: list[Any]) -> Any:
    """A lone part is not copied."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def absolute_addresses(data: Data) -> dict[str, Any]:
    """Overrides with which a recipe finds the same data from any working directory."""
    sources = [source.model_dump() | {"path": absolute(source.path)} for source in data.sources]
    return {
        "data.path": sources[0]["path"] if isinstance(data.path, str) else sources,
        "data.table": data.table and absolute(data.table),
    }


@returnable_tables()
def open_dataset(recipe: Recipe) -> Dataset:
    dataset = Dataset(recipe.data, recipe.hardware)
    if speaks_for_all():
        for note in dataset.notes:
            warn(note)
    return dataset
