"""What the loader needs from a collection of images."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa


class UnreadableImage(Exception):
    """These bytes are not a whole image. Reading them again would not help."""


@dataclass(frozen=True)
class ImageShapes:
    """What is known of the images without reading them."""

    sizes: np.ndarray
    """int32 [images, 2]: height and width."""
    channels: int
    """1 if every image is grey, otherwise 3."""
    bits: int
    """16 if any image has 16 bits, otherwise 8."""


class ImageSource(Protocol):
    """Images by position. Per-image data stays in arrays, and a source can be pickled."""

    @property
    def ids(self) -> pa.Array: ...

    @property
    def shapes(self) -> ImageShapes: ...

    def read(self, index: int) -> bytes:
        """An upright grey or RGB JPEG or PNG of the size in `shapes`. Safe to call from many threads.

        Raises UnreadableImage for damaged content and OSError for a read that failed.
        """
        ...
