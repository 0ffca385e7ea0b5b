"""The metrics that `task.metrics` can name."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from dualtrain.data.targets import LabelSpace
from dualtrain.errors import UserError, shortened
from dualtrain.evaluation.scores import as_scores, pooled, pooled_scores
from dualtrain.plugins import require
from dualtrain.recipe.task import Task

Metric = Callable[[LabelSpace, np.ndarray, np.ndarray], float]
"""Of the target, the scores of a perfect model, and the model's."""


def check_metrics(task: Task, key: str = "task.metrics") -> None:
    suited = [name for name, (_, kinds) in _METRICS.items() if task.kind in kinds] + ["loss"] * (
        task.kind != "retrieval"
    )
    for name in set(task.metric_names) - set(suited):
        if name in _METRICS or task.kind == "retrieval":
            raise UserError(f"{key}: {name} does not suit a {task.kind} task. Use {', '.join(suited)}.")
        require("metric", name, key, suited)


def lower_is_better(name: str) -> bool:
    if is_built_in(name):
        return name in ("rmse", "loss")
    return require("metric", name, "task.metrics").lower_is_better


def is_share(name: str) -> bool:
    """Whether it lies from 0 to 1."""
    return name in _METRICS and name not in ("kappa", "rmse")


def one_metric(name: str, target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
    return float(_METRICS[name][0](target, perfect, scores) if name in _METRICS else _by_plugin(name, perfect, scores))


def measure(
    task: Task, target: LabelSpace, truth: np.ndarray, scores: np.ndarray, pools: np.ndarray | None
) -> dict[str, float]:
    """A metric that the samples leave undefined is NaN."""
    perfect, scores = compared(task, target, truth, scores, pools)
    names = [name for name in task.metric_names if name != "loss"]
    if not np.isfinite(scores).all():
        return dict.fromkeys(names, math.nan)
    values = {name: one_metric(name, target, perfect, scores) for name in names}
    if target.kind in YES_OR_NO:
        values["threshold"] = tuned_threshold(target, perfect, scores)
    return values


def tuned_threshold(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
    return best_f1(*map(np.ravel, yes_or_no(target, perfect, scores)))[1]


def compared(
    task: Task, target: LabelSpace, truth: np.ndarray, scores: np.ndarray, pools: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """A perfect model's scores and this one's, pooled. A group of a yes-or-no task is positive if any sample is."""
    perfect = as_scores(target, truth)
    if pools is None:
        return perfect, scores
    perfect = (
        as_scores(target, pooled(truth, pools, "max")) if target.kind in YES_OR_NO else pooled(perfect, pools, "mean")
    )
    return perfect, pooled_scores(target, scores, pools, task.pool)


def try_own_metrics(task: Task, target: LabelSpace, truth: np.ndarray) -> None:
    """On made-up scores, so that a mistake shows before step 1 and not after the first epoch."""
    perfect = as_scores(target, truth)
    for name in task.metric_names if len(truth) else ():
        if not is_built_in(name):
            _by_plugin(name, perfect, (0.8 * perfect + 0.2 * perfect.mean(0)).astype(perfect.dtype))


def is_built_in(name: str) -> bool:
    return name in _METRICS or name == "loss"


def _by_plugin(name: str, perfect: np.ndarray, scores: np.ndarray) -> float:
    value = require("metric", name, "task.metrics").function(perfect.copy(), scores.copy())
    if value is not None:  # NumPy would take it for NaN.
        with suppress(TypeError, ValueError):
            return float(np.asarray(value, float).item())
    raise UserError(f"task.metrics: {name} must return one number, and returns {shortened(repr(value))}.")


def best_f1(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """The best F1 of `scores >= threshold`, and that threshold: halfway to the next score below."""
    if not truth.any():
        return 0.0, 0.5
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order].astype(np.float64), -1.0)
    f1 = 2 * truth[order].cumsum() / (np.arange(1, len(order) + 1) + truth.sum())
    best = int(np.argmax(f1 * (ranked[:-1] > ranked[1:])))
    return float(f1[best]), float(ranked[best] + max(0, ranked[best + 1])) / 2


def yes_or_no(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if target.kind == "multiclass":
        return perfect.argmax(1)[:, None] == np.arange(perfect.shape[1]), scores
    first = int(target.kind == "binary")
    return perfect[:, first:] >= 0.5, scores[:, first:]


def _accuracy(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
    if target.kind == "multiclass":
        return np.mean(perfect.argmax(1) == scores.argmax(1))
    truth, scores = yes_or_no(target, perfect, scores)
    return np.mean(truth == (scores >= 0.5))


def _by_column(function: str) -> Metric:
    """The mean over the classes or labels that have both positive and negative samples."""

    def metric(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
        from sklearn import metrics

        truth, scores = yes_or_no(target, perfect, scores)
        usable = np.flatnonzero(truth.any(0) & ~truth.all(0))
        values = [getattr(metrics, function)(truth[:, column], scores[:, column]) for column in usable]
        return float(np.mean(values)) if values else math.nan

    return metric


def _f1(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
    if target.kind != "multiclass":
        return best_f1(*map(np.ravel, yes_or_no(target, perfect, scores)))[0]
    from sklearn.metrics import f1_score

    return f1_score(perfect.argmax(1), scores.argmax(1), average="macro", zero_division=0)


def _probabilistic_f1(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
    truth, scores = yes_or_no(target, perfect, scores)
    return 2 * scores[truth].sum() / (scores.sum() + truth.sum()) if truth.any() else 0.0


def grades(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted ones. Classes count by their order, and regression values are rounded."""
    if target.kind != "regression":
        return perfect.argmax(1), scores.argmax(1)
    truth = perfect[:, 0].round()
    return truth, scores[:, 0].round().clip(truth.min(), truth.max())


def _kappa(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
    """With quadratic weights."""
    truth, predicted = grades(target, perfect, scores)
    by_chance = truth.var() + predicted.var() + (truth.mean() - predicted.mean()) ** 2
    return 1 - np.mean((truth - predicted) ** 2) / by_chance if by_chance else math.nan


def _rmse(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
    return np.sqrt(np.mean((perfect - scores) ** 2, 0)).mean()


def precisions_at_5(perfect: np.ndarray, scores: np.ndarray) -> np.ndarray:
    hits = np.argsort(-scores, 1, kind="stable")[:, :5] == perfect.argmax(1)[:, None]
    return hits @ (1 / np.arange(1, hits.shape[1] + 1))


def _map5(target: LabelSpace, perfect: np.ndarray, scores: np.ndarray) -> float:
    return np.mean(precisions_at_5(perfect, scores))


YES_OR_NO = ("binary", "multilabel")
_CLASSIFYING = ("multiclass", "binary", "multilabel")
_METRICS: dict[str, tuple[Metric, tuple[str, ...]]] = {
    "accuracy": (_accuracy, _CLASSIFYING),
    "roc_auc": (_by_column("roc_auc_score"), _CLASSIFYING),
    "average_precision": (_by_column("average_precision_score"), _CLASSIFYING),
    "f1": (_f1, _CLASSIFYING),
    "pf1": (_probabilistic_f1, ("binary", "multilabel")),
    "kappa": (_kappa, ("multiclass", "regression")),
    "rmse": (_rmse, ("binary", "regression")),
    "map5": (_map5, ("multiclass", "retrieval")),
}
