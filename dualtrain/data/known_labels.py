"""The labels of other data, in the terms of a model that is trained already."""

import numpy as np

from dualtrain.data.label_lists import are_lists, read_lists, split_cells
from dualtrain.data.presence import read_presence
from dualtrain.data.tables.cells import Columns, categories
from dualtrain.data.tables.numbers import number
from dualtrain.data.targets import LabelSpace, one_hot, read_presences, read_shares, read_target
from dualtrain.errors import UserError, quoted
from dualtrain.recipe.task import Task

_KEY = "--input"


def read_known(table: Columns, columns: list[str], target: LabelSpace, task: Task) -> np.ndarray:
    """As `Labels.truth`, with NaN for a blank cell. An identity that the run has not seen is -1."""
    if target.kind == "multitarget":
        own = [
            (read_known(table, [name], part, task), part) for name, (_, part) in zip(columns, target.parts, strict=True)
        ]
        return np.hstack([one_hot(np.nan_to_num(codes[:, 0], nan=-1), part.outputs) for codes, part in own])
    if target.kind == "regression" or len(columns) > 1:
        return read_target(table, columns, target.kind, _KEY, task)[1]
    cells, codes = categories(table.column(columns[0]))
    if target.kind == "multilabel":
        return _listed(cells, target, columns[0])[codes]
    if target.kind == "binary" and (values := _yes_or_no(table, columns[0], target)) is not None:
        return values[:, None]
    places = {name: place for place, name in enumerate(target.names)}
    if target.kind != "retrieval":
        _refuse_unknown([cell for cell in cells if cell not in places], target, columns[0])
    return np.array([*(places.get(cell, -1) for cell in cells), np.nan], np.float32)[codes, None]


def _yes_or_no(table: Columns, column: str, target: LabelSpace) -> np.ndarray | None:
    """Where the run's two classes mean no and yes, so do other spellings, and the numbers between 0 and 1."""
    if (meanings := read_presence(target.names)) not in ([0, 1], [1, 0]):
        return None
    cells, codes = categories(table.column(column))
    if (values := read_presences(cells, codes)) is None and all(number(cell) is not None for cell in cells):
        values = read_shares(table, column, _KEY)
    return values if values is None or meanings == [0, 1] else 1 - values


def _listed(cells: list[str], target: LabelSpace, column: str) -> np.ndarray:
    """A row for each cell, and last that of a blank one."""
    known = set(target.names)
    if are_lists(cells):
        lists = read_lists(cells)[0]
    else:
        lists = [_joined(words, known, target.separator) for words in split_cells(cells, target.separator)]
    _refuse_unknown(sorted({name for labels in lists for name in labels} - known), target, column)
    return np.array([np.isin(target.names, labels) for labels in [*lists, []]], np.float32)


def _joined(words: list[str], known: set[str], separator: str) -> list[str]:
    """A label may hold the separator, as Bare Ground does."""
    labels = []
    while words:
        count = next((count for count in range(len(words), 0, -1) if separator.join(words[:count]) in known), 1)
        labels.append(separator.join(words[:count]))
        words = words[count:]
    return labels


def _refuse_unknown(names: list[str], target: LabelSpace, column: str) -> None:
    if names:
        raise UserError(
            f"{_KEY}: column {column} holds {quoted(names)}, and the run knows only {quoted(target.names)}. Write the "
            "labels as they were in training, or leave those rows out."
        )
