"""One validation: the held-out samples' scores, metrics and predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch

from dualtrain.data.labels import Labels
from dualtrain.evaluation.judging import Judged, judge
from dualtrain.evaluation.metrics import measure
from dualtrain.evaluation.retrieval import NEW, RANKS, Gallery, best_threshold, match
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
    predictions: Predictions | None = None
    judged: Judged | None = None
    gallery: Gallery | None = None
    finite: bool = True
    readable: np.ndarray | None = None
    """Of the predictions' samples."""


@dataclass(frozen=True)
class Validator:
    task: Task
    labels: Labels
    ids: pa.Array
    max_unreadable: float

    def __call__(self, score: Score) -> ValidationResult | None:
        samples = self.labels.validation
        if self.task.kind == "retrieval":
            return self._retrieve(score)
        if (outputs := self._checked(score, samples)) is None:
            return None
        labels, task, target, readable = self.labels, self.task, self.labels.encoding.main, outputs.readable
        scores, truth = (
            in_units(target, to_scores(target, torch.from_numpy(outputs.values)).numpy()),
            labels.truth[samples],
        )
        scores[~readable] = target.means  # So that no row is missing.
        pools = None if labels.pools is None else labels.pools[readable]
        metrics = measure(task, target, truth[readable], scores[readable], pools)
        logits, learned = outputs.values[readable, : target.outputs], labels.targets[samples[readable], : target.width]
        metrics["loss"] = plain_loss(target, torch.from_numpy(logits), torch.from_numpy(learned))
        table = Predictions.of(target, self.ids.take(samples).to_pylist(), scores)
        judged = judge(task, target, truth, scores, readable, pools, metrics.get("threshold", 0.5))
        return ValidationResult(metrics, table, judged, finite=bool(np.isfinite(logits).all()), readable=readable)

    def _retrieve(self, score: Score) -> ValidationResult | None:
        """The training samples are the gallery."""
        labels, task = self.labels, self.task
        if (known := self._checked(score, labels.training)) is None:
            return None
        gallery = Gallery(known.values[known.readable], labels.strata[labels.training][known.readable])
        if not len(labels.validation):
            return ValidationResult({}, gallery=gallery, finite=bool(np.isfinite(gallery.features).all()))
        if (queries := self._checked(score, labels.validation)) is None:
            return None
        finite, readable = np.isfinite(queries.values).all() and np.isfinite(gallery.features).all(), queries.readable
        truth = labels.strata[labels.validation]
        truth = np.where(np.isin(truth, gallery.identities), truth, NEW)
        matches = match([np.nan_to_num(queries.values) * readable[:, None]], [gallery])
        usable = replace(matches, identities=matches.identities[readable], similarities=matches.similarities[readable])
        threshold = best_threshold(usable, truth[readable])
        matches = matches.with_new(threshold)
        precisions = matches.precisions(truth)
        metrics = {"map5": float(precisions[readable].mean()) if finite else math.nan, "threshold": threshold}
        ids = self.ids.take(labels.validation).to_pylist()
        table = Predictions(ids, matches.texts(labels.classes, task.new_label), RANKS, matches.similarities)
        actual = [task.new_label if each == NEW else labels.classes[each] for each in truth.tolist()]
        judged = Judged(actual, list(table.predictions), (1 - precisions) * (2 + matches.similarities[:, 0]) * readable)
        return ValidationResult(metrics, table, judged, gallery, bool(finite), readable)

    def _checked(self, score: Score, samples: np.ndarray) -> Scores | None:
        if (outputs := score(samples)) is not None:
            check_unreadable(int((~outputs.readable).sum()), len(samples), self.max_unreadable)
        return outputs
