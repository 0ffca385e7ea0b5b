"""One frozen backbone for all models that have it, such as a run's folds, with the feature cache for packed images."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend
from dualtrain.console import say
from dualtrain.data.dataset import Dataset
from dualtrain.errors import RunError
from dualtrain.inference.trained import Backbone, Member
from dualtrain.loading.batch import Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.feature_loader import MIRRORED, UPSIDE_DOWN, FeatureLoader, oriented
from dualtrain.models.build import build_model
from dualtrain.models.frozen_backbone import FrozenBackbone, examine_backbone
from dualtrain.models.heads import task_head
from dualtrain.models.network import Network
from dualtrain.planning.feature_cache import FOLDER, FeatureCache, backbone_key, images_a_pass
from dualtrain.recipe.schema import Hardware


@dataclass(frozen=True)
class SharedBackbone:
    member: Member
    network: Network
    backbone: FrozenBackbone
    key: str
    orientations: tuple[int, ...]
    """One for each flip."""

    @classmethod
    def of(
        cls, members: Sequence[Member], networks: Sequence[Network], flips: list[tuple[int, ...]], backend: Backend
    ) -> "SharedBackbone | None":
        """None unless all members have frozen a backbone that gives the same features."""
        if any(member.recipe.train.freeze != "backbone" or member.encoding.has_decoder for member in members):
            return None
        backbones: dict[str, FrozenBackbone] = {}
        for member, network in zip(members, networks, strict=True):
            recipe, views = member.recipe, 2 if task_head(network.model) else 1
            with torch.device("meta"):
                model = build_model(recipe.model, member.encoding, [recipe.train.image_size], views=views)
            backbone = examine_backbone(model, recipe, member.encoding.channels, trains=False)
            if isinstance(backbone, str):
                return None
            backbones[backbone_key(network.model, recipe, backbone, backend.traits.precision)] = backbone
        orientations = tuple(UPSIDE_DOWN * (2 in axes) + MIRRORED * (3 in axes) for axes in flips)
        key, common = backbones.popitem()
        return None if backbones else cls(members[0], networks[0], common, key, orientations)

    def features(self, batch: Batch) -> Sequence[Tensor]:
        """For each flip, what `Batch.pixels` holds in a batch of features."""
        if batch.holds_features:
            return batch.pixels.chunk(len(self.orientations), 2)
        images, shape = self.network.images(self.network.preprocessor.centred(batch)), batch.sizes.shape[:2]
        return [
            self.network.backbone_features(oriented(images, each)).unflatten(0, shape) for each in self.orientations
        ]

    def cached(self, dataset: Dataset, samples: np.ndarray, backend: Backend, held: ExitStack) -> FeatureLoader | None:
        """Fill the cache for these samples, and return its loader. None if it is off or has no room."""
        recipe, hardware = self.member.recipe, self._hardware()
        if hardware.feature_cache == "off":
            return None
        wanted = dict.fromkeys(self.orientations, samples)
        cache = FeatureCache(self.key, self.backbone.shape, dataset, wanted, hardware, backend)
        held.callback(cache.close)
        if reason := cache.reserve():
            if backend.rank == 0:
                say(f"No feature cache, since {reason}.")
            return None
        target = backend.target()
        spare_bytes = min(gather_json(backend, target.capacity_bytes)) // 2
        size = images_a_pass(self.backbone, recipe.train.image_size, target, spare_bytes)
        cache.fill(self.network.model, recipe, size, lambda: [float(backend.interrupted())], any)
        if not cache.is_filled:
            raise RunError("Interrupted: nothing was written.")
        return cache.loader(Cropping.of(recipe), self.orientations)

    def _hardware(self) -> Hardware:
        """A run may come from another machine, or from someone else. Its folder counts only if it has a cache here."""
        own = self.member.recipe.hardware
        if isinstance(self.member, Backbone) or os.path.isdir(os.path.expanduser(f"{own.cache_dir}/{FOLDER}")):
            return own
        return Hardware(feature_cache=own.feature_cache)
