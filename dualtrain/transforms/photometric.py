"""Augmentations of an image's detail and levels. Each number is [N, 1, 1, 1], and a neutral one changes nothing.

Each is continuous in the pixels, so that rounding on another device stays rounding. With `lazy`, none looks up single
pixels, which a TPU does slowly, or multiplies matrices, which it rounds.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.loading.draws import WAVES
from dualtrain.loading.hashing import KEYS, hashed

_KNOTS, _SAMPLED_SIDE = 32, 64


def filtered(images: Tensor, sigma: Tensor, detail: Tensor, widest: float, lazy: bool) -> Tensor:
    """Blurred by `sigma`, and with `detail` times what a further blur of one pixel would take, along each axis."""
    reach, (count, channels) = math.ceil(2.5 * math.hypot(widest, 1)), images.shape[:2]
    squares = (torch.arange(2 * reach + 1, device=images.device).float() - reach).square()
    blur, wider = ((-squares / (2 * sigma.square() + added)).softmax(-1) for added in (1e-6, 2))
    weights = blur + detail * (blur - wider)
    padded = F.pad(images, (reach,) * 4, mode="replicate")
    if lazy:
        for axis in (3, 2):
            parts = (
                padded.narrow(axis, tap, images.shape[axis]) * each for tap, each in enumerate(weights.split(1, 3))
            )
            padded = sum(parts, torch.zeros((), device=images.device))
        return padded
    kernels, planes = weights.repeat_interleave(channels, 0), padded.flatten(0, 1)[None]
    for each in (kernels, kernels.transpose(2, 3)):
        planes = F.conv2d(planes, each, groups=count * channels)
    return planes.reshape(images.shape)


def noisy(images: Tensor, sigma: Tensor, key: Tensor) -> Tensor:
    """Each row's numbers are a line through the columns' own, modulo 2^24. That costs one product a pixel."""
    channels, height, width = images.shape[1:]
    slopes, offsets = hashed((channels, height, 2), key.int()).split(1, 3)
    columns = hashed((2, 1, width), key.int() + KEYS)
    bits = ((slopes | 1) * columns[:, :1] + offsets) & (KEYS - 1)
    normal = ((bits.float() - (KEYS - 1) / 2) * (1.9998 / KEYS)).erfinv()
    return images + normal * (sigma * 2**0.5)


def distorted(images: Tensor, waves: Tensor, shift: float, lazy: bool) -> Tensor:
    """Down and then across, by fields of sines that leave the input's edges in place. `waves` is as `draws.ELASTIC`."""
    down, across = (_sines(side, images) for side in images.shape[2:])
    for axis, heights in enumerate(waves.view(-1, 2, WAVES, WAVES, 1).unbind(1), 2):
        rows, size = (heights * across).sum(2), images.shape[axis]
        moves = sum(rows[:, wave, None, None] * down[wave, :, None] for wave in range(WAVES))
        places = torch.arange(size, device=images.device).float().view(-1, *[1] * (3 - axis))
        reach = shift * size
        moves = torch.as_tensor(moves).clamp(-reach, reach).maximum(-places).minimum(size - 1 - places)
        images = _moved_by_taps(images, moves, axis, math.ceil(reach)) if lazy else _moved(images, moves, places, axis)
    return images


def _sines(side: int, like: Tensor) -> Tensor:
    waves, places = (torch.arange(count, device=like.device).float() for count in (WAVES, side))
    return ((waves[:, None] + 1) * places * (math.pi / max(1, side - 1))).sin()


def _moved(images: Tensor, moves: Tensor, places: Tensor, axis: int) -> Tensor:
    whole = moves.floor()
    first = (places + whole).long()
    below, above = (
        images.gather(axis, each.expand_as(images)) for each in (first, (first + 1).clamp(max=len(places) - 1))
    )
    return below.lerp(above, moves - whole)


def _moved_by_taps(images: Tensor, moves: Tensor, axis: int, reach: int) -> Tensor:
    padded, total = F.pad(images, (0, 0) * (3 - axis) + (reach, reach)), torch.zeros((), device=images.device)
    for tap in range(2 * reach + 1):
        total = total + padded.narrow(axis, tap, images.shape[axis]) * (1 - (moves - (tap - reach)).abs()).relu()
    return total


def spread_levels(images: Tensor, stretches: Tensor, equalizes: Tensor, lazy: bool) -> Tensor:
    """Autocontrast and equalising, channel by channel. The histogram has 32 bins, and is of some 4,096 pixels."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    stretched = (images - low) / (high - low).clamp(min=1 / 255)
    # A channel of one level is left as it is.
    varied = ((high - low) * 255).clamp(max=1)
    some = stretched[..., :: -(-images.shape[2] // _SAMPLED_SIDE), :: -(-images.shape[3] // _SAMPLED_SIDE)].flatten(2)
    # The darkest level lies below the first edge and counts for nothing, so that black stays black.
    edges = (torch.arange(_KNOTS + 1, device=images.device).float()[:, None] / _KNOTS * 255 + 0.5).clamp(min=1)
    below = (edges - some[:, :, None] * 255 + 0.5).clamp(0, 1).sum(3)
    shares = below[..., 1:] - below[..., :-1] + 1e-3
    shares = shares / shares.sum(2, keepdim=True)
    scaled = stretched * _KNOTS
    if lazy:
        parts = ((scaled - knot).clamp(0, 1) * each[..., None] for knot, each in enumerate(shares.split(1, 2)))
        equalized = sum(parts, torch.zeros((), device=images.device))
    else:
        bins = scaled.floor().clamp(0, _KNOTS - 1)
        share, top = (each.gather(2, bins.long().flatten(2)).view_as(images) for each in (shares, shares.cumsum(2)))
        equalized = top - share * (bins + 1 - scaled)
    spread = torch.where(equalizes > 0, equalized, stretched)
    return images + (spread - images) * (varied * torch.maximum(stretches, equalizes))


def posterized(images: Tensor, step: Tensor) -> Tensor:
    """`step` of the 256 levels become one. Between two whole levels it runs straight."""
    levels, step = images * 255, step.clamp(min=1)
    floor = (levels / step).floor() * step
    return (floor + step * (levels - floor - (step - 1)).relu()) / 255


def solarized(images: Tensor, level: Tensor) -> Tensor:
    return images + (1 - 2 * images) * (images * 255 - (level - 1)).clamp(0, 1)
