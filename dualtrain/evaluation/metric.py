"""`Metric`: one row of a task's table of metrics."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dualtrain.arguments import name_of
from dualtrain.errors import UserError, shortened
from dualtrain.plugins import require


@dataclass(frozen=True)
class Metric:
    """How one of a task's metrics is computed."""

    function: Callable[..., Any] | None = None
    """Takes the task, the truth, the predictions, and the recipe's arguments. It returns NaN where it is undefined.

    With declared targets, the two are dicts of arrays, and it returns one number or one for each sample. A classifier's
    are a perfect model's scores and this one's, without blank labels. With None, the metric is the mean of the
    evaluator's `sample_values`. A task with an evaluator of its own, such as segmentation, may call it otherwise.
    """
    bootstrapped: Callable[..., np.ndarray] | None = None
    """Optional. The same in all draws of the bootstrap at once, which follow the scores as a fourth argument.

    Without it the interval takes about 2,500 calls of `function`.
    """
    lower_is_better: bool = False
    is_share: bool = False
    """Whether it lies from 0 to 1, so that its interval does."""
    is_mean: bool = False
    """Whether every sample counts alike in it, whatever its class."""
    over_cells: bool = False
    """With several labels: whether it takes all of them at once. Otherwise it is the mean of each label's."""
    per_sample: Callable[..., dict[str, np.ndarray]] | None = None
    """Optional, with declared targets: the work that each sample needs alone, which an interval then does only once.

    It is called as `function` would be. `function` is called with the task and some rows of its result.
    """


LOSS = Metric(lower_is_better=True)


def plugin_metric(name: str) -> Metric:
    entry = require("metric", name, "task.metrics")
    return Metric(partial(_by_plugin, name_of(name), entry.function), lower_is_better=entry.lower_is_better)


def mean_of_defined(values: list[float]) -> float:
    defined = [float(value) for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan


def _by_plugin(
    name: str, function: Callable[..., Any], task: object, y_true: np.ndarray, scores: np.ndarray, /, **args: Any
) -> float:
    value = function(y_true.copy(), scores.copy(), **args)
    if value is not None:  # NumPy would take it for NaN.
        with suppress(TypeError, ValueError):
            return float(np.asarray(value, float).item())
    raise UserError(f"task.metrics: {name} must return one number, and returns {shortened(repr(value))}.")
