"""Labels in terms of classes that are given: those of `task.classes`, or of a model that is trained already."""

import numpy as np

from dualtrain.data.class_names import find_names
from dualtrain.data.label_lists import are_lists, read_lists, split_cells
from dualtrain.data.presence import read_presence
from dualtrain.data.tables.cells import Columns, categories
from dualtrain.data.tables.numbers import number
from dualtrain.data.targets import LabelSpace, one_hot, read_presences, read_shares, read_target
from dualtrain.errors import UserError, quoted
from dualtrain.recipe.task import Task

_INPUT = "--input"


def read_stated(
    table: Columns, columns: list[str], kind: str, classes: list[str], key: str, task: Task
) -> tuple[LabelSpace, np.ndarray]:
    """Read a target as `read_target` does, but with exactly these classes, in this order."""
    separator = task.separator or " "
    if kind == "multitarget":
        own = {name: [each[len(name) + 1 :] for each in classes if each.startswith(f"{name}=")] for name in columns}
        target = LabelSpace.of_columns(own, separator)
        if target.names != classes or min(target.sizes) < 2:
            raise UserError(
                f"task.classes must list two or more classes for each column of {key} in turn, as in {columns[0]}=NAME."
            )
    elif kind == "regression" or len(columns) > 1:
        if classes != columns:
            raise UserError(f"The columns of {key} are this task's outputs. Order them there, and remove `classes`.")
        return read_target(table, columns, kind, key, task)
    elif kind == "multilabel":
        separator = task.separator or read_lists(categories(table.column(columns[0]))[0])[1]
        target = LabelSpace(kind, classes, separator=separator)
    elif len(classes) < 2 or (kind == "binary" and len(classes) > 2):
        needed = "two" if kind == "binary" else "two or more"
        raise UserError(f"{key}: a {kind} task needs {needed} classes, and the recipe lists {quoted(classes)}.")
    else:
        target = LabelSpace(kind, classes, indexed=kind != "binary")
    return target, read_known(table, columns, target, task, key)


def read_known(table: Columns, columns: list[str], target: LabelSpace, task: Task, key: str = _INPUT) -> np.ndarray:
    """Read labels in a run's own classes, with NaN for a blank cell. An identity that is new to the run is -1."""
    if target.kind == "multitarget":
        parts = [part for _, part in target.parts]
        own = [(read_known(table, [name], part, task, key), part) for name, part in zip(columns, parts, strict=True)]
        return np.hstack([one_hot(np.nan_to_num(codes[:, 0], nan=-1), part.outputs) for codes, part in own])
    if target.kind == "regression" or len(columns) > 1:
        return read_target(table, columns, target.kind, key, task)[1]
    cells, codes = categories(table.column(columns[0]))
    if target.kind == "multilabel":
        return _listed(cells, target, columns[0], key)[codes]
    if target.kind == "binary" and (values := _yes_or_no(table, columns[0], target, key)) is not None:
        return values[:, None]
    takes_new = target.kind == "retrieval" and key == _INPUT
    places = find_names(cells, target.names) if takes_new else _places(cells, target, columns[0], key)
    return np.array([*places, np.nan], np.float32)[codes, None]


def _yes_or_no(table: Columns, column: str, target: LabelSpace, key: str) -> np.ndarray | None:
    """Where the two classes mean no and yes, so do other spellings, and the numbers between 0 and 1."""
    if (meanings := read_presence(target.names)) not in ([0, 1], [1, 0]):
        return None
    cells, codes = categories(table.column(column))
    if (values := read_presences(cells, codes)) is None and all(number(cell) is not None for cell in cells):
        values = read_shares(table, column, key)
    return values if values is None or meanings == [0, 1] else 1 - values


def _listed(cells: list[str], target: LabelSpace, column: str, key: str) -> np.ndarray:
    """A row for each cell, and last that of a blank one."""
    known = set(target.names)
    if are_lists(cells):
        lists = read_lists(cells)[0]
    else:
        lists = [_joined(words, known, target.separator) for words in split_cells(cells, target.separator)]
    names = sorted({name for labels in lists for name in labels})
    places = dict(zip(names, _places(names, target, column, key), strict=True))
    rows = np.zeros((len(cells) + 1, len(target.names)), np.float32)
    for row, labels in zip(rows, lists, strict=False):
        row[[places[name] for name in labels]] = 1
    return rows


def _joined(words: list[str], known: set[str], separator: str) -> list[str]:
    """A label may hold the separator, as Bare Ground does."""
    labels = []
    while words:
        count = next((count for count in range(len(words), 0, -1) if separator.join(words[:count]) in known), 1)
        labels.append(separator.join(words[:count]))
        words = words[count:]
    return labels


def _places(names: list[str], target: LabelSpace, column: str, key: str) -> list[int]:
    places = find_names(names, target.names)
    if not (unknown := [name for name, place in zip(names, places, strict=True) if place < 0]):
        return places
    if key == _INPUT:
        raise UserError(
            f"{key}: column {column} holds {quoted(unknown)}, and the run knows only {quoted(target.names)}. Write the "
            "labels as they were in training, or leave those rows out."
        )
    raise UserError(
        f"{key}: column {column} holds {quoted(unknown)}, and the recipe's classes are {quoted(target.names)}. List "
        "them too, rename them in data.label_map, or leave their rows out with data.where."
    )
