"""The tiles of packed slides, whose index is kept on disk.

To labels, splits and lineage a slide is one image, so the RAM that they take does not grow with the number of tiles.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.images.provenance import stored_key
from dualtrain.images.shapes import joint_shapes
from dualtrain.system.disk_array import DiskArray

PLACE = "place"
"""The column of an index that holds `PackedImage.place`."""
_PLACE_NUMBERS, _SKETCH_TILES = 5, 8
ReadStored = Callable[[int, int, int, int, int], bytes]
"""As `IndexedImages.read_stored`."""


class SlideTiles:
    """An ImageSource of one shard set's tiles, slide after slide. All have one size."""

    def __init__(self, index: Iterable[pa.RecordBatch], read_stored: ReadStored) -> None:
        """`index` has a row for each tile."""
        self._read_stored, self._offsets = read_stored, DiskArray(np.int64)
        self.content_keys, self.places = DiskArray(np.int64), DiskArray(np.int32, _PLACE_NUMBERS)
        self.image_bytes, count = 0, 0
        # These hold Python's objects, since small arrays would pin the memory that each batch has freed.
        firsts, rows = list[int](), list[dict[str, Any]]()
        for batch in index:
            self._offsets.append(batch["offset"].to_numpy())
            self.content_keys.append(stored_key(batch["length"].to_numpy(), batch["crc32"].to_numpy()))
            self.places.append(batch[PLACE].flatten().to_numpy())
            begins = _first_tiles(batch, rows[-1] if rows else None)
            firsts += (count + begins).tolist()
            rows += batch.take(begins).to_pylist()
            count += len(batch)
            self.image_bytes += pc.sum(batch["length"]).as_py()
        self.firsts = np.array([*firsts, count])
        """Each slide's first tile, and then the number of tiles."""
        self.slides = pa.Table.from_pylist(rows, batch.schema)
        """The index's row of each slide's first tile."""
        one = joint_shapes(np.array([[rows[0][name] for name in ("height", "width", "channels", "bits")]]))
        self.shapes = replace(one, sizes=np.broadcast_to(one.sizes, (count, 2)), listed_sizes=one.sizes)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @property
    def ids(self) -> pa.Array:
        return pa.RunEndEncodedArray.from_arrays(self.firsts[1:], self.slides["id"].combine_chunks())

    @cached_property
    def sketches(self) -> list[np.ndarray]:
        """Each slide's few tiles with the lowest checksums. Slides with many tiles in common likely share one."""
        slides = map(self.of_slide, range(len(self.slides)))
        checksums = ((own.start, self.content_keys[own].astype(np.uint32)) for own in slides)
        return [first + np.argsort(own, kind="stable")[:_SKETCH_TILES] for first, own in checksums]

    def slides_of(self, tiles: np.ndarray) -> np.ndarray:
        return self.firsts.searchsorted(tiles, "right") - 1

    def of_slide(self, slide: int) -> slice:
        return slice(*self.firsts[slide : slide + 2].tolist())

    def read(self, index: int) -> bytes:
        length, crc32 = divmod(int(self.content_keys[index]), 2**32)
        slide = int(self.slides_of(np.array(index)))
        return self._read_stored(index, slide, int(self._offsets[index]), length, crc32)


def _first_tiles(batch: pa.RecordBatch, earlier: dict[str, Any] | None) -> np.ndarray:
    """The rows at which a slide begins. `earlier` is a row of the slide that the batch before ended with."""
    begins = np.zeros(len(batch), bool)
    for name in ("id", "shard"):
        cells = batch[name]
        begins[0] |= earlier is None or cells[0].as_py() != earlier[name]
        begins[1:] |= pc.not_equal(cells[1:], cells[:-1]).to_numpy(zero_copy_only=False)
    return np.flatnonzero(begins)
