"""Each metric in all draws at once, from sums over blocks. scikit-learn would take minutes for as many.

The tests hold each of these to its namesake in definitions.py.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dualtrain.arguments import args_of, name_of
from dualtrain.data.targets import LabelSpace
from dualtrain.evaluation.bootstrap import Draws
from dualtrain.evaluation.definitions import (
    Defined,
    decided,
    grades,
    has_both,
    has_negatives,
    has_positives,
    occurs,
    precisions_at_5,
    within_top,
    yes_or_no,
)
from dualtrain.evaluation.metrics import one_metric
from dualtrain.evaluation.pieces import pieces

Resampled = Callable[..., np.ndarray]
"""Of the target, the scores of a perfect model, the model's, the draws, and the recipe's arguments."""
_MOST_EDGES = 128
"""With more positive samples, neighbours in rank count as tied. An interval needs only how a figure varies."""


def resampled(name: str, target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    """A metric's value in each draw. It is NaN in a draw that leaves it undefined."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        known = _RESAMPLED.get(name_of(name))
        metric = partial(known, **args_of(name)) if known else partial(_one_by_one, name)
        values = [metric(*each[:3], draws.of_rows(each.rows)) for each in pieces(name_of(name), target, y_true, scores)]
        return np.nanmean([np.full(len(draws.weights), np.nan), *values], 0)


