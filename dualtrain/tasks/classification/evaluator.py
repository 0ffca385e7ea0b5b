"""What evaluating probabilities adds: the confusion matrix, curves, temperature scaling and tuned thresholds."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dualtrain.evaluation.evaluator import ErrorAnalysis
from dualtrain.evaluation.metric import Metric
from dualtrain.tasks.classification.base import Classification
from dualtrain.tasks.classification.curves import curves
from dualtrain.tasks.classification.metrics import best_f1
from dualtrain.tasks.vector import VectorEvaluator

_CONFUSED_CLASSES, _MOST_RANKED_LABELS, _HIGHEST_TEMPERATURE = 20, 100, 20.0


@dataclass(frozen=True)
class ClassEvaluator(VectorEvaluator):
    task: Classification

    def analyse(self, scores: np.ndarray, held_out: np.ndarray) -> ErrorAnalysis:
        y_true, pooled = self.compared(held_out)
        one_class_each = not (self.task.independent_outputs or self.task.subtasks)
        confusion = self._confusion(held_out, y_true, pooled) if one_class_each else None
        return replace(super().analyse(scores, held_out), confusion=confusion, curves=curves(self.task, y_true, pooled))

    def witnesses(self, metric: Metric) -> int:
        """For most metrics, only the groups of the rarest class could have shown a mistake."""
        if metric.is_mean:
            return super().witnesses(metric)
        truth = self.task.each_against_the_rest(self.y_true, self.y_true)[0]
        known = ~np.isnan(self.y_true[:, -truth.shape[1] :])
        sides = np.hstack([truth & known, ~truth & known]).T
        return min((len(set(self.cases.units[column])) for column in sides if column.any()), default=1)

    def fit_temperature(self, scores: np.ndarray, rows: np.ndarray) -> float:
        """The truth is smoothed by one sample's worth, or flawless scores would ask for a temperature of 0."""
        from scipy.optimize import brentq

        task, y_true = self.task, self.y_true[rows]
        logits, share = task.logits_of(scores[rows]).astype(np.float32), 1 / (len(y_true) + 1)
        logits[np.isnan(y_true)] = 0  # So a blank label adds nothing to either sum.
        truth = np.nan_to_num(y_true) * (1 - share) + share * task.even_chances
        wanted, limit = (truth * logits).sum(dtype=np.float64), float(np.log(_HIGHEST_TEMPERATURE))

        def slope(log_temperature: float) -> float:
            chances = task.probabilities_of(logits * np.float32(np.exp(-log_temperature)))
            return float((chances * logits).sum(dtype=np.float64) - wanted)

        coldest, hottest = slope(-limit), slope(limit)
        if coldest * hottest < 0:
            return float(np.exp(brentq(slope, -limit, limit, xtol=2e-3)))
        return _HIGHEST_TEMPERATURE if hottest > 0 else 1 / _HIGHEST_TEMPERATURE if coldest < 0 else 1.0

    def _confusion(self, scores: np.ndarray, y_true: np.ndarray, pooled: np.ndarray) -> dict[str, Any]:
        task, known = self.task, ~np.isnan(y_true).any(1)
        thresholds = self.held_out_thresholds(scores)[self.firsts][known]
        pairs = Counter(zip(task.decide(y_true[known]), task.decide(pooled[known], thresholds), strict=True))
        blame = Counter(name for pair in pairs.elements() if pair[0] != pair[1] for name in pair)
        most = set(sorted(task.names, key=lambda name: -blame[name])[:_CONFUSED_CLASSES])
        shown = [name for name in task.names if name in most]
        return {
            "classes": shown,
            "counts": [[pairs[real, y_pred] for y_pred in shown] for real in shown],
            "all_classes": len(task.names),
            "cross_fitted": self.needs_thresholds,
            "pool_by": self.settings.pool_by,
        }


@dataclass(frozen=True)
class ThresholdEvaluator(ClassEvaluator):
    """For yes or no. The threshold is tuned for F1."""

    @property
    def needs_thresholds(self) -> bool:
        return "f1" in self.metric_names

    def threshold(self, scores: np.ndarray, without: int | None = None) -> float:
        if not (rows := self.cases.cross_folds != without).any():
            return 0.5
        y_true, scores = (each[rows[self.firsts]] for each in self.compared(scores))
        known = ~np.isnan(y_true[:, -self.task.outputs :])
        return best_f1(*(each[known] for each in self.task.each_against_the_rest(y_true, scores)))[1]

    def arguments(self, name: str, scores: np.ndarray, thresholds: np.ndarray) -> tuple[Metric, np.ndarray, np.ndarray]:
        """F1 is computed from decisions at the `thresholds`. Of those, the probabilistic F1 is F1."""
        metric, y_true, scores = super().arguments(name, scores, thresholds)
        if name == "f1":
            return self.task.metrics["pf1"], y_true, (scores >= thresholds[self.firsts, None]).astype(np.float64)
        return metric, y_true, scores

    def analyse(self, scores: np.ndarray, held_out: np.ndarray) -> ErrorAnalysis:
        """At tuned thresholds, whichever metrics the recipe names."""
        tuning = replace(self, settings=self.settings.model_copy(update={"metrics": ["f1"]}))
        return ClassEvaluator.analyse(tuning, scores, held_out)

    @property
    def ranked_columns(self) -> int:
        return self.task.outputs if self.task.outputs <= _MOST_RANKED_LABELS else 0
