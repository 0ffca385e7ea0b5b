"""Crop, resize and flip on the device, as two matrix products with fixed shapes.

`grid_sample` and antialiased `interpolate` have no XLA lowering; matrix products run well everywhere.
"""

import torch
from torch import Tensor

from dualtrain.data.batch import Batch


def resample(batch: Batch, frame: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Each view's window as [N * views, C, *frame] in float32 from 0 to 1, black outside the image.

    `dtype` is used for the products where it holds the pixels exactly.
    """
    pixels, sizes, windows = (part.flatten(0, 1) for part in (batch.pixels, batch.sizes, batch.windows))
    count, channels, height, width = pixels.shape
    pixels = pixels.permute(0, 2, 3, 1)
    if pixels.dtype == torch.uint8:
        images, white = pixels.to(dtype), 255
    else:
        images, white = (pixels.int() & 0xFFFF).float(), 65535
    rows = _interpolation(windows[:, 0], windows[:, 2], sizes[:, 0], frame[0], height).to(images.dtype)
    images = torch.bmm(rows, images.reshape(count, height, width * channels))
    images = images.view(count, frame[0], width, channels).permute(0, 3, 1, 2)
    columns = _interpolation(windows[:, 1], windows[:, 3], sizes[:, 1], frame[1], width).to(images.dtype)
    images = torch.bmm(images.reshape(count, channels * frame[0], width), columns.transpose(1, 2))
    return images.view(count, channels, *frame).float() / white


def centred(sizes: Tensor, frame: tuple[int, int], fit: str) -> Tensor:
    """`Framing.centred` on the device, for models with different frames that share a batch."""
    extents = sizes
    if fit != "stretch":
        zooms = sizes[..., 0] / frame[0], sizes[..., 1] / frame[1]
        zoom = torch.maximum(*zooms) if fit == "pad" else torch.minimum(*zooms)
        extents = torch.stack([zoom * frame[0], zoom * frame[1]], -1)
    return torch.cat([(sizes - extents) / 2, extents], -1)


def _interpolation(start: Tensor, extent: Tensor, size: Tensor, outputs: int, inputs: int) -> Tensor:
    """[N, outputs, inputs]: bilinear weights, widened when shrinking so that nothing aliases."""
    start, stride, size = start.view(-1, 1, 1), extent.view(-1, 1, 1) / outputs, size.view(-1, 1, 1)
    centres = start + (torch.arange(outputs, device=start.device).view(1, -1, 1) + 0.5) * stride
    sources = torch.arange(inputs, device=start.device).view(1, 1, -1) + 0.5
    reach = stride.abs().clamp(min=1) * (sources < size)
    weights = (reach - (sources - centres).abs()).relu()
    inside = (centres >= 0) & (centres <= size)
    return weights * (inside / weights.sum(2, keepdim=True).clamp(min=1e-6))
