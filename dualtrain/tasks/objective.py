"""What a step minimises: the main task's loss and the auxiliary ones, weighted, and mixed as the images are.

Every loss is for each sample and in fp32, so that no way of cutting the batch changes it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.backends.protocol import Backend
from dualtrain.data.image_cells import IMAGE_LABEL
from dualtrain.errors import UserError
from dualtrain.loading import draws
from dualtrain.loading.batch import Batch
from dualtrain.models.build import seeded
from dualtrain.models.network import Network, place_model
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.schema import Recipe
from dualtrain.tasks.base import LossOptions, Targets, Task
from dualtrain.tasks.encoding import WEIGHT, Encoding, target_name
from dualtrain.tasks.image_labels import ImageLoss
from dualtrain.tasks.micro_batch import MicroBatch
from dualtrain.transforms.augment import partner_shares, partners
from dualtrain.transforms.geometry import Geometry

_ROWS_AT_ONCE = 1024


class Objective:
    def __init__(self, recipe: Recipe, encoding: Encoding, backend: Backend, frozen: nn.Module | None = None) -> None:
        """`frozen` is the main task's module, on the device."""
        self._recipe, self._encoding, self._backend, self._frozen = recipe, encoding, backend, frozen
        options = LossOptions(
            backend.constant, recipe.task, recipe.train.label_smoothing, recipe.model.arcface, recipe.data.masks_labels
        )
        self.tasks = [
            replace(task, standard_loss=task.build_loss(LossOptions(backend.constant) if number else options))
            for number, task in enumerate(encoding.tasks)
        ]
        self._image_loss = ImageLoss(recipe, encoding.image_task, options) if encoding.image_task else None

    def of_pass(self, network: Network, run: Callable[..., Tensor], batch: Batch) -> Tensor:
        """The loss of a training pass. `run` is the network, or a wrapper round it."""
        if not self.tasks[0].overrides("prepare"):
            return self(run(batch), batch)
        images, prepared = self.prepared(network, network.images(batch), batch)
        return self(run(batch, images=images), batch, prepared)

    def __call__(self, outputs: Tensor, batch: Batch, prepared: Targets | None = None) -> Tensor:
        """The sum over samples, so that the caller can divide by the global batch."""
        targets, prepared = [self.targets(batch, number) for number in range(len(self.tasks))], prepared or {}
        weights = batch.targets.get(WEIGHT)
        if self._image_loss is None:
            losses = self._per_sample(outputs, targets, prepared, weights)
        else:
            own, labels = self._encoding.outputs, batch.targets[IMAGE_LABEL]
            losses = self._per_sample(outputs[:, :own], targets, prepared, None)
            losses = losses + self._image_loss(outputs[:, own:].reshape(*labels.shape[:2], -1), labels)
            losses = losses if weights is None else losses * weights
        if self._recipe.augment.mixes:  # What was prepared comes from the mixed image already.
            share, others = partner_shares(batch), [{name: partners(own[name]) for name in own} for own in targets]
            weights = None if weights is None else partners(weights)
            losses = losses * (1 - share) + self._per_sample(outputs, others, prepared, weights) * share
        return (losses * batch.weights).sum()

    def targets(self, batch: Batch, number: int = 0) -> Targets:
        """Those of the task at this place, moved as the images are."""
        task, recipe = self.tasks[number], self._recipe
        geometry = Geometry(batch, recipe.train.image_size, recipe.augment, self._backend.traits)
        return task.transform({name: batch.targets[target_name(number, name)] for name in task.target_shapes}, geometry)

    def prepared(self, network: Network, images: Tensor, batch: Batch) -> tuple[Tensor, Targets]:
        """What the main task's `prepare` makes of the model's input."""
        pixels, targets = partial(network.pixels, images), partial(self.targets, batch)
        given = MicroBatch(images, pixels, targets, batch.draws[:, 0, draws.TASK_KEY], self._frozen)
        with torch.no_grad(), self._backend.autocast():
            changed, prepared = self.tasks[0].prepare(given)
        floats = {name: each.float() for name, each in prepared.items() if each.is_floating_point()}
        return changed.to(images.dtype), prepared | floats

    def scored(self, network: Network, batch: Batch, flip: tuple[int, ...] = ()) -> Tensor:
        """The rows of a task that declares its targets: what it predicts or, if it has no labels, its loss."""
        task = self.tasks[0]
        if not task.has_labels():
            images, prepared = self.prepared(network, network.images(batch).flip(flip), batch)
            return task.loss(network(batch, images=images), prepared)[:, None]
        return self.rows(network(batch, flip=flip), batch, flip)

    def rows(self, outputs: Tensor, batch: Batch, flip: tuple[int, ...] = ()) -> Tensor:
        geometry = Geometry(batch, self._recipe.train.image_size, Augment(), self._backend.traits, flip)
        # An overflow must not pass for an image in which nothing was found.
        is_finite = outputs.reshape(len(outputs), -1).isfinite().all(1, keepdim=True)
        return torch.where(is_finite, self.tasks[0].restored(outputs, geometry), torch.nan)

    def scorer(self, network: Network, features: bool) -> Callable[..., Tensor]:
        """What validation calls on each batch."""
        return partial(network, features=features) if self.tasks[0].has_own_rows else partial(self.scored, network)

    def _per_sample(self, outputs: Tensor, targets: list[Targets], prepared: Targets, weights: Tensor | None) -> Tensor:
        main, *others = self._of_each_task(outputs)
        total = self.tasks[0].loss(main, targets[0] | prepared)
        for section, task, logits, own in zip(
            self._recipe.task.auxiliary, self.tasks[1:], others, targets[1:], strict=True
        ):
            total = total + section.weight * task.loss(logits, own)
        return total if weights is None else total * weights

    def _of_each_task(self, outputs: Tensor) -> list[Tensor]:
        """The logits of auxiliary masks follow all others, flattened."""
        if not self.tasks[1:]:
            return [outputs]
        sizes = [task.outputs for task in self.tasks if not task.predicts_masks]
        *logits, of_masks = outputs.split([*sizes, outputs.shape[1] - sum(sizes)], 1)
        size = self._recipe.train.image_size
        return [of_masks.unflatten(1, (-1, *size)) if task.predicts_masks else logits.pop(0) for task in self.tasks]


