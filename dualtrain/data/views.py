"""Which images form one sample: a file's patches, or the views that share some columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.errors import UserError


class BagFile(NamedTuple):
    """One of the files of a sample."""

    name: str
    images: int
    """How many it gave, which is 0 if it could not be read."""
    corners: list[list[int]]
    """Of a slide, each tile's x and y."""


@dataclass(frozen=True)
class ViewTable:
    ids: pa.Array
    images: np.ndarray
    """[samples, N]: positions among all images, then -1 for those that a sample lacks."""
    tiles: np.ndarray | None = None
    """Where there are slides, the views that each image gives. Otherwise each gives one."""

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each sample's number of views."""
        return self._counts.sum(1)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of samples, and the views that each has room for."""
        return len(self.images), max(self.images.shape[1], int(self.lengths.max()))

    def locate(self, samples: np.ndarray, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The image that gives each of these views, or -1, and the view's place among that image's tiles."""
        present = (views >= 0) & (views < self.lengths[samples])
        if self.tiles is None:
            return np.where(present, self.images[samples, views], -1), np.zeros(present.shape, np.int64)
        at = self._starts[samples * self.images.shape[1]] + views * present
        cells = self._starts.searchsorted(at, "right") - 1
        return np.where(present, self.images.ravel()[cells], -1), at - self._starts[cells]

    def sizes(self, image_sizes: np.ndarray, samples: np.ndarray, views: np.ndarray) -> np.ndarray:
        images = self.locate(samples, views)[0]
        return image_sizes[images] * (images >= 0)[..., None]

    @property
    def _counts(self) -> np.ndarray:
        return self.images >= 0 if self.tiles is None else self.tiles[self.images] * (self.images >= 0)

    @cached_property
    def _starts(self) -> np.ndarray:
        """For each cell of `images`, the views of all cells before it."""
        return self._counts.cumsum() - self._counts.ravel()

    def owners(self, images: int) -> np.ndarray:
        """Each of so many images' sample, or -1 if it is in none."""
        found, present = np.full(images, -1), self.images >= 0
        found[self.images[present]] = np.nonzero(present)[0]
        return found

    def common(self, cells: pa.Array, name: str) -> pa.Array:
        """Each sample's cell, on which its images must agree."""
        codes = _codes(cells)[self.images]
        mixed = np.flatnonzero(((codes != codes[:, :1]) & (self.images >= 0)).any(axis=1))
        if len(mixed):
            images = self.images[mixed[0]]
            values = " and ".join(map(repr, pc.unique(cells.take(images[images >= 0])).to_pylist()))
            raise UserError(
                f"Column {name} differs between the views of {len(mixed)} samples: {self.ids[mixed[0]]} has {values}. "
                "Give a sample's images one value, or add a column to data.views.by. A label of each image goes in "
                "data.image_label."
            )
        return cells.take(self.images[:, 0])


def group_patches(ids: pa.Array, starts: np.ndarray, patches: int) -> ViewTable:
    """`starts` are the positions at which each source begins. The table is at least `patches` wide."""
    firsts = _first_patches(ids, starts)
    return ViewTable(ids.filter(firsts), _table(np.cumsum(firsts) - 1, np.arange(len(ids)), patches))


def group_views(
    keys: dict[str, pa.Array],
    ids: pa.Array,
    starts: np.ndarray,
    count: int,
    patches: int,
    notes: list[str],
    keeps_all: bool = False,
) -> ViewTable:
    """Samples stand in the order of their first images. Those of different sources are never joined.

    A sample keeps its first `count` files unless it `keeps_all`. With `patches` above 1, a file may give several.
    """
    for name, cells in keys.items():
        if len(empty := pc.indices_nonzero(pc.equal(cells, ""))):
            raise UserError(
                f"data.views.by: {name} is empty for {len(empty)} images, such as {ids[empty[0].as_py()]}. Fill it in."
            )
    sources = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    rows = np.column_stack([sources, *map(_codes, keys.values())])
    _, firsts, groups = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    owners = np.argsort(np.argsort(firsts))[groups.ravel()]
    is_first = _first_patches(ids, starts) if patches > 1 else np.ones(len(ids), bool)
    kept = (_ranks(owners[is_first]) < count)[np.cumsum(is_first) - 1] | keeps_all
    if not kept.all():
        notes.append(
            f"data.views.count {count} leaves out the last {(is_first & ~kept).sum()} image(s) of "
            f"{len(np.unique(owners[~kept]))} sample(s). The largest has {np.bincount(owners[is_first]).max()}. "
            "Without data.views.pick=first, all take part."
        )
    names = pc.binary_join_element_wise(*(cells.take(np.sort(firsts)) for cells in keys.values()), "_")
    return ViewTable(names, _table(owners[kept], np.flatnonzero(kept), count if keeps_all else count * patches))


def _codes(cells: pa.Array) -> np.ndarray:
    return cells.dictionary_encode().indices.to_numpy()


def _first_patches(ids: pa.Array, starts: np.ndarray) -> np.ndarray:
    firsts = np.append(True, pc.not_equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False))
    firsts[starts[:-1]] = True
    return firsts


def _ranks(owners: np.ndarray) -> np.ndarray:
    """Each element's position among those with its owner."""
    order = np.argsort(owners, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
    return ranks


def _table(owners: np.ndarray, images: np.ndarray, views: int) -> np.ndarray:
    ranks = _ranks(owners)
    table = np.full((owners.max() + 1, max(views, ranks.max() + 1)), -1, np.int32)
    table[owners, ranks] = images
    return table
