"""A recipe's `data` section as one list of samples: its sources in order, its table joined, its views grouped."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import groupby
from operator import add, itemgetter
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.data.choosing import chosen_rows
from dualtrain.data.containers.foreign import ForeignSet
from dualtrain.data.copies import copy_codes, may_be_blank, shared_tile_codes
from dualtrain.data.indexed import find_column
from dualtrain.data.masks import Masks, Rasters, StoredMasks, WholeRasters
from dualtrain.data.opening import open_sources
from dualtrain.data.path_columns import path_columns
from dualtrain.data.pseudo_labels import PseudoLabels
from dualtrain.data.roles import role_in, role_of
from dualtrain.data.slide_tiles import SlideTiles
from dualtrain.data.source import IndexedSource
from dualtrain.data.tables.cells import Columns
from dualtrain.data.tables.joining import join_table
from dualtrain.data.tables.table import read_table
from dualtrain.data.views import BagFile, ViewTable, group_patches, group_views
from dualtrain.errors import UserError
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import Bag, ByView, ImageShapes, grid_of
from dualtrain.recipe.schema import Data, Hardware, Recipe, Views
from dualtrain.system.addresses import absolute, base_name, is_distant

_CELLS_AT_ONCE = 64


class Dataset:
    """An ImageSource with columns. `notes` tells the user what was left out or kept along the way.

    Each image of a sample is one of its views. A slide counts as one image, and gives a view for each of its tiles.
    """

    def __init__(
        self,
        data: Data,
        hardware: Hardware | None = None,
        labelled: bool = False,
        sources: list[IndexedSource] | None = None,
        packing: Packing | None = None,
    ) -> None:
        """`labelled` says that its samples are to have labels. `sources` are those of `data.path`, if they are open.

        `packing` is a run's, by which the images of tars and TFRecords are then converted.
        """
        self.name = " and ".join(source.path for source in data.sources)
        self.sources = sources or open_sources(data.sources, hardware or Hardware(), packing)
        marks = [source.training_only for source in data.sources]
        if all(marks) and data.validation is not None:
            raise UserError("Every source in data.path is training_only: unmark one, or set data.validation=null.")
        self.packing = self.sources[int(np.argmin(marks))].packing
        """Of the first source that is validated on. `predict` repeats it."""
        _check_alike(self.sources)
        self.notes = [note for source in self.sources for note in source.notes]
        self.is_distant = any(is_distant(source.path) for source in data.sources)
        self._starts = np.cumsum([0, *map(len, self.sources)])
        self.image_ids = _chained([source.ids for source in self.sources])
        self.pseudo_labels = _pseudo_labels(data, self.sources)
        """By the place of their source. `data.where` and `data.table_missing` leave such a source whole."""
        unlabelled = np.repeat([bool(each.pseudo_labels) for each in data.sources], np.diff(self._starts))
        self._joined: dict[str, pa.Array] = {}
        self._kept: np.ndarray | None = None
        self._masks: Masks | None = None
        self._named_split = _split_by_names(self.sources)
        self._of_paths = path_columns([source.ids for source in self.sources])
        self._in_table = np.ones(len(self.image_ids), bool)
        if data.table is not None:
            self._joined, self._in_table = join_table(
                read_table(data.table), data.table_key, self.image_ids, self._packed_columns(), self.notes
            )
        self._in_table = self._in_table | unlabelled
        kept = self._sound(data, (labelled and data.table is None) & ~unlabelled) & (
            self._in_table | (data.table_missing != "drop")
        )
        kept &= chosen_rows(data.where, self.image_ids, self.image_column, self.notes) | unlabelled
        if not kept.all():
            self._kept, self.image_ids = np.flatnonzero(kept), self.image_ids.filter(kept)
        self._view_settings = data.views
        self.views = self._group(data)
        """None if each image is a sample."""
        if self.views is not None and any(source.tiles for source in self.sources):
            self.views = replace(self.views, tiles=self.view_counts)
        self.ids = self.image_ids if self.views is None else self.views.ids
        self.training_only = self._of_kept(np.repeat(marks, np.diff(self._starts)))
        if self.views is not None:
            self.training_only = self.training_only[self.views.images[:, 0]]
        self.fingerprint = self._fingerprint(marks)

    @classmethod
    def of(cls, recipe: Recipe) -> "Dataset":
        return cls(recipe.data, recipe.hardware, labelled=True)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def shapes(self) -> ImageShapes:
        channels, bits = (max(getattr(each.shapes, name) for each in self.sources) for name in ("channels", "bits"))
        levels = reduce(add, [each.shapes.levels for each in self.sources]) if self.packing.bands else None
        planes = self.packing.masking.planes if self.packing.masking else 0
        shapes = ImageShapes(self.image_sizes, channels, bits, levels, mask_planes=planes)
        return shapes if self.views is None else self._shapes_of_views(shapes, self.views, self._view_settings)

    @property
    def columns(self) -> list[str]:
        packed = [name for source in self.sources for name in source.columns]
        named = [] if self._named_split is None or "split" in map(str.casefold, packed) else ["split"]
        return list(dict.fromkeys([*packed, *named, *self._of_paths, *self._joined]))

    @property
    def image_sizes(self) -> np.ndarray:
        return self._of_kept(_chained([source.shapes.sizes for source in self.sources]))

    def original_sizes(self) -> np.ndarray:
        """Each sample's height and width before `pack` shrank it, which is what coordinates refer to."""
        if self.views is not None or any(each.packing.roi for each in self.sources):
            raise UserError(f"Boxes and points need whole, single images, and {self.name} has regions or views.")
        sizes = []
        for source in self.sources:
            stored, box = source.shapes.sizes, source.packing.size
            if source.recorded_sizes is None and box and (stored == box).any():
                raise UserError(f"{self.name} does not say how large its images were before --size. Pack it again.")
            sizes.append(stored if source.recorded_sizes is None else source.recorded_sizes)
        return self._of_kept(_chained(sizes))

    @property
    def view_counts(self) -> np.ndarray:
        """For each image 1, or a slide's number of tiles."""
        return self._of_kept(_view_counts(self.sources))

    @property
    def view_sources(self) -> list[SlideTiles | IndexedSource]:
        """For each source, what its views are read from."""
        return [source.tiles or source for source in self.sources]

    @property
    def content_keys(self) -> np.ndarray:
        return self._of_kept(_chained([source.content_keys for source in self.sources]))

    @property
    def source_keys(self) -> np.ndarray:
        return self._of_kept(_chained([source.source_keys for source in self.sources]))

    @property
    def in_table(self) -> np.ndarray:
        """A mask of the images that have a row in `data.table`."""
        return self._of_kept(self._in_table)

    @property
    def table_columns(self) -> list[str]:
        return list(self._joined)

    @property
    def image_sources(self) -> np.ndarray:
        """Each image's place in `sources`."""
        return self._of_kept(np.repeat(np.arange(len(self.sources)), np.diff(self._starts)))

    @property
    def sample_sources(self) -> np.ndarray:
        return self.image_sources if self.views is None else self.image_sources[self.views.images[:, 0]]

    @property
    def pseudo_labelled(self) -> np.ndarray:
        """A mask of the samples whose source has `pseudo_labels`."""
        return np.isin(self.sample_sources, list(self.pseudo_labels))

    @property
    def label_columns(self) -> Columns:
        """The columns as labels are read from them: blank for the samples that have pseudo-labels instead."""
        return _Blanked(self, self.pseudo_labelled) if self.pseudo_labels else self

    @property
    def owners(self) -> np.ndarray:
        """Each image's sample, or -1 for a view that is left out."""
        return np.arange(len(self)) if self.views is None else self.views.owners(len(self.image_ids))

    @property
    def may_be_blank(self) -> np.ndarray:
        return may_be_blank(self.content_keys, self.image_sizes) | (self.packing.bands is not None)

    @property
    def masks(self) -> Masks | None:
        """None unless every source was packed with `--masks`."""
        if self._masks is None and all(stored := [getattr(each, "masks", None) for each in self.sources]):
            self._masks = Masks.of(cast(list[StoredMasks], stored), self._kept)
        return self._masks

    @property
    def rasters(self) -> Rasters:
        """Call this once for a stream of tiles, since the result holds what was decoded."""
        return self.masks or WholeRasters(self.shapes.sizes, self.read)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_masks": None}

    @cached_property
    def copies(self) -> list[np.ndarray]:
        """Which images are copies of each other, numbered as by `copy_codes`."""
        sources = self.source_keys
        if self.views is not None:  # A file's patches or frames are one sample, and the first stands for all.
            ids = self.image_ids
            later = np.append(False, pc.equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False))
            sources = np.where(later & (sources == np.roll(sources, 1)), 0, sources)
        codes = copy_codes(sources, self.content_keys, self.may_be_blank, self.read_image)
        return [*codes, self.shared_tiles] if self.is_slide.any() else codes

    @cached_property
    def shared_tiles(self) -> np.ndarray:
        """Likewise for the slides that have a tile in common."""
        return self._of_kept(shared_tile_codes(self.sources))

    @property
    def is_slide(self) -> np.ndarray:
        return np.array([source.tiles is not None for source in self.sources])[self.image_sources]

    def column(self, name: str) -> pa.Array:
        """Each sample's cell, as text. The name's letter case matters only between two columns."""
        cells = self.image_column(name)
        return cells if self.views is None else self.views.common(cells, name)

    def image_column(self, name: str) -> pa.Array:
        name = find_column(name, self.columns, self.name)
        return self._of_kept(self._joined[name] if name in self._joined else self._packed_column(name))

    def packed_values(self, name: str) -> set[str]:
        """The cells that a column had before `data.table` was joined."""
        return set(pc.unique(self._packed_column(name)).to_pylist())

    def files_of(self, sample: int) -> list[BagFile]:
        """In the order of the sample's images."""
        row = np.array([sample]) if self.views is None else self.views.images[sample]
        files, images = [], row[row >= 0]
        for name, group in groupby(zip(self.image_ids.take(images).to_pylist(), images, strict=True), itemgetter(0)):
            count, corners = 0, list[list[int]]()
            for source, at in (self.locate(image) for _, image in group):
                own = source.tiles.places[source.tiles.of_slide(at)][:, 1::-1].tolist() if source.tiles else []
                count, corners = count + max(1, len(own)), corners + own
            files.append(BagFile(name, count, corners))
        return files

    def read(self, index: int) -> bytes:
        if self.views is None:
            return self.read_image(index)
        (number,), (position,) = self.locate_views(*np.divmod([index], self.views.shape[1]))
        return self.view_sources[number].read(int(position))

    def read_image(self, image: int) -> bytes:
        source, position = self.locate(image)
        return source.read(position)

    def locate(self, image: int) -> tuple[IndexedSource, int]:
        image = image if self._kept is None else int(self._kept[image])
        number = int(self._starts.searchsorted(image, "right")) - 1
        return self.sources[number], image - int(self._starts[number])

    def locate_views(self, samples: np.ndarray, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each view's place in `view_sources`, and its position there."""
        images, tiles = (samples, views) if self.views is None else self.views.locate(samples, views)
        images = images if self._kept is None else self._kept[images]
        numbers = self._starts.searchsorted(images, "right") - 1
        positions = images - self._starts[numbers]
        for number, source in enumerate(self.sources):
            if source.tiles:
                own = numbers == number
                positions[own] = source.tiles.firsts[positions[own]] + tiles[own]
        return numbers, positions

    def stored_images(self, samples: np.ndarray) -> list[np.ndarray]:
        """For each source, a mask of the images that belong to these samples."""
        mask, images = np.zeros(self._starts[-1], bool), samples if self.views is None else self.views.images[samples]
        images = images[images >= 0]
        mask[images if self._kept is None else self._kept[images]] = True
        return np.split(mask, self._starts[1:-1])

    def _of_kept(self, values: Any) -> Any:
        if self._kept is None:
            return values
        return values[self._kept] if isinstance(values, np.ndarray) else values.take(self._kept)

    def _shapes_of_views(self, images: ImageShapes, table: ViewTable, settings: Views | None) -> ImageShapes:
        sizes, (samples, views), bag = ByView(table.shape, partial(table.sizes, images.sizes)), table.shape, None
        if settings and settings.keeps_all:
            views, bag = min(views, settings.count), Bag(sizes, table.lengths, settings.pick, settings.scores_all)
        return replace(
            images,
            sizes=sizes[np.arange(samples)[:, None], np.arange(views)],
            bag=bag,
            tile_grid=ByView(table.shape, self._tile_grid) if all(each.tiles for each in self.sources) else None,
            listed_sizes=images.sizes[table.images[table.images >= 0]] if bag else None,
        )

    def _tile_grid(self, samples: np.ndarray, views: np.ndarray) -> np.ndarray:
        """A view that a sample lacks gets the place of its first."""
        assert self.views is not None
        numbers, positions = self.locate_views(samples, views * ((views >= 0) & (views < self.views.lengths[samples])))
        grid = np.zeros((*samples.shape, 2), np.float32)
        for number, source in enumerate(self.sources):
            if source.tiles and (own := numbers == number).any():
                grid[own] = grid_of(source.tiles.places[positions[own]])
        return grid

    def _sound(self, data: Data, labelled: np.ndarray) -> np.ndarray:
        """A mask without the few images whose label files are missing. Too many bad samples are refused."""
        faults, images = [fault for source in self.sources for fault in source.faults], len(self.image_ids)
        allowed = math.ceil(round(data.max_unreadable * (images + len(faults)), 6))
        bare = labelled & _chained(
            [each.bare if isinstance(each, ForeignSet) else np.zeros(len(each), bool) for each in self.sources]
        )
        if bare.sum() + len(faults) > allowed or 2 * bare.sum() > images:
            bare = np.zeros(images, bool)  # They may have labels from elsewhere, or be left out by data.where.
        faults += [
            f"{self.name} has no label file in sample {name}." for name in self.image_ids.filter(bare).to_pylist()
        ]
        listed = "".join(f"\n  {fault}" for fault in faults[:5])
        if len(faults) > allowed:
            raise UserError(
                f"{len(faults):,} samples are unreadable beside {images:,} sound ones, more than data.max_unreadable "
                f"allows:{listed}"
            )
        if faults:
            self.notes.append(f"{len(faults):,} unreadable sample(s) are left out:{listed}")
        return ~bare

    def _packed_columns(self) -> dict[str, pa.Array]:
        return {name: self._packed_column(name) for name in self.columns}

    def _packed_column(self, name: str) -> pa.Array:
        """For the images of a source that lacks it, what their names state, or else blanks."""
        implied = self._named_split if name.casefold() == "split" else self._of_paths.get(name)
        parts = []
        for source, start in zip(self.sources, self._starts.tolist(), strict=False):
            if name.casefold() in map(str.casefold, source.columns):
                parts.append(source.column(name))
            else:
                parts.append(pa.repeat("", len(source)) if implied is None else implied.slice(start, len(source)))
        return _chained(parts)

    def _group(self, data: Data) -> ViewTable | None:
        patches = max((each.packing.roi and each.packing.roi.patches) or 0 for each in self.sources)
        edges = self._starts if self._kept is None else self._kept.searchsorted(self._starts)
        bags = any(each.packing.makes_bags for each in self.sources)
        if data.views is not None and not data.views.by:
            if not (bags or patches > 1):
                raise UserError(
                    f"data.views.by is missing, and {self.name} has no patches, frames or tiles to draw from."
                )
            return group_patches(self.image_ids, np.unique(edges), data.views.count)
        if data.views is not None:
            keys = {name: self.image_column(name) for name in data.views.by}
            # A later part continues the source before it, so a sample may straddle the two.
            begins = [(getattr(each, "part", None) or (1, 1))[0] == 1 for each in self.sources[1:]]
            starts = np.unique(edges[[True, *begins, True]])
            return group_views(
                keys, self.image_ids, starts, data.views.count, patches or 1 + bags, self.notes, data.views.keeps_all
            )
        return group_patches(self.image_ids, np.unique(edges), max(2, patches)) if bags or patches > 1 else None

    def _fingerprint(self, marks: list[bool]) -> str:
        if marks == [False] and not self._joined:
            return self.sources[0].fingerprint
        content = hashlib.sha256(repr([[each.fingerprint for each in self.sources], marks]).encode())
        for labels in self.pseudo_labels.values():
            content.update(labels.fingerprint.encode())
        counts = _view_counts(self.sources)
        for name, cells in sorted(self._joined.items()):
            # The text of `[name, cells]` with a cell for each tile, which stored runs have on record.
            for start in range(0, len(cells), _CELLS_AT_ONCE):
                rows = np.arange(start, min(start + _CELLS_AT_ONCE, len(cells)))
                listed = repr(cells.take(rows.repeat(counts[rows])).to_pylist())[1:-1]
                content.update(((", " if start else f"[{name!r}, [") + listed).encode())
            content.update(b"]]")
        return content.hexdigest()


@dataclass(frozen=True)
class _Blanked:
    table: Columns
    blank: np.ndarray

    @property
    def ids(self) -> pa.Array:
        return self.table.ids

    def column(self, name: str) -> pa.Array:
        return pc.if_else(self.blank, "", self.table.column(name))


def _pseudo_labels(data: Data, sources: list[IndexedSource]) -> dict[int, PseudoLabels]:
    found = {at: PseudoLabels.read(each.pseudo_labels) for at, each in enumerate(data.sources) if each.pseudo_labels}
    for at, labels in found.items():
        if labels.source != sources[at].fingerprint:
            raise UserError(
                f"{data.sources[at].pseudo_labels} was made for other images than {data.sources[at].path} holds. Run "
                "`dualtrain pseudo-label` again."
            )
    return found


def _check_alike(sources: list[IndexedSource]) -> None:
    kinds = [(each.packing.levels_mean, each.packing.bands and each.shapes.channels) for each in sources]
    if len(set(kinds)) > 1:
        one, other = list(
            dict.fromkeys(f"{options}{f' ({count} channels)' * bool(count)}" for options, count in kinds)
        )[:2]
        raise UserError(f"The entries of data.path were packed with {one} and with {other}. Pack them alike.")


def _split_by_names(sources: list[IndexedSource]) -> pa.Array | None:
    """A column `split` for files or folders named as train-003.tar and validation-000.tar are, where none is packed."""
    packed = ["split" in map(str.casefold, source.columns) for source in sources]
    if all(packed):
        return None
    places = [
        "" if has else file if isinstance(source, ForeignSet) else file.rpartition("/")[0]
        for source, has in zip(sources, packed, strict=True)
        for file in source.files
    ]
    roles = [role_in(base_name(place)) or role_of(base_name(place.rpartition("/")[0])) or "" for place in places]
    if len(set(roles)) < 2 or not {"validation", "test"} & set(roles):
        return None
    firsts = np.cumsum([0, *(len(source.files) for source in sources)])
    return pa.array(roles).take(
        np.concatenate([source.file_numbers + first for source, first in zip(sources, firsts, strict=False)])
    )


def _view_counts(sources: list[IndexedSource]) -> np.ndarray:
    return _chained([np.diff(each.tiles.firsts) if each.tiles else np.broadcast_to(1, len(each)) for each in sources])


def _chained(parts: list[Any]) -> Any:
    """A lone part is not copied."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def absolute_addresses(data: Data) -> dict[str, Any]:
    """Overrides with which a recipe finds the same data from any working directory."""
    sources = [
        each.model_dump()
        | {"path": absolute(each.path), "pseudo_labels": each.pseudo_labels and absolute(each.pseudo_labels)}
        for each in data.sources
    ]
    return {
        "data.path": sources[0]["path"] if isinstance(data.path, str) else sources,
        "data.table": data.table and absolute(data.table),
    }
