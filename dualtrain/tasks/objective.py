"""What a step minimises: the main task's loss and the auxiliary ones, weighted, and mixed as the images are.

Every loss is for each sample and in fp32, so that no way of cutting the batch changes it.
"""

import numpy as np
import torch
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.loading.batch import MASK, Batch
from dualtrain.recipe.schema import Recipe
from dualtrain.tasks.base import LossOptions, Targets, Task
from dualtrain.tasks.encoding import WEIGHT, Encoding, target_name
from dualtrain.transforms.augment import partner_shares, partners
from dualtrain.transforms.geometry import Geometry

_ROWS_AT_ONCE = 1024


class Objective:
    def __init__(self, recipe: Recipe, encoding: Encoding, backend: Backend) -> None:
        self._recipe, self._encoding, self._traits = recipe, encoding, backend.traits
        options = LossOptions(
            backend.constant, recipe.task, recipe.train.label_smoothing, recipe.model.arcface, recipe.data.masks_labels
        )
        self._main = encoding.main.loss(options)
        self._auxiliary = [task.loss(LossOptions(backend.constant)) for task in encoding.tasks[1:]]

    def __call__(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The sum over samples, so that the caller can divide by the global batch."""
        geometry = Geometry(batch, self._recipe.train.image_size, self._recipe.augment, self._traits)
        targets = batch.targets | self._encoding.main.transform(self._of_task(batch.targets, 0), geometry)
        losses = self._per_sample(outputs, targets)
        if self._recipe.augment.mixes:
            share, others = partner_shares(batch), {name: partners(each) for name, each in targets.items()}
            losses = losses * (1 - share) + self._per_sample(outputs, others) * share
        return (losses * batch.weights).sum()

    def _per_sample(self, outputs: Tensor, targets: Targets) -> Tensor:
        main, *others = (
            outputs.split([task.outputs for task in self._encoding.tasks], 1) if self._auxiliary else [outputs]
        )
        total = self._main(main, self._of_task(targets, 0))
        auxiliary = zip(self._recipe.task.auxiliary, self._auxiliary, others, strict=True)
        for number, (section, loss, logits) in enumerate(auxiliary, 1):
            total = total + section.weight * loss(logits, self._of_task(targets, number))
        return total * targets[WEIGHT] if self._encoding.weighted else total

    def _of_task(self, targets: Targets, number: int) -> Targets:
        own = {name: targets[target_name(number, name)] for name in self._encoding.tasks[number].target_shapes}
        return own | {MASK: targets[MASK]} if MASK in targets else own


def plain_loss(task: Task, outputs: np.ndarray, truth: np.ndarray) -> float:
    """The mean loss of the samples that have a label, with no smoothing, weight or margin."""
    loss, labelled = task.loss(LossOptions(torch.tensor)), np.flatnonzero(~np.isnan(truth).all(1))
    losses = [torch.empty(0)]
    for start in range(0, len(labelled), _ROWS_AT_ONCE):  # A loss may spread each label over all classes.
        rows = labelled[start : start + _ROWS_AT_ONCE]
        targets = {name: torch.from_numpy(each).float() for name, each in task.targets(truth[rows]).items()}
        losses.append(loss(torch.from_numpy(outputs[rows]), targets))
    return torch.cat(losses).mean().item()
