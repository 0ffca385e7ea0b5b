"""`--roi-run` with a segmentation run: the region is all that it does not take for background."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dualtrain.backends.protocol import Backend
from dualtrain.data.masks import WholeRasters
from dualtrain.images.codecs import PackedImage, pack_pixels
from dualtrain.images.masks import BACKGROUND
from dualtrain.images.shapes import ImageShapes
from dualtrain.inference.trained import TrainedRun
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.models.network import Network
from dualtrain.packing.regions.maps import Region, bounds
from dualtrain.tasks.segmentation import Segmentation
from dualtrain.tasks.segmentation.windows import MaskPredictor


class _OneImage:
    """An ImageSource."""

    def __init__(self, image: PackedImage) -> None:
        sizes, self._data = np.array([[image.shape.height, image.shape.width]]), image.data
        self.ids, self.shapes = pa.array(["the image"]), ImageShapes(sizes, image.shape.channels, image.shape.bits)
        self.rasters = WholeRasters(sizes, self.read)

    def read(self, index: int) -> bytes:
        return self._data


def segmented_region(run: TrainedRun, network: Network, backend: Backend, pixels: np.ndarray) -> Region | None:
    task, source = run.encoding.main, _OneImage(pack_pixels(pixels, replace(run.packing, format="png")))
    assert isinstance(task, Segmentation)
    loader = Loader(
        source, Cropping.of(run.recipe), workers=1, prefetch=0, allocate=backend.staging, warn=lambda _: None
    )
    predictor = MaskPredictor(
        task.masking, lambda batch: task.probabilities(network(batch)), backend, loader, 1, lambda: [0.0], any
    )
    with closing(loader):
        (mask,) = [np.concatenate(list(strips), 1) for _, strips in predictor.masks(np.arange(1), source.shapes.sizes)]
    marked = mask.max(0) > 0 if task.overlapping else np.not_equal(task.names, BACKGROUND)[mask[0]]
    return Region(bounds(marked, pixels.shape), marked) if marked.any() else None
