"""Checking the metrics that a recipe or `--metrics` names, before any work."""

import numpy as np

from dualtrain.arguments import args_of, check_arguments, name_of
from dualtrain.errors import UserError
from dualtrain.evaluation.metric import plugin_metric
from dualtrain.plugins import check_plugin, require
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import Task
from dualtrain.tasks.kinds import task_type, task_types
from dualtrain.tasks.vector import VectorTask


def metric_names(settings: TaskSection) -> list[str]:
    """The recipe's metrics, or else its task's. The first decides what is best."""
    return settings.metrics or task_type(settings.kind).default_metrics


def first_metric_sign(settings: TaskSection) -> int:
    """1 if more of the first metric is better, and -1 if less is."""
    name = metric_names(settings)[0]
    metric = task_type(settings.kind).metrics.get(name_of(name)) or plugin_metric(name)
    return -1 if metric.lower_is_better else 1


def is_built_in(name: str, settings: TaskSection) -> bool:
    """The tasks that take plugins share their names. A plugin may still be called as a metric of masks is."""
    tasks = [task for task in task_types().values() if issubclass(task, VectorTask)]
    return any(name_of(name) in task.metrics for task in [*tasks, task_type(settings.kind)])


def check_metrics(settings: TaskSection, key: str = "task.metrics") -> None:
    task = task_type(settings.kind)
    for each in metric_names(settings):
        name, args = name_of(each), args_of(each)
        if name in task.metrics:
            if "threshold" in args and task.threshold_range is None:
                raise UserError(
                    f"{key}: {name} takes no threshold here, since a {task.kind} task predicts without one."
                )
            function = task.metrics[name].function or (lambda task, y_true, scores: 0.0)
            check_arguments(task.metrics[name].per_sample or function, args, f"{key}: {name}", 3)
        elif is_built_in(name, settings) or not task.averages_scores:
            raise UserError(f"{key}: {name} does not suit a {task.kind} task. Use {', '.join(task.metrics)}.")
        else:
            require("metric", name, key, task.metrics)
            check_plugin("metric", each)


def try_plugin_metrics(settings: TaskSection, task: Task, truth: np.ndarray) -> None:
    """Call the plugins' metrics on made-up scores, so that a mistake shows before step 1."""
    for name in settings.metrics:
        if isinstance(task, VectorTask) and len(truth) and not is_built_in(name, settings):
            filled = np.nan_to_num(y_true := task.as_scores(truth))
            task.value_of(plugin_metric(name), name, y_true, (0.8 * filled + 0.2 * filled.mean(0)).astype(y_true.dtype))
