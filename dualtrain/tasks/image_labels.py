"""`data.image_label`: a label for each image of a bag, beside the bag's own or in its place.

The images have a task of their own. The model's outputs for a bag are its own logits, and then each image's in turn.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from dualtrain.data.image_cells import ImageCells
from dualtrain.recipe.schema import Recipe
from dualtrain.tasks.base import LABEL, LossOptions
from dualtrain.tasks.vector import VectorTask

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ImageLabels:
    task: VectorTask
    cells: ImageCells
    truth: np.ndarray
    """A row for each of the cells' rows."""

    def fitted(self, training: np.ndarray) -> ImageLabels:
        return replace(self, task=self.task.fitted(self.truth[np.isin(self.cells.owners, training)]))

    def of_bags(self) -> np.ndarray:
        """Each bag's truth: yes if any image's is, the most common class, or the mean value."""
        scores = self.task.pooled_truth(self.truth, self.cells.owners)
        known = np.flatnonzero(~np.isnan(scores).all(1))
        blank = np.full((len(scores), self.truth.shape[1]), np.nan, np.result_type(self.truth, np.float32))
        return self.task.with_pseudo_labels(blank, known, scores[known])[1]

    def targets(self) -> np.ndarray:
        """float32 [samples, views, ...], with NaN for a blank label and for padding."""
        own = self.task.encode(self.truth)[LABEL]
        padded = np.full((*self.cells.present.shape, *own.shape[1:]), np.nan, np.float32)
        padded[self.cells.present] = own
        return padded

    def metrics(self, samples: np.ndarray, scores: np.ndarray) -> dict[str, float]:
        """The task's default metrics over all images of these samples, from `image_scores`."""
        task, lengths = self.task, self.cells.present[samples].sum(1, keepdims=True)
        y_true = task.as_scores(self.truth[np.isin(self.cells.owners, samples)])
        order = np.argsort(samples)
        scores, lengths = scores[order], lengths[order]
        own = scores[np.arange(scores.shape[1]) < lengths]
        usable = bool(np.isfinite(own).all())
        return {
            f"image_{name}": task.value_of(task.metrics[name], name, y_true, own) if usable else np.nan
            for name in task.default_metrics
        }


def image_scores(task: VectorTask, activated: np.ndarray) -> np.ndarray:
    """[samples, views, names], from the mean of `Encoding.activate_images`."""
    return task.scores([activated.reshape(-1, len(task.names))], []).reshape(len(activated), -1, len(task.names))


class ImageLoss:
    """Each bag's mean loss over its labelled images, times `task.image_weight`."""

    def __init__(self, recipe: Recipe, task: VectorTask, main: LossOptions) -> None:
        """Where the images hold the only labels, the recipe's loss applies to them. Otherwise the plain one does."""
        options = replace(main, has_blanks=True, arcface=None)
        self._loss = task.build_loss(options if recipe.data.labels_only_images else LossOptions(main.constant))
        self._weight = recipe.task.image_weight

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Both are [N, views, ...]."""
        assert self._loss is not None
        losses = self._loss(logits.flatten(0, 1), {LABEL: labels.flatten(0, 1)}).view(labels.shape[:2])
        labelled = (labels == labels).any(2).float().sum(1)
        return self._weight * losses.sum(1) / labelled.clamp(min=1)
