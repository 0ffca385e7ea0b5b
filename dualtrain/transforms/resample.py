"""Crop, resize and flip on the device, one axis after the other, with fixed shapes.

Each output is a weighted sum of a few rows. On XLA that is a dense matrix product: `grid_sample` and antialiased
`interpolate` have no lowering there, and a TPU multiplies far faster than it gathers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.loading.batch import Batch


def resample(batch: Batch, image_size: tuple[int, int], dtype: torch.dtype, sparse: bool = False) -> Tensor:
    """Each view's window as [N * views, C, *image_size] in float32 from 0 to 1, black outside the image.

    `dtype` is used for the products where it holds the pixels exactly. `sparse` skips their zeros, so that the
    cost grows with the pixels. It needs windows that shrink no more than the canvas would, as all of `Cropping` do.
    """
    pixels, sizes, windows = (part.flatten(0, 1) for part in (batch.pixels, batch.sizes, batch.windows))
    count, channels, height, width = pixels.shape
    pixels = pixels.permute(0, 2, 3, 1) if sparse else pixels  # A TPU pads a last axis of 3 to 128.
    if pixels.dtype == torch.uint8:
        images, white = pixels.to(dtype), 255
    else:
        images, white = (pixels.int() & 0xFFFF).float(), 65535
    if sparse:
        most = max(1, height / image_size[0], width / image_size[1])
        for axis in (0, 1):
            images = _summed(images, windows[:, axis], windows[:, axis + 2], sizes[:, axis], image_size[axis], most)
        return images.float().div_(white)  # After both turns the channels come first.
    product = torch.matmul if white == 255 else _product_of_16_bits
    columns = interpolation(windows[:, 1], windows[:, 3], sizes[:, 1], image_size[1], width).to(images.dtype)
    images = product(columns, images.reshape(count, channels * height, width).transpose(1, 2))
    rows = interpolation(windows[:, 0], windows[:, 2], sizes[:, 0], image_size[0], height).to(images.dtype)
    return (
        product(rows[:, None], images.transpose(1, 2).reshape(count, channels, height, image_size[1])).float() / white
    )


def resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    """[N, C, H, W] at another size, with antialiasing."""
    for outputs in () if images.shape[2:] == size else size[::-1]:
        side = images.new_full((1,), images.shape[3], dtype=torch.float32)
        images = interpolation(side * 0, side, side, outputs, images.shape[3]).to(images.dtype) @ images.transpose(2, 3)
    return images


def _product_of_16_bits(weights: Tensor, levels: Tensor) -> Tensor:
    """A TPU rounds a product's factors to 8 significant bits. So each is cut into a part that fits, and a rest."""
    coarse_weights, coarse_levels = (weights * 256).floor() / 256, (levels / 256).floor() * 256
    return coarse_weights @ coarse_levels + (
        coarse_weights @ (levels - coarse_levels) + (weights - coarse_weights) @ levels
    )


def centred(sizes: Tensor, image_size: tuple[int, int], fit: str) -> Tensor:
    """`Cropping.centred` on the device, for models with different frames that share a batch."""
    extents = sizes
    if fit != "stretch":
        zooms = sizes[..., 0] / image_size[0], sizes[..., 1] / image_size[1]
        zoom = torch.maximum(*zooms) if fit == "pad" else torch.minimum(*zooms)
        extents = torch.stack([zoom * image_size[0], zoom * image_size[1]], -1)
    return torch.cat([(sizes - extents) / 2, extents], -1)


def _summed(images: Tensor, start: Tensor, extent: Tensor, size: Tensor, outputs: int, most_shrinking: float) -> Tensor:
    """[N, rows, ...] to [N, ..., outputs], each from the few rows that have a weight in it."""
    count, inputs = images.shape[:2]
    taps = min(inputs, int(2 * most_shrinking) + 2)
    first = (_centres(start, extent, outputs) - taps / 2).round().clamp(0, inputs - taps)
    weights = interpolation(start, extent, size, outputs, taps, first).to(images.dtype)
    rows = first.long() + torch.arange(taps, device=images.device)
    samples = torch.arange(count, device=images.device).view(-1, 1, 1)
    if torch.compiler.is_compiling():  # This becomes one kernel, which converts the pixels as it reads them.
        return (images[samples, rows] * weights[..., None, None]).sum(2).movedim(1, -1)
    table, rows = images.reshape(count * inputs, -1), rows + inputs * samples
    sums = F.embedding_bag(rows.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1))
    return sums.view(count, outputs, *images.shape[2:]).movedim(1, -1).contiguous()


def _centres(start: Tensor, extent: Tensor, outputs: int) -> Tensor:
    stride = extent.view(-1, 1, 1) / outputs
    return start.view(-1, 1, 1) + (torch.arange(outputs, device=start.device).view(1, -1, 1) + 0.5) * stride


def interpolation(
    start: Tensor, extent: Tensor, size: Tensor, outputs: int, inputs: int, first: Tensor | None = None
) -> Tensor:
    """[N, outputs, inputs]: bilinear weights, widened when shrinking so that nothing aliases.

    Each output's inputs count from its `first`.
    """
    centres, stride, size = _centres(start, extent, outputs), extent.view(-1, 1, 1) / outputs, size.view(-1, 1, 1)
    sources = torch.arange(inputs, device=start.device).view(1, 1, -1) + 0.5
    sources = sources if first is None else sources + first
    reach = stride.abs().clamp(min=1) * (sources < size)
    weights = (reach - (sources - centres).abs()).relu()
    inside = (centres >= 0) & (centres <= size)
    return weights * (inside / weights.sum(2, keepdim=True).clamp(min=1e-6))
