"""Augmentation on the device. Shapes and operators follow from the recipe alone; all chance is in `Batch.draws`."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.loading import draws as columns
from dualtrain.loading.batch import Batch
from dualtrain.plugins import bound, check_plugin
from dualtrain.recipe.augment import Augment
from dualtrain.transforms import photometric
from dualtrain.transforms.affine import warped_by_shears

_LUMA = (0.299, 0.587, 0.114)


@torch.no_grad()
def augmented(images: Tensor, batch: Batch, augment: Augment, lazy: bool = False) -> Tensor:
    """`images` is [N * views, C, H, W] in float32 from 0 to 1. `lazy` does without what a TPU is slow at."""
    draws, policy = batch.draws.flatten(0, 1), augment.policy != "none"
    values = draws[..., None, None, None]  # A column of these broadcasts over an image.
    images = moved(images, draws, augment, lazy)
    if augment.blur or augment.sharpen or policy:
        sigma, detail, widest = values[:, columns.BLUR], values[:, columns.SHARPEN], augment.blur_sigma
        images = photometric.filtered(images, sigma, detail, widest if augment.blur else 0, lazy).clamp(0, 1)
    if policy:
        images = photometric.spread_levels(images, values[:, columns.AUTOCONTRAST], values[:, columns.EQUALIZE], lazy)
    if augment.brightness or augment.contrast or augment.saturation or augment.hue or policy:
        images = _recoloured(images, augment, policy, *values[:, columns.COLOUR].unbind(1))
    if policy:
        images = photometric.solarized(
            photometric.posterized(images, values[:, columns.POSTERIZE]), values[:, columns.SOLARIZE]
        )
    if augment.gamma:  # Straight below the first level, where a root would magnify rounding.
        images = images * images.clamp(min=1 / 255).pow(values[:, columns.GAMMA] - 1)
    if augment.noise:
        images = photometric.noisy(images, values[:, columns.NOISE], values[:, columns.NOISE_KEY]).clamp(0, 1)
    for name in augment.custom:
        images = bound("augmentation", name)(images, draws[:, columns.CUSTOM])
    if augment.erase:
        boxes = values[:, columns.ERASE].split(4, 1)[: augment.erase_boxes]
        images = images * ~reduce(torch.logical_or, [_inside(images, box) for box in boxes])
    if augment.mixes:
        share = torch.maximum(_inside(images, values[:, columns.CUT]).float(), values[:, columns.BLEND])
        readable = partners(batch.weights)[:, None].expand(-1, batch.draws.shape[1]).reshape(-1, 1, 1, 1)
        others = partners(images.unflatten(0, batch.draws.shape[:2])).flatten(0, 1)
        images = images + (others - images) * (share * readable)
    return images


def is_affine(augment: Augment) -> bool:
    return bool(augment.rotate or augment.shear or augment.zoom or augment.shift or augment.policy != "none")


def moved(images: Tensor, draws: Tensor, augment: Augment, lazy: bool) -> Tensor:
    """The geometric augmentations that follow the crop and the flip. `draws` has a row for each image."""
    if augment.quarter_turns:
        turns = draws[:, columns.TURNS, None, None, None]
        images = torch.where((turns == 1) | (turns == 3), images.transpose(2, 3).flip(2), images)
        images = torch.where(turns >= 2, images.flip(2, 3), images)
    if is_affine(augment):
        matrix, limits = draws[:, columns.AFFINE], (augment.rotate, augment.shear, augment.policy != "none")
        images = warped_by_shears(images, matrix, *limits) if lazy else _warped(images, matrix)
    if augment.elastic:
        images = photometric.distorted(images, draws[:, columns.ELASTIC], augment.elastic_shift, lazy)
    return images


def check_augment_plugins(augment: Augment) -> None:
    for name in augment.custom:
        check_plugin("augmentation", name)
    for name in augment.transforms:
        check_plugin("transform", name)


def partners(values: Tensor) -> Tensor:
    """Each sample's neighbour in its pair."""
    return values.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def partner_shares(batch: Batch) -> Tensor:
    """[N]. An unreadable partner gives nothing."""
    return batch.draws[:, 0, columns.SHARE] * partners(batch.weights)


def blended(values: Tensor, batch: Batch) -> Tensor:
    """[N, columns], mixed with the partners' as the images are."""
    return values + (partners(values) - values) * partner_shares(batch)[:, None]


def _coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    rows, places = (torch.arange(size, device=images.device).float() for size in images.shape[2:])
    return rows[:, None], places


def _inside(images: Tensor, box: Tensor) -> Tensor:
    (y, x), (top, left, bottom, right) = _coordinates(images), box.unbind(1)
    return ((y >= top) & (y < bottom)) & ((x >= left) & (x < right))


def _warped(images: Tensor, matrix: Tensor) -> Tensor:
    height, width = images.shape[2:]
    (y, x), (a, b, c, d, e, f) = _coordinates(images), matrix[..., None, None].unbind(1)
    y, x = y - (height - 1) / 2, x - (width - 1) / 2
    y, x = a * y + b * x + c, d * y + e * x + f
    return F.grid_sample(images, torch.stack([x * (2 / width), y * (2 / height)], -1), align_corners=False)


def _recoloured(
    images: Tensor,
    augment: Augment,
    policy: bool,
    brightness: Tensor,
    contrast: Tensor,
    saturation: Tensor,
    hue: Tensor,
) -> Tensor:
    images = images * brightness
    if augment.contrast or policy:
        axes = (1, 2, 3) if images.shape[1] <= 3 else (2, 3)
        images = images * contrast + images.mean(axes, keepdim=True) * (1 - contrast)
    if (augment.saturation or policy) and images.shape[1] == 3:
        grey = sum(weight * channel for weight, channel in zip(_LUMA, images.split(1, 1), strict=True))
        images = images * saturation + grey * (1 - saturation)
    if augment.hue and images.shape[1] == 3:  # A rotation about the grey axis.
        across = (images.roll(1, 1) - images.roll(-1, 1)) * (hue.sin() / 3**0.5)
        images = images * hue.cos() + images.mean(1, keepdim=True) * (1 - hue.cos()) + across
    return images.clamp(0, 1)
