"""One validation: the held-out samples' scores and their metrics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.evaluation.scoring import Scores
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import Gallery
from dualtrain.tasks.image_labels import image_scores
from dualtrain.tasks.labels import Labels
from dualtrain.tasks.objective import plain_loss
from dualtrain.tasks.predictions import Predictions
from dualtrain.training.monitor import check_unreadable

Score = Callable[[np.ndarray], Scores | None]
"""The outputs for these samples, or None if the run was asked to stop."""


@dataclass(frozen=True)
class ValidationResult:
    metrics: dict[str, float]
    scores: np.ndarray
    """A row for each validation sample, with NaN for an unreadable one."""
    readable: np.ndarray
    finite: bool
    gallery: Gallery | None = None
    held_out: np.ndarray | None = None
    """Where validation chose the epoch, the cross-fitted scores from which `metrics` come."""
    masks: dict[int, np.ndarray] = field(default_factory=dict)
    """As in `Scores`."""
    image_scores: np.ndarray | None = None
    """With `data.image_label`, [samples, views, names]."""


@dataclass(frozen=True)
class Validator:
    settings: TaskSection
    labels: Labels
    cases: Cases
    max_unreadable: float

    def __call__(self, score: Score) -> ValidationResult | None:
        labels, task, gallery = self.labels, self.labels.task, None
        if task.uses_gallery:
            if (known := self._checked(score, labels.training)) is None:
                return None
            gallery = Gallery(known.values[known.readable], labels.strata[labels.training][known.readable])
        finite = gallery is None or bool(np.isfinite(gallery.features).all())
        if not len(labels.validation):
            return ValidationResult({}, np.empty((0, 0)), np.empty(0, bool), finite, gallery)
        if (outputs := self._checked(score, labels.validation)) is None:
            return None
        readable, values = outputs.readable, outputs.values
        if gallery is None:
            values = labels.encoding.main_part(values)
        finite = finite and bool(np.isfinite(values[readable]).all())
        if gallery is None:
            scores = task.scores([task.activate(torch.from_numpy(values)).numpy()], [])
        else:
            scores = task.scores([np.nan_to_num(values) * readable[:, None]], [gallery])
        scores = task.in_pixels(scores, lambda: task.original_sizes(self.cases.truth))
        evaluator = self.evaluator(readable)
        tuned = evaluator.tuned(scores[readable])
        scores = evaluator.stored(scores, tuned.get("threshold", math.nan))
        scores[~readable] = np.nan
        metrics = evaluator.measure(scores[readable] if finite else scores[readable] * np.nan) | tuned
        if not task.has_labels():
            metrics["loss"] = evaluator.value("loss", scores[readable], np.empty(0))
        elif "loss" in task.metrics:
            metrics["loss"] = plain_loss(task, values[readable], labels.truth[labels.validation[readable]])
        of_images = None
        if images := labels.images:
            activated = labels.encoding.activate_images(torch.from_numpy(outputs.values), images.task)
            of_images = image_scores(images.task, activated.numpy())
            of_images[~readable] = np.nan
            metrics |= images.metrics(labels.validation[readable], of_images[readable])
        return ValidationResult(metrics, scores, readable, finite, gallery, masks=outputs.masks, image_scores=of_images)

    def evaluator(self, rows: np.ndarray) -> Evaluator:
        return self.labels.task.evaluator(self.settings, self.cases.take(rows))

    def cross_fitted(self, final: ValidationResult, held_out: np.ndarray) -> ValidationResult:
        """The final weights' result with the metrics of `held_out`. The threshold for new data stays their own."""
        readable = final.readable & ~np.isnan(held_out).any(1)
        evaluator, counted = self.evaluator(readable), held_out[readable]
        metrics = final.metrics | evaluator.measure(counted)
        if "loss" in metrics and not np.array_equal(counted, final.scores[readable]):
            metrics["loss"] = evaluator.value("loss", counted, np.empty(0))
        return replace(final, metrics=metrics, readable=readable, held_out=held_out)

    def predictions(self, result: ValidationResult) -> Predictions:
        """The rows of predictions.csv."""
        task = self.labels.task
        threshold = task.default_threshold or result.metrics.get("threshold", math.nan)
        return task.predictions(self.settings, self.cases.ids.tolist(), result.scores, threshold)

    def _checked(self, score: Score, samples: np.ndarray) -> Scores | None:
        if (outputs := score(samples)) is not None:
            check_unreadable(int((~outputs.readable).sum()), len(samples), self.max_unreadable)
        return outputs
