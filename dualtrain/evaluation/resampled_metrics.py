"""Each metric in all draws at once, from sums over blocks. scikit-learn would take minutes for as many.

The tests hold each of these to its namesake in metrics.py.
"""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from dualtrain.data.targets import LabelSpace
from dualtrain.evaluation.metrics import grades, one_metric, precisions_at_5, yes_or_no
from dualtrain.evaluation.resampling import Draws

Resampled = Callable[[LabelSpace, np.ndarray, np.ndarray, Draws], np.ndarray]
_MOST_EDGES = 128
"""With more positive samples, neighbours in rank count as tied. An interval needs only how a figure varies."""


def resampled(name: str, target: LabelSpace, perfect: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    """NaN in a draw that leaves it undefined."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _RESAMPLED.get(name, partial(_one_by_one, name))(target, perfect, scores, draws).astype(np.float64)


def ranked_counts(truth: np.ndarray, scores: np.ndarray, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    """[draws, thresholds + 1], from 0: the positive and the negative rows above each threshold, as that falls."""
    if len(edges := np.unique(scores[truth])) > _MOST_EDGES:
        edges = np.unique(np.quantile(scores[truth], np.linspace(0, 1, _MOST_EDGES), method="nearest"))
    above = edges.searchsorted(scores)
    bins = 2 * (len(edges) - above) - (np.append(edges, np.inf)[above] == scores) + 1
    size = 2 * len(edges) + 2
    counts = draws.counts(bins + size * truth, 2 * size).reshape(-1, 2, size).cumsum(2)
    return counts[:, 1], counts[:, 0]


def _one_by_one(name: str, target: LabelSpace, perfect: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    """A plugin's."""

    def of(weights: np.ndarray) -> float:
        rows = np.repeat(np.arange(len(scores)), weights[draws.blocks].astype(int))
        try:
            return one_metric(name, target, perfect[rows], scores[rows])
        except (ValueError, ZeroDivisionError):  # As scikit-learn raises for a draw that lacks a class.
            return np.nan

    return np.array([of(weights) for weights in draws.weights])


def _by_column(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Resampled:
    def metric(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
        values = [np.full(len(draws.weights), np.nan)]
        for truth, column in zip(*(part.T for part in yes_or_no(target, perfect, scores)), strict=True):
            found, false = ranked_counts(truth, column, draws)
            values.append(np.where(found[:, -1] * false[:, -1] > 0, function(found, false), np.nan))
        return np.nanmean(values, 0)

    return metric


def _area(found: np.ndarray, false: np.ndarray) -> np.ndarray:
    twice = (np.diff(false) * (found[:, 1:] + found[:, :-1])).sum(1, np.float64)
    return twice / 2 / found[:, -1] / false[:, -1]


def _average_precision(found: np.ndarray, false: np.ndarray) -> np.ndarray:
    return (np.diff(found) * (found / np.maximum(found + false, 1))[:, 1:]).sum(1, np.float64) / found[:, -1]


def _accuracy(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    if target.kind == "multiclass":
        return draws.means((perfect.argmax(1) == scores.argmax(1))[:, None])[:, 0]
    truth, scores = yes_or_no(target, perfect, scores)
    return draws.means(truth == (scores >= 0.5)).mean(1)


def _f1(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    if target.kind == "multiclass":
        real, said, size = perfect.argmax(1), scores.argmax(1), scores.shape[1]
        right = draws.of_rows(real == said).counts(real[real == said], size)
        return np.nanmean(2 * right / (draws.counts(real, size) + draws.counts(said, size)), 1)
    truth, scores = yes_or_no(target, perfect, scores)
    found, false = ranked_counts(truth.ravel(), scores.ravel(), draws.of_rows(np.indices(truth.shape)[0].ravel()))
    return (2 * found / np.maximum(found + false + found[:, -1:], 1)).max(1)


def _probabilistic_f1(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    truth, scores = yes_or_no(target, perfect, scores)
    right, total = draws.sums(np.column_stack([(scores * truth).sum(1), (scores + truth).sum(1)])).T
    return np.nan_to_num(2 * right / total)


def _kappa(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    real, said = grades(target, perfect, scores)
    real, said = real - real.mean(), said - real.mean()
    errors, squares, one, other = draws.means(np.column_stack([(real - said) ** 2, real**2 + said**2, real, said])).T
    return 1 - errors / (squares - 2 * one * other)


_RESAMPLED: dict[str, Resampled] = {
    "accuracy": _accuracy,
    "roc_auc": _by_column(_area),
    "average_precision": _by_column(_average_precision),
    "f1": _f1,
    "pf1": _probabilistic_f1,
    "kappa": _kappa,
    "rmse": lambda _, perfect, scores, draws: np.sqrt(draws.means((perfect - scores) ** 2)).mean(1),
    "map5": lambda _, perfect, scores, draws: draws.means(precisions_at_5(perfect, scores)[:, None])[:, 0],
}
