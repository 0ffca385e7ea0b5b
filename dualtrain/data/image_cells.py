"""A data set's columns with a cell for each image of each bag, for `data.image_label`."""

import re
from functools import cached_property

import numpy as np
import pyarrow as pa

from dualtrain.data.dataset import Dataset
from dualtrain.errors import UserError, shortened

IMAGE_LABEL = "data.image_label"
"""The name under which these labels travel with the targets, as [samples, views, ...]."""
_ITEM = re.compile(r"[^\s,;\[\]()'\"]+")


class ImageCells:
    """`Columns` whose rows are the first sample's images in their order, then the second's, and so on.

    A file that gives several images has one row in its table. Its cell lists their labels, as in `0 0 1 1 0`.
    """

    def __init__(self, dataset: Dataset) -> None:
        if dataset.views is None:
            raise UserError(
                f"data.image_label labels the images of a bag, and each sample of {dataset.name} is one image. Group "
                "them, as with data.views.by=series, or name the column in data.label."
            )
        self._dataset = dataset
        self.present = np.arange(dataset.views.shape[1]) < dataset.views.lengths[:, None]
        """bool [samples, views]."""
        self.owners, views = np.nonzero(self.present)
        """Each row's sample."""
        self._images = dataset.views.locate(self.owners, views)[0]
        self.ids = dataset.image_ids.take(self._images)

    def column(self, name: str) -> pa.Array:
        cells = self._dataset.image_column(name).take(self._images)
        return self._split(cells, name) if self._dataset.packing.splits_files else cells

    def holds_lists(self, name: str) -> bool:
        """Whether each file's cell is blank or has an item for each of its images, or most cells repeat an item.

        No class or set of labels repeats one. So such cells are lists even if some have the wrong length.
        """
        cells = self._dataset.image_column(name).take(self._images[self._starts]).to_pylist()
        lists = list(map(_ITEM.findall, cells))
        counts, repeating = np.array(list(map(len, lists))), sum(len(set(each)) < len(each) for each in lists)
        all_fit = counts.max() > 1 and ((counts == 0) | (counts == self._counts)).all()
        return bool(all_fit or 2 * repeating > np.count_nonzero(counts))

    @cached_property
    def _starts(self) -> np.ndarray:
        """The first row of each file."""
        codes = self.ids.dictionary_encode().indices.to_numpy()
        return np.flatnonzero(np.append(True, (np.diff(codes) != 0) | (np.diff(self.owners) != 0)))

    @property
    def _counts(self) -> np.ndarray:
        return np.diff(self._starts, append=len(self.ids))

    def _split(self, cells: pa.Array, name: str) -> pa.Array:
        items: list[str] = []
        for start, cell, count in zip(self._starts, cells.take(self._starts).to_pylist(), self._counts, strict=True):
            own = _ITEM.findall(cell) or [""] * count
            if len(own) != count:
                raise UserError(
                    f"data.image_label: {self.ids[start]} has {count:,} image(s), and its cell of column {name}, "
                    f"{shortened(cell, 40)!r}, has {len(own):,} label(s). List one for each, with spaces between."
                )
            items += own
        return pa.array(items, pa.string())
