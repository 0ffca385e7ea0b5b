"""Raw files at full resolution, for sliding windows."""

import threading
from contextlib import suppress
from functools import cached_property, lru_cache

import numpy as np

from dualtrain.data.copies import decoded
from dualtrain.images.files import File
from dualtrain.images.rasters import Raster, Rectangle, huge_raster
from dualtrain.images.shapes import UnreadableImage
from dualtrain.packing.masks.storing import upright_size
from dualtrain.packing.regions.cutting import Cutter
from dualtrain.packing.samples import Samples

_OPEN_IMAGES = 4


class RawRasters:
    """A huge TIFF is read piece by piece. Any other image is packed as the run's own were, and held while in use."""

    def __init__(self, samples: Samples, cutter: Cutter, packed_sizes: np.ndarray) -> None:
        self._samples, self._cutter, self._packed_sizes = samples, cutter, packed_sizes
        self._opened, self._lock = lru_cache(_OPEN_IMAGES)(self._open), threading.Lock()

    def file(self, sample: int) -> File:
        return self._samples.path(sample)

    @cached_property
    def original_sizes(self) -> np.ndarray:
        sizes = self._packed_sizes.copy()
        for sample in range(len(sizes)):
            with suppress(UnreadableImage, OSError):
                sizes[sample] = upright_size(self.file(sample), self._cutter.packing)
        return sizes

    @property
    def sizes(self) -> np.ndarray:
        return self._packed_sizes if self._cutter.packing.size else self.original_sizes

    def pixels(self, sample: int, rectangle: Rectangle) -> np.ndarray:
        with self._lock:  # Or each thread would decode the same image.
            raster = self._opened(sample)
        if isinstance(raster, Exception):
            raise UnreadableImage(f"{self._samples.describe(sample)}: {raster}")
        return raster.read(rectangle)

    def _open(self, sample: int) -> Raster | Exception:
        packing = self._cutter.packing
        try:
            huge = None if packing.size or packing.bands else huge_raster(self.file(sample))
            return huge or Raster.of(decoded(self._cutter(sample).images[0].data))
        except (UnreadableImage, OSError) as error:
            return error
