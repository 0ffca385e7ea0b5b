"""What each built-in metric is, on samples that all have their labels."""

import math
import warnings
from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from dualtrain.data.targets import LabelSpace

Metric = Callable[..., float]
"""Of the target, the scores of a perfect model, the model's, and the recipe's arguments."""
Defined = Callable[[np.ndarray, np.ndarray, np.ndarray | int], np.ndarray]
"""Which classes or labels a metric is defined for."""
Cut = Annotated[float, Field(gt=0, le=1)]


def best_f1(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """The best F1 of `scores >= threshold`, and that threshold: halfway to the next score below."""
    if not truth.any():
        return 0.0, 0.5
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order].astype(np.float64), -1.0)
    f1 = 2 * truth[order].cumsum() / (np.arange(1, len(order) + 1) + truth.sum())
    best = int(np.argmax(f1 * (ranked[:-1] > ranked[1:])))
    return float(f1[best]), float(ranked[best] + max(0, ranked[best + 1])) / 2


def yes_or_no(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if target.kind == "multiclass":
        return y_true.argmax(1)[:, None] == np.arange(y_true.shape[1]), scores
    first = int(target.kind == "binary")
    return y_true[:, first:] >= 0.5, scores[:, first:]


def _accuracy(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    if target.kind == "multiclass":
        return np.mean(y_true.argmax(1) == scores.argmax(1))
    truth, scores = yes_or_no(target, y_true, scores)
    return np.mean(truth == (scores >= 0.5))


def has_both(positives: np.ndarray, predicted: np.ndarray, total: np.ndarray | int) -> np.ndarray:
    """The classes or labels with both positive and negative samples. The arguments are counts, as in those below."""
    return (positives > 0) & (positives < total)


def has_positives(positives: np.ndarray, predicted: np.ndarray, total: np.ndarray | int) -> np.ndarray:
    return positives > 0


def has_negatives(positives: np.ndarray, predicted: np.ndarray, total: np.ndarray | int) -> np.ndarray:
    return positives < total


def occurs(positives: np.ndarray, predicted: np.ndarray, total: np.ndarray | int) -> np.ndarray:
    """A class that is predicted counts even if no sample has it, or its false positives would cost nothing."""
    return positives + predicted > 0


def _mean_by_column(
    function: str, truth: np.ndarray, scores: np.ndarray, usable: np.ndarray | None = None, **args: float | bool
) -> float:
    """Over the `usable` classes or labels: by default, those that have both positive and negative samples."""
    from sklearn import metrics

    columns = np.flatnonzero(truth.any(0) & ~truth.all(0) if usable is None else usable)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # That a class is never predicted, which counts as 0.
        values = [getattr(metrics, function)(truth[:, column], scores[:, column], **args) for column in columns]
    return float(np.mean(values)) if values else math.nan


def _by_column(function: str) -> Metric:
    return lambda target, y_true, scores: _mean_by_column(function, *yes_or_no(target, y_true, scores))


def _partial_auc(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, max_fpr: Cut = 0.2) -> float:
    return _mean_by_column("roc_auc_score", *yes_or_no(target, y_true, scores), max_fpr=max_fpr)


def decided(
    target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Yes or no for each class or label: the truth, and the prediction."""
    truth, scores = yes_or_no(target, y_true, scores)
    return truth, yes_or_no(target, scores, scores)[0] if target.kind == "multiclass" else scores >= threshold


def _of_decisions(function: str, defined: Defined = has_both, of_classes: str | None = None, **args: bool) -> Metric:
    """`of_classes` is scikit-learn's function for several classes at once, where that is not their mean."""

    def metric(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, threshold: Cut = 0.5) -> float:
        if target.kind != "multiclass" or of_classes is None:
            truth, y_pred = decided(target, y_true, scores, threshold)
            counts = truth.sum(0), y_pred.sum(0), len(truth)
            usable = defined(*counts) & (occurs(*counts) | (target.kind != "multiclass"))
            return _mean_by_column(function, truth, y_pred, usable, **args)
        from sklearn import metrics

        truth = y_true.argmax(1)
        return getattr(metrics, of_classes)(truth, scores.argmax(1)) if np.ptp(truth) else math.nan

    return metric


_recall = _of_decisions("recall_score", has_positives)


def _balanced_accuracy(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, threshold: Cut = 0.5) -> float:
    metric = _recall if target.kind == "multiclass" else _of_decisions("balanced_accuracy_score")
    return metric(target, y_true, scores, threshold)


def within_top(y_true: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
    """Ties go to the earlier class, as in the prediction."""
    return (np.argsort(-scores, 1, kind="stable")[:, :k] == y_true.argmax(1)[:, None]).any(1)


def _top_k(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray, k: PositiveInt = 5) -> float:
    return float(np.mean(within_top(y_true, scores, k)))


def _mae(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    from sklearn.metrics import mean_absolute_error

    return mean_absolute_error(y_true, scores)


def _correlation(function: str) -> Metric:
    def metric(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
        from scipy import stats

        usable = np.flatnonzero((np.ptp(y_true, 0) > 0) & (np.ptp(scores, 0) > 0))
        values = [getattr(stats, function)(y_true[:, column], scores[:, column]).statistic for column in usable]
        return float(np.mean(values)) if values else math.nan

    return metric


def _f1(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    """For yes or no it is the best at any threshold. `Evaluator` reports a cross-fitted one."""
    if target.kind != "multiclass":
        return best_f1(*map(np.ravel, yes_or_no(target, y_true, scores)))[0]
    from sklearn.metrics import f1_score

    return f1_score(y_true.argmax(1), scores.argmax(1), average="macro", zero_division=0)


def _probabilistic_f1(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    truth, scores = yes_or_no(target, y_true, scores)
    total = scores.sum() + truth.sum()
    return 2 * scores[truth].sum() / total if total else math.nan


def grades(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted ones. Classes count by their order, and regression values are rounded.

    Those are clipped to the grades of the run's data. The grades of the rows at hand would tell the model their truth.
    """
    if target.kind != "regression":
        return y_true.argmax(1), scores.argmax(1)
    lowest, highest = target.ranges[0] if target.ranges else (-np.inf, np.inf)
    return y_true[:, 0].round(), scores[:, 0].clip(lowest, highest).round()


def _kappa(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    """With quadratic weights."""
    truth, predicted = grades(target, y_true, scores)
    by_chance = truth.var() + predicted.var() + (truth.mean() - predicted.mean()) ** 2
    return 1 - np.mean((truth - predicted) ** 2) / by_chance if by_chance else math.nan


def _rmse(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    return np.sqrt(np.mean((y_true - scores) ** 2, 0)).mean()


def precisions_at_5(y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
    hits = np.argsort(-scores, 1, kind="stable")[:, :5] == y_true.argmax(1)[:, None]
    return hits @ (1 / np.arange(1, hits.shape[1] + 1))


def _map5(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    return np.mean(precisions_at_5(y_true, scores))


YES_OR_NO = ("binary", "multilabel")
_CLASSIFYING = ("multiclass", "binary", "multilabel")
_NUMBERS = ("binary", "regression")
METRICS: dict[str, tuple[Metric, tuple[str, ...]]] = {
    "accuracy": (_accuracy, _CLASSIFYING),
    "roc_auc": (_by_column("roc_auc_score"), _CLASSIFYING),
    "average_precision": (_by_column("average_precision_score"), _CLASSIFYING),
    "f1": (_f1, _CLASSIFYING),
    "pf1": (_probabilistic_f1, ("binary", "multilabel")),
    "kappa": (_kappa, ("multiclass", "regression")),
    "rmse": (_rmse, _NUMBERS),
    "map5": (_map5, ("multiclass", "retrieval")),
    "balanced_accuracy": (_balanced_accuracy, _CLASSIFYING),
    "recall": (_recall, _CLASSIFYING),
    "precision": (_of_decisions("precision_score", occurs), _CLASSIFYING),
    "specificity": (_of_decisions("recall_score", has_negatives, pos_label=False), _CLASSIFYING),
    "mcc": (_of_decisions("matthews_corrcoef", of_classes="matthews_corrcoef"), _CLASSIFYING),
    "partial_auc": (_partial_auc, _CLASSIFYING),
    "top_k": (_top_k, ("multiclass",)),
    "mae": (_mae, _NUMBERS),
    "correlation": (_correlation("pearsonr"), _NUMBERS),
    "spearman": (_correlation("spearmanr"), _NUMBERS),
}
"""With the kinds of task that each suits."""
