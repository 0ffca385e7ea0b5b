"""The metrics of numbers. Each comes with its quick form for the bootstrap, which the tests hold to the first."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dualtrain.evaluation.bootstrap import Draws
from dualtrain.evaluation.metric import Metric


def _rmse(task: object, y_true: np.ndarray, scores: np.ndarray) -> float:
    return np.sqrt(np.mean((y_true - scores) ** 2, 0)).mean()


def _rmse_in_draws(task: object, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    return np.sqrt(draws.means((y_true - scores) ** 2)).mean(1)


def _mae(task: object, y_true: np.ndarray, scores: np.ndarray) -> float:
    from sklearn.metrics import mean_absolute_error

    return mean_absolute_error(y_true, scores)


def _mae_in_draws(task: object, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    return draws.means(np.abs(y_true - scores)).mean(1)


def _correlation(function: str, task: object, y_true: np.ndarray, scores: np.ndarray) -> float:
    from scipy import stats

    usable = np.flatnonzero((np.ptp(y_true, 0) > 0) & (np.ptp(scores, 0) > 0))
    values = [getattr(stats, function)(y_true[:, column], scores[:, column]).statistic for column in usable]
    return float(np.mean(values)) if values else math.nan


def pearson(covariance: np.ndarray, variance: np.ndarray, other_variance: np.ndarray) -> np.ndarray:
    return covariance / np.sqrt(np.maximum(variance * other_variance, 1e-300))


def _correlation_in_draws(task: object, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    x, y = ((each - each.mean(0)) / each.std(0) for each in (y_true, scores))
    both, xx, yy, x, y = map(draws.means, (x * y, x**2, y**2, x, y))
    return np.nanmean(
        np.where(np.minimum(xx - x**2, yy - y**2) > 1e-9, pearson(both - x * y, xx - x**2, yy - y**2), np.nan), 1
    )


def kappa(grades: Callable[[Any, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]) -> Metric:
    """Cohen's kappa with quadratic weights. `grades` gives each sample's true and predicted grade."""

    def value(task: object, y_true: np.ndarray, scores: np.ndarray) -> float:
        real, predicted = grades(task, y_true, scores)
        by_chance = real.var() + predicted.var() + (real.mean() - predicted.mean()) ** 2
        return 1 - np.mean((real - predicted) ** 2) / by_chance if by_chance else math.nan

    def in_draws(task: object, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
        real, predicted = grades(task, y_true, scores)
        real, predicted = real - real.mean(), predicted - real.mean()
        terms = np.column_stack([(real - predicted) ** 2, real**2 + predicted**2, real, predicted])
        errors, squares, one, other = draws.means(terms).T
        return 1 - errors / (squares - 2 * one * other)

    return Metric(value, in_draws)


OF_NUMBERS = {
    "rmse": Metric(_rmse, _rmse_in_draws, lower_is_better=True),
    "mae": Metric(_mae, _mae_in_draws, lower_is_better=True),
    "correlation": Metric(partial(_correlation, "pearsonr"), _correlation_in_draws),
    "spearman": Metric(partial(_correlation, "spearmanr")),
}
