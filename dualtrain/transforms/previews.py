"""Samples as small pictures, by the steps that the model's input goes through."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import torch
from PIL import Image

from dualtrain.backends.protocol import Traits
from dualtrain.data.source import ImageSource
from dualtrain.images.false_colour import in_colour
from dualtrain.images.masks import IGNORE, Masking
from dualtrain.images.overlays import with_mask
from dualtrain.loading.batch import MASK, Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader, Request
from dualtrain.transforms.geometry import Geometry
from dualtrain.transforms.preprocessor import Preprocessor


def previews(
    source: ImageSource,
    cropping: Cropping,
    requests: list[Request],
    side: int,
    marked: Callable[[Image.Image, Batch, int], Image.Image] | None = None,
) -> Iterator[tuple[int, list[Image.Image]]]:
    """Each sample with its views. A training sample's mask is drawn over it.

    `marked` may draw on a finished picture. It is also given the batch, and the sample's place in that.
    """

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    preprocessor = Preprocessor(cropping, source.shapes.scales or {})
    scaling, white = torch.tensor(preprocessor.scaling), torch.ones(1)
    if source.shapes.scales:
        mean, std = scaling.view(4, -1)[:2]
        white = (mean + 4 * std).clamp(max=1)  # Or one hot pixel would leave all pictures dark.
    with closing(Loader(source, cropping, workers=2, prefetch=0, allocate=allocate, warn=lambda _: None)) as loader:
        for request, batch in zip(requests, loader.batches(requests), strict=True):
            images = preprocessor.unnormalised(Traits("fp32"), True, scaling, batch).permute(0, 2, 3, 1) / white
            counts = (batch.sizes[..., 0] > 0).sum(1).clamp(min=1).tolist()
            for slot, (sample, views) in enumerate(
                zip(request.samples.tolist(), images.chunk(len(counts)), strict=True)
            ):
                pictures = [Image.fromarray(in_colour(view.numpy())) for view in views[: counts[slot]]]
                if MASK in batch.targets:
                    masking = loader.masks.masking
                    pictures = [with_mask(pictures[0], _moved_masks(batch, cropping, masking)[slot], masking)]
                for picture in pictures:
                    picture.thumbnail((side, side))
                yield sample, [marked(pictures[0], batch, slot)] if marked else pictures


def _moved_masks(batch: Batch, cropping: Cropping, masking: Masking) -> np.ndarray:
    shares = Geometry(batch, cropping.size, cropping.augment, Traits("fp32")).mask_shares(masking.values_per_plane)
    return torch.where(shares.sum(2) > 0.5, shares.argmax(2), IGNORE).numpy()
