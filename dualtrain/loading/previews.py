"""Samples as small pictures, by the steps that the model's input goes through."""

from collections.abc import Iterator
from contextlib import closing

import torch
from PIL import Image

from dualtrain.data.source import ImageSource
from dualtrain.loading.augmenting import augmented
from dualtrain.loading.framing import Framing
from dualtrain.loading.loader import Loader, Request
from dualtrain.loading.resample import resample


def previews(
    source: ImageSource, framing: Framing, requests: list[Request], side: int
) -> Iterator[tuple[int, list[Image.Image]]]:
    """Each sample with its views."""

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    with closing(Loader(source, framing, workers=2, prefetch=0, allocate=allocate, warn=lambda _: None)) as loader:
        for request, batch in zip(requests, loader.batches(requests), strict=True):
            images = augmented(resample(batch, framing.frame, torch.float32), batch, framing.augment)
            images = images.clamp(0, 1).mul(255).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
            counts = (batch.sizes[..., 0] > 0).sum(1).clamp(min=1).tolist()
            for sample, views, count in zip(request.samples.tolist(), images.chunk(len(counts)), counts, strict=True):
                pictures = [Image.fromarray(view.numpy()) for view in views[:count]]
                for picture in pictures:
                    picture.thumbnail((side, side))
                yield sample, pictures