def ranked_counts(truth: np.ndarray, scores: np.ndarray, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    """[draws, thresholds + 1], from 0: the positive and the negative rows above each threshold, as that falls."""
    if len(edges := np.unique(scores[truth])) > _MOST_EDGES:
        edges = np.unique(np.quantile(scores[truth], np.linspace(0, 1, _MOST_EDGES), method="nearest"))
    above = edges.searchsorted(scores)
    bins = 2 * (len(edges) - above) - (np.append(edges, np.inf)[above] == scores) + 1
    size = 2 * len(edges) + 2
    counts = draws.counts(bins + size * truth, 2 * size).reshape(-1, 2, size).cumsum(2)
    return counts[:, 1], counts[:, 0]


def _one_by_one(name: str, target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    """A plugin's, or Spearman's."""

    def of(weights: np.ndarray) -> float:
        rows = np.repeat(np.arange(len(scores)), weights[draws.blocks].astype(int))
        try:
            return one_metric(name, target, y_true[rows], scores[rows])
        except (ValueError, ZeroDivisionError):  # As scikit-learn raises for a draw that lacks a class.
            return np.nan

    return np.array([of(weights) for weights in draws.weights])


def _by_column(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Resampled:
    def metric(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
        values = [np.full(len(draws.weights), np.nan)]
        for truth, column in zip(*(part.T for part in yes_or_no(target, y_true, scores)), strict=True):
            found, false = ranked_counts(truth, column, draws)
            values.append(np.where(found[:, -1] * false[:, -1] > 0, function(found, false), np.nan))
        return np.nanmean(values, 0)

    return metric


def _area(found: np.ndarray, false: np.ndarray) -> np.ndarray:
    twice = (np.diff(false) * (found[:, 1:] + found[:, :-1])).sum(1, np.float64)
    return twice / 2 / found[:, -1] / false[:, -1]


def _partial_auc(
    target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws, max_fpr: float = 0.2
) -> np.ndarray:
    def area(found: np.ndarray, false: np.ndarray) -> np.ndarray:
        x, y = false / false[:, -1:], found / found[:, -1:]
        widths = np.diff(np.minimum(x, max_fpr))
        under = (widths * (y[:, :-1] + np.diff(y) * widths / np.maximum(np.diff(x), 1e-30) / 2)).sum(1, np.float64)
        return (1 + (under - max_fpr**2 / 2) / (max_fpr - max_fpr**2 / 2)) / 2

    return _by_column(area)(target, y_true, scores, draws)


class _Counts(NamedTuple):
    """[draws, classes or labels]"""

    right: np.ndarray
    real: np.ndarray
    y_pred: np.ndarray
    total: np.ndarray

    @property
    def specificity(self) -> np.ndarray:
        return 1 - (self.y_pred - self.right) / (self.total - self.real)

    @property
    def covariances(self) -> list[np.ndarray]:
        """Times the total squared: of the truth with the prediction, and of each with itself."""
        right, real, y_pred, total = self
        return [right * total - real * y_pred, real * (total - real), y_pred * (total - y_pred)]


def _of_decisions(
    of_columns: Callable[[_Counts], np.ndarray],
    defined: Defined = has_both,
    of_classes: Callable[[_Counts], np.ndarray] | None = None,
) -> Resampled:
    def metric(
        target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws, threshold: float = 0.5
    ) -> np.ndarray:
        truth, y_pred = decided(target, y_true, scores, threshold)
        counts = _Counts(*map(draws.sums, (truth & y_pred, truth, y_pred, np.ones((len(truth), 1)))))
        values = (of_classes if of_classes and target.kind == "multiclass" else of_columns)(counts)
        usable = defined(*counts[1:]) & (occurs(*counts[1:]) | (target.kind != "multiclass"))
        return np.nanmean(np.where(usable, values, np.nan), 1)

    return metric


_recall = _of_decisions(lambda n: n.right / n.real, has_positives)


def _balanced_accuracy(
    target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws, threshold: float = 0.5
) -> np.ndarray:
    metric = _recall if target.kind == "multiclass" else _of_decisions(lambda n: (n.right / n.real + n.specificity) / 2)
    return metric(target, y_true, scores, draws, threshold)


def _pearson(together: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return together / np.sqrt(np.maximum(one * other, 1e-300))


def _correlation(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    x, y = ((each - each.mean(0)) / each.std(0) for each in (y_true, scores))
    both, xx, yy, x, y = map(draws.means, (x * y, x**2, y**2, x, y))
    return np.nanmean(
        np.where(np.minimum(xx - x**2, yy - y**2) > 1e-9, _pearson(both - x * y, xx - x**2, yy - y**2), np.nan), 1
    )


def _top_k(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws, k: int = 5) -> np.ndarray:
    return draws.means(within_top(y_true, scores, k)[:, None])[:, 0]


def _average_precision(found: np.ndarray, false: np.ndarray) -> np.ndarray:
    return (np.diff(found) * (found / np.maximum(found + false, 1))[:, 1:]).sum(1, np.float64) / found[:, -1]


def _accuracy(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    if target.kind == "multiclass":
        return draws.means((y_true.argmax(1) == scores.argmax(1))[:, None])[:, 0]
    truth, scores = yes_or_no(target, y_true, scores)
    return draws.means(truth == (scores >= 0.5)).mean(1)


def _f1(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    if target.kind == "multiclass":
        real, y_pred, size = y_true.argmax(1), scores.argmax(1), scores.shape[1]
        right = draws.of_rows(real == y_pred).counts(real[real == y_pred], size)
        return np.nanmean(2 * right / (draws.counts(real, size) + draws.counts(y_pred, size)), 1)
    truth, scores = yes_or_no(target, y_true, scores)
    found, false = ranked_counts(truth.ravel(), scores.ravel(), draws.of_rows(np.indices(truth.shape)[0].ravel()))
    return (2 * found / np.maximum(found + false + found[:, -1:], 1)).max(1)


def _probabilistic_f1(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    truth, scores = yes_or_no(target, y_true, scores)
    right, total = draws.sums(np.column_stack([(scores * truth).sum(1), (scores + truth).sum(1)])).T
    return 2 * right / total


def _kappa(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    real, y_pred = grades(target, y_true, scores)
    real, y_pred = real - real.mean(), y_pred - real.mean()
    errors, squares, one, other = draws.means(
        np.column_stack([(real - y_pred) ** 2, real**2 + y_pred**2, real, y_pred])
    ).T
    return 1 - errors / (squares - 2 * one * other)


_RESAMPLED: dict[str, Resampled] = {
    "accuracy": _accuracy,
    "roc_auc": _by_column(_area),
    "average_precision": _by_column(_average_precision),
    "f1": _f1,
    "pf1": _probabilistic_f1,
    "kappa": _kappa,
    "rmse": lambda _, y_true, scores, draws: np.sqrt(draws.means((y_true - scores) ** 2)).mean(1),
    "map5": lambda _, y_true, scores, draws: draws.means(precisions_at_5(y_true, scores)[:, None])[:, 0],
    "balanced_accuracy": _balanced_accuracy,
    "recall": _recall,
    "precision": _of_decisions(lambda n: n.right / np.maximum(n.y_pred, 1), occurs),
    "specificity": _of_decisions(lambda n: n.specificity, has_negatives),
    "mcc": _of_decisions(
        lambda n: _pearson(*n.covariances),
        of_classes=lambda n: _pearson(*(each.sum(1, keepdims=True) for each in n.covariances)),
    ),
    "partial_auc": _partial_auc,
    "top_k": _top_k,
    "mae": lambda _, y_true, scores, draws: draws.means(np.abs(y_true - scores)).mean(1),
    "correlation": _correlation,
}
