"""From a batch of integer pixels to logits or features."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dualtrain.backends.protocol import DTYPES, Backend
from dualtrain.errors import UserError
from dualtrain.loading.batch import Batch
from dualtrain.models.heads import AUXILIARY_DECODER, DECODER, feature_cells, task_head, with_first
from dualtrain.models.int8 import int8_activations
from dualtrain.recipe.schema import Model, Recipe
from dualtrain.transforms.augment import blended
from dualtrain.transforms.preprocessor import Preprocessor, denormalised, memory_format, some_views


def place_model(model: nn.Module, backend: Backend) -> nn.Module:
    backend.adapt(model)
    if backend.traits.channels_last:
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model.to(backend.device)


class Network(nn.Module):
    """Wraps a model that is already on the device, for one stage's recipe. It adds no state of its own."""

    def __init__(
        self, model: nn.Module, recipe: Recipe, backend: Backend, compiled: bool = False, images_at_once: int = 0
    ) -> None:
        super().__init__()
        self._images_at_once = images_at_once
        self.model, self._recipe, self._backend = model, recipe, backend
        self.preprocessor = Preprocessor.of(recipe, model)
        self._scaling = backend.constant(self.preprocessor.scaling)
        augmenting = partial(Preprocessor.__call__, self.preprocessor, backend.traits, True)
        self._compiled_images = backend.compile(augmenting) if compiled else None

    def forward(
        self,
        batch: Batch,
        carried: Tensor | None = None,
        *,
        features: bool = False,
        flip: tuple[int, ...] = (),
        images: Tensor | None = None,
        pools: bool = True,
    ) -> Tensor:
        """Logits, or the `features` that they are made from. `flip` names the images' axes to mirror.

        `images` take the place of the batch's own, if a task has changed those.

        For a chunk of a bag, `carried` is what the earlier chunks left, or zeros. The result then starts with what this
        one leaves, and holds nothing more unless it `pools`.
        """
        if images is None:
            images = self.images(batch).flip(flip) if flip else self.images(batch)
        if carried is None:
            return self.outputs(images, batch, features)
        output = images if batch.holds_features else self.backbone_features(images)
        head = task_head(self.model)
        assert head is not None
        carried = head.with_chunk(carried, output, batch.sizes[..., 0] > 0, batch.positions)
        return torch.cat([carried, head.of_carried(carried, batch.inputs, features)], 1) if pools else carried

    def outputs(self, images: Tensor, batch: Batch, features: bool = False) -> Tensor:
        inputs = blended(batch.inputs, batch) if self.training and self._recipe.augment.mixes else batch.inputs
        present = batch.sizes[..., 0] > 0
        if batch.holds_features:
            with self._narrow():
                has_own_head = task_head(self.model) is None and not features
                output = run_classifier(self.model, images, self._recipe.model) if has_own_head else images
            return run_head(self.model, output, present, inputs, features, batch.positions)
        return run_model(self.model, images, present, inputs, features, self._narrow, batch.positions, self.training)

    def pixels(self, images: Tensor) -> Tensor:
        """The model's input from 0 to 1 again."""
        return denormalised(images, self._scaling)

    def backbone_features(self, images: Tensor) -> Tensor:
        """What the feature cache holds for each image."""
        with self._narrow():
            return run_backbone(self.model, images, features=True)

    def images(self, batch: Batch) -> Tensor:
        """The model's input, or each image's cached features."""
        if batch.holds_features:
            return batch.pixels.flatten(0, 1)
        traits, (count, views) = self._backend.traits, batch.sizes.shape[:2]
        if not 0 < self._images_at_once < count * views:
            return self._images_of(batch)
        channels = len(self.preprocessor.normalisation["mean"])
        shape, dtype = (count * views, channels, *self._recipe.train.image_size), DTYPES[traits.precision]
        images = torch.empty(shape, dtype=dtype, device=batch.pixels.device, memory_format=memory_format(traits))
        for place, chunk in self.cut(batch, self._images_at_once):
            images.unflatten(0, (count, views))[place] = self._images_of(chunk).unflatten(0, chunk.sizes.shape[:2])
        return images

    def cut(self, batch: Batch, size: int) -> Iterator[tuple[tuple[slice, slice], Batch]]:
        """Chunks of about `size` images, each with its samples and views. Samples that are mixed stay together."""
        (count, views), least = batch.sizes.shape[:2], 1 + self._recipe.augment.mixes
        samples, width = max(size // views // least, 1) * least, min(max(size // least, 1), views)
        for rows in (slice(start, start + samples) for start in range(0, count, samples)):
            whole = batch.map(itemgetter(rows))
            for some in (slice(start, start + width) for start in range(0, views, width)):
                yield (rows, some), some_views(whole, some)

    def _images_of(self, batch: Batch) -> Tensor:
        if self.training and self._compiled_images:
            return self._compiled_images(self._scaling, batch)
        return self.preprocessor(self._backend.traits, self.training, self._scaling, batch)

    @contextmanager
    def _narrow(self) -> Iterator[None]:
        with self._backend.autocast(), int8_activations() if self._recipe.train.int8_activations else nullcontext():
            yield


def run_model(
    model: Any,
    images: Tensor,
    present: Tensor,
    inputs: Tensor,
    features: bool = False,
    narrow: Callable[[], AbstractContextManager[Any]] = nullcontext,
    positions: Tensor | None = None,
    auxiliary: bool = False,
) -> Tensor:
    """`present` is bool [N, views]. Only the backbone runs within `narrow`.

    With `auxiliary`, the outputs of an auxiliary decoder follow the logits, flattened.
    """
    if auxiliary and (decoder := getattr(model, AUXILIARY_DECODER, None)) is not None:
        with narrow():
            last, feature_maps = model.forward_intermediates(images, decoder.wanted)
            output = feature_cells(model, last) if (head := task_head(model)) and head.gem else model.forward_head(last)
            masks = decoder(feature_maps, images)
        return torch.cat([run_head(model, output, present, inputs), masks.flatten(1)], 1)
    with narrow():
        output = run_backbone(model, images, features)
    return run_head(model, output, present, inputs, features, positions)


def run_backbone(model: Any, images: Tensor, features: bool = False) -> Tensor:
    """All that sees one image at a time. Without a head of ours, that is the whole model."""
    if hasattr(model, DECODER) and not features:
        decoder = getattr(model, DECODER)
        output = decoder(model.forward_intermediates(images, decoder.wanted, intermediates_only=True), images)
        if not isinstance(output, Tensor):
            raise UserError(
                f"{type(decoder).__name__}.forward returns a {type(output).__name__}, and a task's head must return "
                "one tensor. Join the parts with torch.cat, and split them again in loss() and predict()."
            )
    elif (head := task_head(model)) is None:
        output = model.forward_head(model.forward_features(images), pre_logits=True) if features else model(images)
    else:
        output = feature_cells(model, model.forward_features(images)) if head.gem else model(images)
    if not isinstance(output, Tensor):
        raise UserError(
            f"model.name must return one tensor, and returns a {type(output).__name__}. Wrap it in a plugin."
        )
    return output


def run_classifier(model: Any, features: Tensor, settings: Model) -> Tensor:
    """timm's own dropout and classifier. `examine_backbone` checks that a model ends in just these."""
    rate = settings.args.get("drop_rate", settings.dropout)
    return model.get_classifier()(F.dropout(features, rate, model.training))


def run_head(
    model: nn.Module,
    output: Tensor,
    present: Tensor,
    inputs: Tensor,
    features: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    """All that follows `run_backbone`. `positions` are as in `Batch`, and are needed for tiles or a part of a bag."""
    if (head := task_head(model)) is None:
        return output.float()
    return (head.features if features else head.logits)(output, with_first(present), inputs, positions)
