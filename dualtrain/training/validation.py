"""One validation: the held-out samples' scores, metrics and predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from dualtrain.evaluation.metrics import measure
from dualtrain.evaluation.retrieval import NEW, RANKS, Gallery, best_threshold, match
from dualtrain.evaluation.scores import as_scores, decide, describe, to_scores
from dualtrain.evaluation.scoring import Scores
from dualtrain.models.losses import plain_loss
from dualtrain.runs.predictions import Predictions
from dualtrain.training.job import Job
from dualtrain.training.monitor import check_unreadable

Score = Callable[[np.ndarray], Scores | None]
"""The outputs for these samples, or None if the run was asked to stop."""


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, float]
    predictions: Predictions | None = None
    truth: list[str] | None = None
    errors: np.ndarray | None = None
    """How wrong each prediction is, from 0."""
    gallery: Gallery | None = None


def validate(job: Job, score: Score) -> Validation | None:
    samples = job.labels.validation
    if job.recipe.task.kind == "retrieval":
        return _retrieve(job, score)
    if (outputs := _checked(job, score, samples)) is None:
        return None
    labels, task, target, readable = job.labels, job.recipe.task, job.labels.encoding.main, outputs.readable
    scores, truth = to_scores(target, torch.from_numpy(outputs.values)).numpy(), labels.truth[samples]
    scores[~readable] = target.means  # So that no row is missing.
    pools = None if labels.pools is None else labels.pools[readable]
    metrics = measure(task, target, truth[readable], scores[readable], pools)
    logits, learned = outputs.values[readable, : target.outputs], labels.targets[samples[readable], : target.width]
    metrics["loss"] = plain_loss(target, torch.from_numpy(logits), torch.from_numpy(learned))
    decided, actual = decide(target, scores, separator=task.separator), describe(target, truth, task.separator)
    errors = np.abs(scores - as_scores(target, truth)).sum(1) * np.not_equal(decided, actual) * readable
    ids = job.dataset.ids.take(samples).to_pylist()
    return Validation(metrics, Predictions(ids, decided, target.names, scores), actual, errors)


def _retrieve(job: Job, score: Score) -> Validation | None:
    """The training samples are the gallery."""
    labels, task = job.labels, job.recipe.task
    if (known := _checked(job, score, labels.training)) is None:
        return None
    gallery = Gallery(known.values[known.readable], labels.strata[labels.training][known.readable])
    if not len(labels.validation):
        return Validation({}, gallery=gallery)
    if (queries := _checked(job, score, labels.validation)) is None:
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
    ids = job.dataset.ids.take(labels.validation).to_pylist()
    table = Predictions(ids, matches.texts(labels.classes, task.new_label), RANKS, matches.similarities)
    actual = [task.new_label if each == NEW else labels.classes[each] for each in truth.tolist()]
    return Validation(metrics, table, actual, (1 - precisions) * (2 + matches.similarities[:, 0]) * readable, gallery)


def _checked(job: Job, score: Score, samples: np.ndarray) -> Scores | None:
    if (outputs := score(samples)) is not None:
        check_unreadable(int((~outputs.readable).sum()), len(samples), job.recipe.data.max_unreadable)
    return outputs
