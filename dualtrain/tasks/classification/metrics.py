"""The metrics of classification. To add one, write its function and give it a row in a table at the end of this file.

Each `..._in_draws` is its metric in all draws of the bootstrap at once, for which scikit-learn would take minutes. The
tests hold it to the metric's own function.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveInt

from dualtrain.evaluation.bootstrap import Draws
from dualtrain.evaluation.metric import LOSS, Metric
from dualtrain.tasks.classification.base import Classification
from dualtrain.tasks.classification.ranking import RANKING, Cut, mean_by_column, ranked_counts
from dualtrain.tasks.regression.metrics import OF_NUMBERS, kappa, pearson


def _mean_of_samples(values: Callable[[Classification, np.ndarray, np.ndarray], np.ndarray], **flags: Any) -> Metric:
    """`values` gives one for each sample, or for each sample and label."""
    return Metric(
        lambda task, y_true, scores: np.mean(values(task, y_true, scores)),
        lambda task, y_true, scores, draws: draws.means(values(task, y_true, scores).reshape(len(scores), -1)).mean(1),
        is_share=True,
        is_mean=True,
        **flags,
    )


def _are_right(task: Classification, y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
    if task.one_of_many:
        return y_true.argmax(1) == scores.argmax(1)
    truth, scores = task.each_against_the_rest(y_true, scores)
    return truth == (scores >= 0.5)


def _hits(y_true: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
    """[N, k]: which of the best classes is the true one. Ties go to the earlier class, as in the prediction."""
    return np.argsort(-scores, 1, kind="stable")[:, :k] == y_true.argmax(1)[:, None]


def _precisions_at_5(task: Classification, y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
    hits = _hits(y_true, scores, 5)
    return hits @ (1 / np.arange(1, hits.shape[1] + 1))


def _top_k(task: Classification, y_true: np.ndarray, scores: np.ndarray, k: PositiveInt = 5) -> float:
    return float(np.mean(_hits(y_true, scores, k).any(1)))


def _top_k_in_draws(
    task: Classification, y_true: np.ndarray, scores: np.ndarray, draws: Draws, k: int = 5
) -> np.ndarray:
    return draws.means(_hits(y_true, scores, k).sum(1, keepdims=True))[:, 0]


def best_f1(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """The best F1 of `scores >= threshold`, and that threshold: halfway to the next score below."""
    if not truth.any():
        return 0.0, 0.5
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order].astype(np.float64), -1.0)
    f1 = 2 * truth[order].cumsum() / (np.arange(1, len(order) + 1) + truth.sum())
    best = int(np.argmax(f1 * (ranked[:-1] > ranked[1:])))
    return float(f1[best]), float(ranked[best] + max(0, ranked[best + 1])) / 2


def _f1(task: Classification, y_true: np.ndarray, scores: np.ndarray) -> float:
    """For yes or no it is the best at any threshold. `ThresholdEvaluator` reports a cross-fitted one."""
    if not task.one_of_many:
        return best_f1(*map(np.ravel, task.each_against_the_rest(y_true, scores)))[0]
    from sklearn.metrics import f1_score

    return f1_score(y_true.argmax(1), scores.argmax(1), average="macro", zero_division=0)


def _f1_in_draws(task: Classification, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
    if task.one_of_many:
        real, y_pred, size = y_true.argmax(1), scores.argmax(1), scores.shape[1]
        right = draws.of_rows(real == y_pred).counts(real[real == y_pred], size)
        return np.nanmean(2 * right / (draws.counts(real, size) + draws.counts(y_pred, size)), 1)
    truth, scores = task.each_against_the_rest(y_true, scores)
    found, false = ranked_counts(truth.ravel(), scores.ravel(), draws.of_rows(np.indices(truth.shape)[0].ravel()))
    return (2 * found / np.maximum(found + false + found[:, -1:], 1)).max(1)


def _probabilistic_f1(task: Classification, y_true: np.ndarray, scores: np.ndarray) -> float:
    truth, scores = task.each_against_the_rest(y_true, scores)
    total = scores.sum() + truth.sum()
    return 2 * scores[truth].sum() / total if total else math.nan


def _probabilistic_f1_in_draws(
    task: Classification, y_true: np.ndarray, scores: np.ndarray, draws: Draws
) -> np.ndarray:
    truth, scores = task.each_against_the_rest(y_true, scores)
    right, total = draws.sums(np.column_stack([(scores * truth).sum(1), (scores + truth).sum(1)])).T
    return 2 * right / total


class _Counts(NamedTuple):
    """The confusion matrix of each class or label against the rest. In draws, each is [draws, classes]."""

    true_positives: np.ndarray
    positives: np.ndarray
    predicted: np.ndarray
    total: np.ndarray | int

    def has_positives(self) -> np.ndarray:
        return self.positives > 0

    def has_negatives(self) -> np.ndarray:
        return self.positives < self.total

    def has_both(self) -> np.ndarray:
        return self.has_positives() & self.has_negatives()

    def occurs(self) -> np.ndarray:
        """A class that is predicted counts even if no sample has it, or its false positives would cost nothing."""
        return self.positives + self.predicted > 0

    def recall(self) -> np.ndarray:
        return self.true_positives / self.positives

    def precision(self) -> np.ndarray:
        return self.true_positives / np.maximum(self.predicted, 1)

    def specificity(self) -> np.ndarray:
        return 1 - (self.predicted - self.true_positives) / (self.total - self.positives)

    def covariances(self) -> list[np.ndarray]:
        """Times the total squared: of the truth with the prediction, and of each with itself."""
        right, real, predicted, total = self
        return [right * total - real * predicted, real * (total - real), predicted * (total - predicted)]


_OfCounts = Callable[[_Counts], np.ndarray]


def _of_decisions(
    function: str, in_draws: _OfCounts, defined: _OfCounts, is_share: bool = True, **args: bool
) -> Metric:
    """The mean of a function of scikit-learn's over the classes or labels for which it is `defined`."""

    def decided(
        task: Classification, y_true: np.ndarray, scores: np.ndarray, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        truth, scores = task.each_against_the_rest(y_true, scores)
        return truth, task.each_against_the_rest(scores, scores)[0] if task.one_of_many else scores >= threshold

    def usable(task: Classification, counts: _Counts) -> np.ndarray:
        return defined(counts) & counts.occurs() if task.one_of_many else defined(counts)

    def value(task: Classification, y_true: np.ndarray, scores: np.ndarray, threshold: Cut = 0.5) -> float:
        truth, y_pred = decided(task, y_true, scores, threshold)
        counts = _Counts((truth & y_pred).sum(0), truth.sum(0), y_pred.sum(0), len(truth))
        return mean_by_column(function, truth, y_pred, usable(task, counts), **args)

    def values(
        task: Classification, y_true: np.ndarray, scores: np.ndarray, draws: Draws, threshold: float = 0.5
    ) -> np.ndarray:
        truth, y_pred = decided(task, y_true, scores, threshold)
        counts = _Counts(*map(draws.sums, (truth & y_pred, truth, y_pred, np.ones((len(truth), 1)))))
        return np.nanmean(np.where(usable(task, counts), in_draws(counts), np.nan), 1)

    return Metric(value, values, is_share=is_share)


def _multiclass_mcc(task: Classification, y_true: np.ndarray, scores: np.ndarray) -> float:
    from sklearn.metrics import matthews_corrcoef

    truth = y_true.argmax(1)
    return matthews_corrcoef(truth, scores.argmax(1)) if np.ptp(truth) else math.nan


_RECALL = _of_decisions("recall_score", _Counts.recall, _Counts.has_positives)
_MCC_OF_ALL_CLASSES = _of_decisions(
    "matthews_corrcoef", lambda n: pearson(*(each.sum(1, keepdims=True) for each in n.covariances())), _Counts.has_both
)
_SHARED = {
    "accuracy": _mean_of_samples(_are_right, over_cells=True),
    **RANKING,
    "f1": Metric(_f1, _f1_in_draws, is_share=True, over_cells=True),
    "recall": _RECALL,
    "precision": _of_decisions("precision_score", _Counts.precision, _Counts.occurs),
    "specificity": _of_decisions("recall_score", _Counts.specificity, _Counts.has_negatives, pos_label=False),
    "loss": LOSS,
}
MULTICLASS = _SHARED | {
    "balanced_accuracy": _RECALL,
    "mcc": Metric(_multiclass_mcc, _MCC_OF_ALL_CLASSES.bootstrapped),
    "kappa": kappa(lambda task, y_true, scores: (y_true.argmax(1), scores.argmax(1))),
    "map5": _mean_of_samples(_precisions_at_5),
    "top_k": Metric(_top_k, _top_k_in_draws, is_share=True, is_mean=True),
}
MULTILABEL = _SHARED | {
    "balanced_accuracy": _of_decisions(
        "balanced_accuracy_score", lambda n: (n.recall() + n.specificity()) / 2, _Counts.has_both
    ),
    "mcc": _of_decisions("matthews_corrcoef", lambda n: pearson(*n.covariances()), _Counts.has_both, is_share=False),
    "pf1": Metric(_probabilistic_f1, _probabilistic_f1_in_draws, is_share=True, over_cells=True),
}
BINARY = MULTILABEL | OF_NUMBERS