def frozen_module(task: Task, seed: int, pretrained: bool) -> nn.Module | None:
    """The task's, on torch's default device."""
    with seeded(seed):
        module = task.frozen(pretrained)
    if not isinstance(module, nn.Module | None):
        raise UserError(f"frozen() of the task {task.kind} must return an nn.Module, not a {type(module).__name__}.")
    return None if module is None else module.eval().requires_grad_(False)


def frozen_on(backend: Backend, task: Task, seed: int) -> nn.Module | None:
    """The same on every replica's device. Only the first reads the weights."""
    if (module := frozen_module(task, seed, backend.rank == 0)) is not None:
        backend.broadcast(list(place_model(module, backend).state_dict().values()))
    return module


def plain_loss(task: Task, outputs: np.ndarray, truth: np.ndarray) -> float:
    """The mean loss of the samples that have a label, with no smoothing, weight or margin."""
    loss, labelled = task.build_loss(LossOptions(torch.tensor)), np.flatnonzero(~np.isnan(truth).all(1))
    assert loss is not None
    losses = [torch.empty(0)]
    for start in range(0, len(labelled), _ROWS_AT_ONCE):  # A loss may spread each label over all classes.
        rows = labelled[start : start + _ROWS_AT_ONCE]
        targets = {name: torch.from_numpy(each).float() for name, each in task.encode(truth[rows]).items()}
        losses.append(loss(torch.from_numpy(outputs[rows]), targets))
    return torch.cat(losses).mean().item()
