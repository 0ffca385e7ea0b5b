"""Which phases train on cached features, and why the others with a frozen backbone don't."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from dualtrain.backends.protocol import DTYPES, Traits
from dualtrain.errors import UserError
from dualtrain.images.shapes import ImageShapes
from dualtrain.loading.feature_loader import orientations_of
from dualtrain.models.frozen_backbone import FrozenBackbone, examine_backbone
from dualtrain.models.heads import head_names
from dualtrain.planning.phase_model import CachedFeatures, PhaseModel
from dualtrain.recipe.phases import phases
from dualtrain.recipe.schema import Recipe
from dualtrain.units import format_bytes


@dataclass(frozen=True)
class Workload:
    """The images that a run goes through."""

    training: int
    validation: int
    """All images of these samples."""
    epoch: int
    """Those that an epoch and its validation take."""
    longest: int
    """The most images of one sample."""
    runs: int = 1
    """The runs that share the cache, as folds do."""

    @classmethod
    def of(cls, shapes: ImageShapes, training: np.ndarray, validation: np.ndarray, runs: int = 1) -> "Workload":
        lengths, bag = shapes.lengths(np.arange(len(shapes.sizes))), shapes.bag
        trained = lengths if bag and bag.pick == "all" else lengths.clip(max=shapes.views)
        scored = lengths if bag and bag.scores_all else lengths.clip(max=shapes.views)
        epoch = trained[training].sum() + scored[validation].sum()
        return cls(int(lengths[training].sum()), int(lengths[validation].sum()), int(epoch), shapes.most_views, runs)

    def cached_images(self, orientations: int) -> int:
        return self.training * orientations + self.validation


def with_cached_features(recipe: Recipe, phase_models: list[PhaseModel], workload: Workload) -> list[PhaseModel]:
    """Give the phases `features` wherever that leaves the result as it is and saves work."""
    backbones = [_backbone(phase_model) for phase_model in phase_models]
    views, planned = recipe.data.views, []
    for phase_model, backbone in zip(phase_models, backbones, strict=True):
        count, needed = phase_model.canvas.views, bool(views and views.pick == "all")
        orientations = orientations_of(phase_model.recipe.augment)
        features = CachedFeatures(
            FrozenBackbone((), 0, "") if isinstance(backbone, str) else backbone,
            orientations,
            images=workload.cached_images(len(orientations)),
            views=workload.longest if needed else count,
            scored_views=workload.longest if views and views.scores_all else count,
        )
        epochs = sum(len(phase.epochs) for phase, its in zip(phases(recipe), backbones, strict=True) if its == backbone)
        uncached, cached = epochs * workload.runs * workload.epoch, replace(phase_model, features=features)
        if isinstance(backbone, str):
            planned.append(without_cache(cached, backbone))
        elif not cached.takes_whole_bags and 0 < uncached <= features.images:
            reason = f"caching {features.images:,} images is no less work than the {uncached:,} that the run takes"
            planned.append(without_cache(cached, reason))
        else:
            planned.append(cached)
    return planned


def without_cache(phase_model: PhaseModel, reason: str) -> PhaseModel:
    """The phase on pixels. Whole bags are then refused, since no step could hold them."""
    if phase_model.features and phase_model.takes_whole_bags:
        raise UserError(
            f"data.views.pick=all takes up to {phase_model.features.views:,} images of a sample, which needs cached "
            f"features. There are none, since {reason}. Change that, or set data.views.pick=random."
        )
    return replace(phase_model, features=None, uncached_since=None if phase_model.survey.trains_backbone else reason)


def describe_cache(phase_model: PhaseModel, traits: Traits) -> str | None:
    """One line about a phase whose backbone is frozen."""
    if (features := phase_model.features) is None:
        return phase_model.uncached_since and f"No feature cache, since {phase_model.uncached_since}."
    size = math.prod(features.backbone.shape) * DTYPES[traits.precision].itemsize
    room = format_bytes(features.images * size) if features.images else f"{size:,} bytes an image"
    ways = f", with {len(features.orientations)} orientations of each image" if features.orientations[1:] else ""
    return f"The frozen backbone's features are cached{ways}: {room} in {phase_model.recipe.hardware.cache_dir}."


def _backbone(phase_model: PhaseModel) -> FrozenBackbone | str:
    """The phase's backbone, or why its features can't be cached."""
    recipe, encoding = phase_model.recipe, phase_model.encoding
    if phase_model.survey.trains_backbone:
        return "the backbone is trained, without train.freeze=backbone"
    if encoding.has_decoder or encoding.has_auxiliary_decoder or recipe.task.takes_masks:
        return "the task takes whole feature maps, or masks"
    if any(kind.coordinates for kind in [*encoding.main.targets.values(), *encoding.main.predicted.values()]):
        return "the task's points or boxes move with each image"
    if encoding.main.overrides("prepare"):
        return "the task prepares the images itself"
    if recipe.hardware.feature_cache == "off":
        return "hardware.feature_cache is off"
    if keys := recipe.augment.endless:
        return f"augment.{keys[0]} makes each epoch's images differ"
    if phase_model.mixes_samples:
        return "the model's own code mixes the samples of a pass"
    with torch.device("meta"):
        model = phase_model.build(Traits("fp32"))
    if dict(model.named_parameters()).keys() - head_names(model) - set(phase_model.stateless):
        return "an earlier stage trains the backbone"
    return examine_backbone(model, recipe, encoding.channels, trains=True)
