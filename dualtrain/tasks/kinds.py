"""Finding a task by its `task.kind`: a plugin's, or one that a folder of this package lists in `TASKS`."""

import pkgutil
from dataclasses import dataclass, field, fields
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from dualtrain.errors import UserError
from dualtrain.evaluation.metric import Metric
from dualtrain.plugins import registered, require
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import Options, Task
from dualtrain.tasks.targets import Boxes, Masks, Points, Target


@cache
def task_types() -> dict[str, type[Task]]:
    """Ours."""
    folders = [each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.ispkg]
    return {task.kind: task for folder in folders for task in import_module(f"{__package__}.{folder}").TASKS}


def task_type(kind: str) -> type[Task]:
    if kind in task_types() and registered("task", kind):
        raise UserError(f"task.kind: the task {kind} is built in. Register your own under another name.")
    return task_types().get(kind) or require("task", kind, "task.kind", task_types()).function  # type: ignore[return-value]


def check_declarations(settings: TaskSection) -> None:
    """Refuse a task's class that contradicts itself, and options that it does not take."""
    kind = task_type(settings.kind)
    declared = [*kind.targets.values(), *kind.predicted.values()]
    are_masks = [isinstance(each, Masks) for each in (kind.predicted or kind.targets).values()]
    only_masks = any(are_masks) if kind.predicted else are_masks and all(are_masks)
    faults = {
        "each of its targets must be an instance, such as dualtrain.Boxes()": not all(
            isinstance(each, Target) for each in declared
        ),
        'truth["size"] is each image\'s size, so its target needs another name': (
            "size" in kind.targets and any(isinstance(each, Boxes | Points) for each in declared)
        ),
        "only a dualtrain.Masks() may be named `mask`": not isinstance(kind.targets.get("mask", Masks()), Masks),
        "each of its metrics must be a dualtrain.Metric(function)": not all(
            isinstance(each, Metric) for each in kind.metrics.values()
        ),
        "its Options must derive from dualtrain.Options": not issubclass(kind.Options, Options),
        "to predict masks, derive it from dualtrain.Segmentation": only_masks and not kind.predicts_masks,
        "it has labels, so it needs `metrics` of its own to be validated by": (
            kind.has_labels() and not kind.has_own_rows and "loss" in kind.metrics
        ),
        "it has no targets, so its one metric is its loss": not kind.has_labels() and list(kind.metrics) != ["loss"],
    }
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise UserError(f"The task {settings.kind}: {fault}. See docs/own-task.md.")
    kind([], args=settings.args).options  # noqa: B018


@dataclass(frozen=True)
class _Unloaded(Task):
    """A run's task whose plugin is not given. It still says what the run was, to one that starts from its weights."""

    stored: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.stored["kind"]

    def has_labels(self) -> bool:  # type: ignore[override]
        return self.stored.get("labelled", True)


def stored_task(content: dict[str, Any]) -> Task:
    """Undo `Task.to_json`."""
    if not (content["kind"] in task_types() or registered("task", content["kind"])):
        return _Unloaded(content["names"], content)
    kind = task_type(content["kind"])
    stored = [each.name for each in fields(kind) if each.metadata.get("stored", True)]
    return kind(**{name: content[name] for name in stored if name in content})
