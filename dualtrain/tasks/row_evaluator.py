"""`RowEvaluator`: the metrics of a task that declares its targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualtrain.arguments import args_of, name_of
from dualtrain.errors import UserError, shortened
from dualtrain.evaluation.bootstrap import Draws
from dualtrain.evaluation.evaluator import ResamplingEvaluator, SampleRows
from dualtrain.tasks.declared import Declared

_OfRows = Callable[[np.ndarray], np.ndarray]
"""A metric of some of the samples: one number, or one for each of them."""


@dataclass(frozen=True)
class RowEvaluator(ResamplingEvaluator):
    declared: Declared

    def value(self, label: str, scores: np.ndarray, thresholds: np.ndarray) -> float:
        values = self._metric_of(label, scores)(np.arange(len(scores)))
        return math.nan if np.isnan(values).all() else float(np.nanmean(values))

    def losses(self, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """By the first metric of each sample alone."""
        metric, of_rows = self.metric(self.metric_names[0]), self._metric_of(self.metric_names[0], scores)
        if not (values := of_rows(rows := np.arange(len(scores)))).ndim:
            values = np.array([of_rows(row) for row in rows[:, None]])
        known = values[~np.isnan(values)]
        if metric.lower_is_better:
            return np.nan_to_num(values - known.min(initial=0))
        return np.nan_to_num((1 if metric.is_share else known.max(initial=0)) - values)

    def sample_rows(self, tables: list[np.ndarray], best: int, thresholds: np.ndarray) -> SampleRows:
        found, losses = self.declared.scores.texts(tables[best]), self.losses(tables[best], thresholds)
        return SampleRows(self.declared.describe(self.cases.truth), found, losses, {})

    def in_draws(self, label: str, scores: np.ndarray, draws: Draws) -> np.ndarray:
        of_rows, rows = self._metric_of(label, scores), np.arange(len(scores))
        if (values := of_rows(rows)).ndim:
            return draws.means(values[:, None])[:, 0]
        drawn = (np.repeat(rows, weights[draws.blocks].astype(int)) for weights in draws.weights)
        return np.array([of_rows(each) if len(each) else math.nan for each in drawn])

    def _metric_of(self, label: str, scores: np.ndarray) -> _OfRows:
        name = self.reported.get(label, label)
        metric = self.metric(name)
        if (function := metric.function) is None:
            return lambda rows: scores[rows, 0]  # The loss, of a task without labels.
        given = [self.declared.split(self.cases.truth), self.declared.scores.split(scores)]
        if metric.per_sample:
            given = [metric.per_sample(self.task, *given, **args_of(name))]
            if not (isinstance(given[0], dict) and all(len(each) == len(scores) for each in given[0].values())):
                raise UserError(f"The metric {name_of(name)}: per_sample must return a dict of arrays [samples, ...].")
        args = {} if metric.per_sample else args_of(name)

        def of_rows(rows: np.ndarray) -> np.ndarray:
            some = [{key: np.asarray(array)[rows] for key, array in arrays.items()} for arrays in given]
            with np.errstate(invalid="ignore", divide="ignore"):
                return _checked(function(self.task, *some, **args), len(rows), name_of(name))

        return of_rows


def _checked(result: Any, samples: int, name: str) -> np.ndarray:
    try:
        values = None if result is None else np.asarray(result, float)
    except (TypeError, ValueError):
        values = None
    if values is None or values.shape not in ((), (samples,)):
        found = shortened(repr(result)) if values is None else f"the shape {list(values.shape)}"
        raise UserError(f"The metric {name} must return one number, or one for each sample, and returns {found}.")
    return values
