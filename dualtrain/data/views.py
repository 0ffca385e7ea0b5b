"""Which images form one sample: a file's patches, or the views that share some columns."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.errors import UserError
from dualtrain.images.shapes import Bag, ImageShapes
from dualtrain.recipe.schema import Views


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
    """[samples, views]: positions among all images, then -1 for the views that a sample lacks."""

    def sizes(self, image_sizes: np.ndarray) -> np.ndarray:
        return image_sizes[self.images] * (self.images >= 0)[..., None]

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


def with_bag(shapes: ImageShapes, views: Views | None) -> ImageShapes:
    """`shapes` has the sizes of all images of each sample."""
    if not (views and views.keeps_all):
        return shapes
    return replace(shapes, sizes=shapes.sizes[:, : views.count], bag=Bag(shapes.sizes, views.pick, views.scores_all))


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
