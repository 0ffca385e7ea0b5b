"""Finding a task by its `task.kind`. Each folder of this package lists its own in `TASKS`."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from dualtrain.tasks.base import Task


@cache
def task_types() -> dict[str, type[Task]]:
    folders = [each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.ispkg]
    return {task.kind: task for folder in folders for task in import_module(f"{__package__}.{folder}").TASKS}


def task_type(kind: str) -> type[Task]:
    return task_types()[kind]
