"""What the loader needs from a collection of images."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from dualtrain.data.slide_tiles import SlideTiles
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import ImageShapes


class ImageSource(Protocol):
    """Images by position. Per-image data stays in arrays, and a source can be pickled."""

    @property
    def ids(self) -> pa.Array: ...

    @property
    def shapes(self) -> ImageShapes: ...

    def read(self, index: int) -> bytes:
        """An upright JPEG, PNG or array of the size in `shapes`. Safe to call from many threads.

        With several views, `index` is sample * views + view, with all the views of a bag.
        Raises UnreadableImage for damaged content and OSError for a read that failed again and again.
        """
        ...


class IndexedSource(ImageSource, Protocol):
    """Stored images with their columns. A sample's patches are neighbours that share its id and columns."""

    packing: Packing
    fingerprint: str
    """Of the content, whatever its address."""
    files: list[str]
    file_versions: list[str]
    """For each file, text that changes with any of its bytes. Two images' CRCs may be equal by chance."""
    file_numbers: np.ndarray
    """Each image's place in `files`."""
    tiles: SlideTiles | None
    """If its images are slides. Each then has the size and the bytes of its first tile."""
    recorded_sizes: np.ndarray | None
    """Of its images before they were shrunk, if that is on record."""
    faults: Sequence[str]
    """Why each sample that it lacks was left out."""
    notes: Sequence[str]

    def __len__(self) -> int: ...

    @property
    def image_bytes(self) -> int: ...

    @property
    def content_keys(self) -> np.ndarray:
        """One number for each image. Equal images have equal numbers, and others hardly ever."""
        ...

    @property
    def source_keys(self) -> np.ndarray:
        """Likewise for the file that each image was made from, so that it is the same in any packing, or 0."""
        ...

    @property
    def columns(self) -> list[str]: ...

    def column(self, name: str) -> pa.Array:
        """One column's cells, as text."""
        ...
