"""The metrics that `task.metrics` can name."""

import math
from contextlib import suppress

import numpy as np

from dualtrain.arguments import args_of, check_arguments, name_of
from dualtrain.data.targets import LabelSpace
from dualtrain.errors import UserError, shortened
from dualtrain.evaluation.definitions import METRICS, YES_OR_NO, best_f1, yes_or_no
from dualtrain.evaluation.pieces import pieces
from dualtrain.evaluation.scores import as_scores, pooled_scores, pooled_truth
from dualtrain.plugins import bound, check_plugin, require
from dualtrain.recipe.task import Task


def check_metrics(task: Task, key: str = "task.metrics") -> None:
    kind = "multiclass" if task.kind == "multitarget" else task.kind
    suited = [name for name, (_, kinds) in METRICS.items() if kind in kinds] + ["loss"] * (kind != "retrieval")
    for each in task.metric_names:
        name, args = name_of(each), args_of(each)
        if name in suited:
            check_arguments(METRICS[name if name != "loss" else "rmse"][0], args, f"{key}: {name}", 3)
            if kind == "multiclass" and "threshold" in args:
                raise UserError(f"{key}: {name} takes no threshold here, where the best class is the prediction.")
        elif name in METRICS or kind == "retrieval":
            raise UserError(f"{key}: {name} does not suit a {task.kind} task. Use {', '.join(suited)}.")
        else:
            require("metric", name, key, suited)
            check_plugin("metric", each)


def lower_is_better(name: str) -> bool:
    if is_built_in(name):
        return name_of(name) in ("rmse", "mae", "loss")
    return require("metric", name, "task.metrics").lower_is_better


def is_share(name: str) -> bool:
    """Whether it lies from 0 to 1."""
    return name_of(name) in METRICS.keys() - {"kappa", "rmse", "mae", "mcc", "correlation", "spearman"}


def one_metric(name: str, target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    values = [
        METRICS[name_of(name)][0](*piece[:3], **args_of(name)) if is_built_in(name) else _by_plugin(name, *piece[1:3])
        for piece in pieces(name_of(name), target, y_true, scores)
    ]
    defined = [float(value) for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan


def for_each_target(names: list[str], target: LabelSpace) -> dict[str, tuple[str, slice, LabelSpace]]:
    """A multi-target task also reports these, as `accuracy/COLUMN`."""
    return {
        f"{name}/{column}": (name, *part)
        for name in names
        for column, part in zip(target.columns, target.parts, strict=True)
        if name != "loss"
    }


def tuned_threshold(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> float:
    known = ~np.isnan(y_true[:, -target.outputs :])
    return best_f1(*(part[known] for part in yes_or_no(target, y_true, scores)))[1]


def compared(
    task: Task, target: LabelSpace, truth: np.ndarray, scores: np.ndarray, pools: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """A perfect model's scores and this one's, pooled. A group of a yes-or-no task is positive if any sample is."""
    y_true = as_scores(target, truth)
    if pools is None:
        return y_true, scores
    if target.kind in YES_OR_NO:
        y_true = as_scores(target, pooled_truth(truth, pools, "max"))
    else:
        y_true = pooled_truth(y_true, pools, "mean")
    return y_true, pooled_scores(target, scores, pools, task.pool)


def try_own_metrics(task: Task, target: LabelSpace, truth: np.ndarray) -> None:
    """Call the plugins' metrics on made-up scores, so that a mistake shows before step 1."""
    y_true = as_scores(target, truth)
    for name in task.metric_names if len(truth) else ():
        if not is_built_in(name):
            filled = np.nan_to_num(y_true)
            one_metric(name, target, y_true, (0.8 * filled + 0.2 * filled.mean(0)).astype(y_true.dtype))


def is_built_in(name: str) -> bool:
    return name_of(name) in METRICS or name == "loss"


def _by_plugin(name: str, y_true: np.ndarray, scores: np.ndarray) -> float:
    value = bound("metric", name)(y_true.copy(), scores.copy())
    if value is not None:  # NumPy would take it for NaN.
        with suppress(TypeError, ValueError):
            return float(np.asarray(value, float).item())
    raise UserError(f"task.metrics: {name} must return one number, and returns {shortened(repr(value))}.")
