"""The metrics of how well scores rank the samples, whatever the threshold: ROC AUC and average precision."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from dualtrain.evaluation.bootstrap import Draws
from dualtrain.evaluation.metric import Metric
from dualtrain.tasks.classification.base import Classification

Cut = Annotated[float, Field(gt=0, le=1)]
_MOST_EDGES = 128
"""With more positive samples, neighbours in rank count as tied. An interval needs only how a figure varies."""


def mean_by_column(
    function: str, truth: np.ndarray, scores: np.ndarray, usable: np.ndarray | None = None, **args: float | bool
) -> float:
    """The mean of a function of scikit-learn's over the `usable` classes or labels.

    By default, those are the ones that have both positive and negative samples.
    """
    from sklearn import metrics

    columns = np.flatnonzero(truth.any(0) & ~truth.all(0) if usable is None else usable)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # That a class is never predicted, which counts as 0.
        values = [getattr(metrics, function)(truth[:, column], scores[:, column], **args) for column in columns]
    return float(np.mean(values)) if values else math.nan


def ranked_counts(truth: np.ndarray, scores: np.ndarray, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    """[draws, thresholds + 1], from 0: the true and the false positives at each threshold, as that falls."""
    if len(edges := np.unique(scores[truth])) > _MOST_EDGES:
        edges = np.unique(np.quantile(scores[truth], np.linspace(0, 1, _MOST_EDGES), method="nearest"))
    above = edges.searchsorted(scores)
    bins = 2 * (len(edges) - above) - (np.append(edges, np.inf)[above] == scores) + 1
    size = 2 * len(edges) + 2
    counts = draws.counts(bins + size * truth, 2 * size).reshape(-1, 2, size).cumsum(2)
    return counts[:, 1], counts[:, 0]


def _by_scikit_learn(function: str, task: Classification, y_true: np.ndarray, scores: np.ndarray) -> float:
    return mean_by_column(function, *task.each_against_the_rest(y_true, scores))


def _in_draws(
    of_counts: Callable[[np.ndarray, np.ndarray], np.ndarray],
    task: Classification,
    y_true: np.ndarray,
    scores: np.ndarray,
    draws: Draws,
) -> np.ndarray:
    values = [np.full(len(draws.weights), np.nan)]
    for truth, column in zip(*(each.T for each in task.each_against_the_rest(y_true, scores)), strict=True):
        found, false = ranked_counts(truth, column, draws)
        values.append(np.where(found[:, -1] * false[:, -1] > 0, of_counts(found, false), np.nan))
    return np.nanmean(values, 0)


def _area(found: np.ndarray, false: np.ndarray) -> np.ndarray:
    twice = (np.diff(false) * (found[:, 1:] + found[:, :-1])).sum(1, np.float64)
    return twice / 2 / found[:, -1] / false[:, -1]


def _average_precision(found: np.ndarray, false: np.ndarray) -> np.ndarray:
    return (np.diff(found) * (found / np.maximum(found + false, 1))[:, 1:]).sum(1, np.float64) / found[:, -1]


def _partial_auc(task: Classification, y_true: np.ndarray, scores: np.ndarray, max_fpr: Cut = 0.2) -> float:
    return mean_by_column("roc_auc_score", *task.each_against_the_rest(y_true, scores), max_fpr=max_fpr)


def _partial_auc_in_draws(
    task: Classification, y_true: np.ndarray, scores: np.ndarray, draws: Draws, max_fpr: float = 0.2
) -> np.ndarray:
    def area(found: np.ndarray, false: np.ndarray) -> np.ndarray:
        x, y = false / false[:, -1:], found / found[:, -1:]
        widths = np.diff(np.minimum(x, max_fpr))
        under = (widths * (y[:, :-1] + np.diff(y) * widths / np.maximum(np.diff(x), 1e-30) / 2)).sum(1, np.float64)
        return (1 + (under - max_fpr**2 / 2) / (max_fpr - max_fpr**2 / 2)) / 2

    return _in_draws(area, task, y_true, scores, draws)


RANKING = {
    "roc_auc": Metric(partial(_by_scikit_learn, "roc_auc_score"), partial(_in_draws, _area), is_share=True),
    "average_precision": Metric(
        partial(_by_scikit_learn, "average_precision_score"), partial(_in_draws, _average_precision), is_share=True
    ),
    "partial_auc": Metric(_partial_auc, _partial_auc_in_draws, is_share=True),
}
