"""One validation: the held-out samples' scores and their metrics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from dualtrain.data.labels import Labels
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.evaluation.retrieval import Gallery, Matches, match
from dualtrain.evaluation.scores import in_units
from dualtrain.evaluation.scoring import Scores, to_scores
from dualtrain.models.losses import plain_loss
from dualtrain.recipe.task import Task
from dualtrain.runs.predictions import Predictions
from dualtrain.training.monitor import check_unreadable

Score = Callable[[np.ndarray], Scores | None]
"""The outputs for these samples, or None if the run was asked to stop."""


@dataclass(frozen=True)
class ValidationResult:
    metrics: dict[str, float]
    scores: np.ndarray
    """A row for each validation sample, with NaN for an unreadable one. For retrieval, a `Matches.table`."""
    readable: np.ndarray
    finite: bool
    gallery: Gallery | None = None
    held_out: np.ndarray | None = None
    """Where validation chose the epoch, the cross-fitted scores from which `metrics` come."""


@dataclass(frozen=True)
class Validator:
    task: Task
    labels: Labels
    cases: Cases
    max_unreadable: float

    def __call__(self, score: Score) -> ValidationResult | None:
        samples = self.labels.validation
        if self.task.kind == "retrieval":
            return self._retrieve(score)
        if (outputs := self._checked(score, samples)) is None:
            return None
        labels, target, readable = self.labels, self.labels.encoding.main, outputs.readable
        scores = in_units(target, to_scores(target, torch.from_numpy(outputs.values)).numpy())
        scores[~readable] = np.nan
        evaluator, counted = self.evaluator(readable), scores[readable]
        metrics = evaluator.measure(counted) | evaluator.tuned(counted)
        logits, learned = outputs.values[readable, : target.outputs], labels.targets[samples[readable], : target.width]
        metrics["loss"] = plain_loss(target, torch.from_numpy(logits), torch.from_numpy(learned))
        return ValidationResult(metrics, scores, readable, bool(np.isfinite(logits).all()))

    def evaluator(self, rows: np.ndarray) -> Evaluator:
        return Evaluator(self.task, self.labels.encoding.main, self.cases.take(rows))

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
        target, ids = self.labels.encoding.main, self.cases.ids.tolist()
        if self.task.kind != "retrieval":
            return Predictions.of(target, ids, result.scores)
        matches = Matches.of_table(np.nan_to_num(result.scores)).with_new(result.metrics["threshold"])
        return Predictions.of_matches(ids, matches, target.names, self.task.new_label, result.readable)

    def _retrieve(self, score: Score) -> ValidationResult | None:
        """The training samples are the gallery."""
        labels = self.labels
        if (known := self._checked(score, labels.training)) is None:
            return None
        gallery = Gallery(known.values[known.readable], labels.strata[labels.training][known.readable])
        finite = bool(np.isfinite(gallery.features).all())
        if not len(labels.validation):
            return ValidationResult({}, np.empty((0, 0)), np.empty(0, bool), finite, gallery)
        if (queries := self._checked(score, labels.validation)) is None:
            return None
        finite, readable = finite and bool(np.isfinite(queries.values).all()), queries.readable
        matches, evaluator = (
            match([np.nan_to_num(queries.values) * readable[:, None]], [gallery]),
            self.evaluator(readable),
        )
        threshold = evaluator.tuned(matches.table[readable]).get("threshold", math.nan)
        # As predictions.csv holds them, so that `evaluate` gives the same figure.
        scores = np.where(readable[:, None], matches.as_stored(threshold).table, np.nan)
        metrics = evaluator.measure(scores[readable]) if finite else {"map5": math.nan}
        return ValidationResult(metrics | {"threshold": threshold}, scores, readable, finite, gallery)

    def _checked(self, score: Score, samples: np.ndarray) -> Scores | None:
        if (outputs := score(samples)) is not None:
            check_unreadable(int((~outputs.readable).sum()), len(samples), self.max_unreadable)
        return outputs
