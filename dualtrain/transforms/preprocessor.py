"""`Preprocessor`: the one way from a packed image to the model's input.

An image is decoded, at a half, a quarter or an eighth of its size if it is large. A window of it is then resampled to
the input's size, augmented in training, and normalised.

Channels that are data are first stretched over the set's own range. Augmentations then mean what they do for a photo,
and the padding is as dark as the darkest pixel, and not hundreds of standard deviations below it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.backends.protocol import DTYPES, Traits
from dualtrain.images.codecs import PackedImage
from dualtrain.loading.batch import Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas, decode_into
from dualtrain.loading.loader import Allocate, empty_batch
from dualtrain.recipe.schema import Recipe
from dualtrain.transforms.augment import augmented
from dualtrain.transforms.resample import centred, resample

_ROWS_OF_DATA = 4
Normalisation = Mapping[str, Sequence[float]]
"""Each channel's `mean` and `std`, on a scale of 0 to 1. For data, also the `low` and the `span` of its stretch."""


@dataclass(frozen=True)
class Preprocessor:
    """A run stores all of it: the size and the fit in its recipe, and the normalisation in its `DataCard`."""

    cropping: Cropping
    normalisation: Normalisation

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module) -> "Preprocessor":
        return cls(Cropping.of(recipe), normalisation_of(model))

    @property
    def scaling(self) -> list[float]:
        """The numbers that the caller puts on the device once, and passes to each call."""
        return scaling_of(self.normalisation)

    def __call__(self, traits: Traits, augmenting: bool, scaling: Tensor, batch: Batch) -> Tensor:
        """The model's input, [N * views, C, *size]."""
        images = normalised(self.unnormalised(traits, augmenting, scaling, some_views(batch, slice(None))), scaling)
        # Autocast would narrow them for the first layer anyway; doing it here frees the wide copy.
        return images.to(DTYPES[traits.precision], memory_format=memory_format(traits), copy=True)

    def unnormalised(self, traits: Traits, augmenting: bool, scaling: Tensor, batch: Batch) -> Tensor:
        """The same from 0 to 1, as a picture shows it."""
        images = resample(batch, self.cropping.size, traits.resample_dtype, traits.sparse_resampling)
        images = stretched(images, scaling)
        return augmented(images, batch, self.cropping.augment, traits.lazy) if augmenting else images

    def centred(self, batch: Batch) -> Batch:
        """The batch with this preprocessor's own windows, for one that was loaded for several models."""
        return batch._replace(windows=centred(batch.sizes, self.cropping.size, self.cropping.fit))

    def batch_of(self, image: PackedImage, allocate: Allocate) -> Batch:
        """Decode one image as the loader does for predicting."""
        size = np.array([image.shape.height, image.shape.width])
        reduction = int(self.cropping.reductions(size))
        height, width = (-(-size // reduction)).tolist()
        batch = empty_batch(Canvas(image.shape.channels, height, width, image.shape.bits), 1, allocate)
        canvas = batch.pixels.numpy().view(f"u{image.shape.bits // 8}")[0, 0].transpose(1, 2, 0)
        decode_into(canvas, image.data, size, reduction)
        batch.sizes.numpy()[:] = size / reduction
        return self.centred(batch)


def memory_format(traits: Traits) -> torch.memory_format:
    return torch.channels_last if traits.channels_last else torch.contiguous_format


def normalisation_of(model: nn.Module) -> dict[str, list[float]]:
    config = {"mean": [0.5] * 3, "std": [0.5] * 3} | dict(getattr(model, "pretrained_cfg", {}))
    return {key: list(map(float, config[key])) for key in ("mean", "std", "low", "span") if key in config}


def set_normalisation(model: nn.Module, normalisation: Normalisation) -> None:
    config = dict(getattr(model, "pretrained_cfg", {})) | dict(normalisation)
    vars(model).update(pretrained_cfg=config, default_cfg=config)


def some_views(batch: Batch, some: slice) -> Batch:
    """The batch with only `some` of each sample's views.

    A sample's first view stands in for those that it lacks. Pooling leaves them out, but blanks would shift BatchNorm.
    """
    if batch.sizes.shape[1] == 1:
        return batch
    present = batch.sizes[:, some, :1] > 0
    sizes, windows = (torch.where(present, part[:, some], part[:, :1]) for part in (batch.sizes, batch.windows))
    pixels = torch.where(present[..., None, None], batch.pixels[:, some], batch.pixels[:, :1])
    return batch._replace(pixels=pixels, sizes=sizes, windows=windows, draws=batch.draws[:, some])


def scaling_of(config: Normalisation) -> list[float]:
    """Each channel's mean, and then each one's spread. For data, those after the stretch, and then its low and span."""
    mean, std = np.broadcast_arrays(*(np.array(config.get(key, [0.5] * 3), float) for key in ("mean", "std")))
    if "span" not in config:
        return [*mean.tolist(), *std.tolist()]
    low, span = np.array(config["low"]), np.array(config["span"])
    return np.concatenate([(mean - low) / span, std / span, low, span]).tolist()


def _rows(scaling: Tensor) -> Tensor:
    """Undo `scaling_of`. The length tells data from photos, whose two rows of 1 or 3 are no multiple of four."""
    return scaling.view(2 if len(scaling) % _ROWS_OF_DATA else _ROWS_OF_DATA, -1, 1, 1)


def stretched(images: Tensor, scaling: Tensor) -> Tensor:
    rows = _rows(scaling)
    return images if len(rows) == 2 else (images - rows[2]).clamp_(min=0).div_(rows[3])


def denormalised(images: Tensor, scaling: Tensor) -> Tensor:
    mean, std = _rows(scaling)[:2]
    return images.float() * std + mean


def normalised(images: Tensor, scaling: Tensor) -> Tensor:
    """Grey widens to three channels here."""
    mean, std = _rows(scaling)[:2]
    return (images - mean).div_(std)
