"""What the loader needs from a collection of images."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    from dualtrain.images.codecs import Packing


class UnreadableImage(Exception):
    """These bytes are not a whole image. Reading them again would not help."""


@dataclass(frozen=True)
class ImageShapes:
    """What is known of the images without reading them."""

    sizes: np.ndarray
    """int32 [images, 2]: height and width. Or [samples, views, 2], with 0 for a view that a sample lacks."""
    channels: int
    """1 if every image is grey, otherwise 3."""
    bits: int
    """16 if any image has 16 bits, otherwise 8."""

    @property
    def views(self) -> int:
        return self.sizes.shape[1] if self.sizes.ndim == 3 else 1


class ImageSource(Protocol):
    """Images by position. Per-image data stays in arrays, and a source can be pickled."""

    @property
    def ids(self) -> pa.Array: ...

    @property
    def shapes(self) -> ImageShapes: ...

    def read(self, index: int) -> bytes:
        """An upright grey or RGB JPEG or PNG of the size in `shapes`. Safe to call from many threads.

        With several views, `index` is sample * views + view.
        Raises UnreadableImage for damaged content and OSError for a read that failed again and again.
        """
        ...


class IndexedSource(ImageSource, Protocol):
    """Stored images with their columns. A sample's patches are neighbours that share its id and columns."""

    packing: "Packing"
    fingerprint: str
    """Of the content, whatever its address."""
    files: list[str]

    def __len__(self) -> int: ...

    @property
    def image_bytes(self) -> int: ...

    @property
    def content_keys(self) -> np.ndarray:
        """One number for each image. Equal images have equal numbers, and others hardly ever."""
        ...

    @property
    def columns(self) -> list[str]: ...

    def column(self, name: str) -> pa.Array:
        """As text."""
        ...
