"""The checks that stop a command whose labels may not be what was meant. Listed classes are taken as meant."""

import numpy as np

from dualtrain.arguments import name_of
from dualtrain.data.class_names import cased_letters, look_alikes, states_an_order
from dualtrain.data.label_lists import are_lists, joining_mark
from dualtrain.data.roles import IMAGE_FOLDERS, role_of
from dualtrain.data.tables.cells import Columns, categories
from dualtrain.data.tables.numbers import MISSING_MARKS, is_numeric
from dualtrain.data.targets import LabelSpace
from dualtrain.errors import UserError, quoted
from dualtrain.recipe.task import Task

_FOLDERS = IMAGE_FOLDERS | {"mask", "masks", "labels", "annotations"}
_MOST_CELLS_COMPARED = 2000


def check_classes(
    table: Columns, columns: list[str], target: LabelSpace, values: np.ndarray, key: str, task: Task
) -> None:
    """Check the classes that were found in the cells of a target's columns."""
    if target.kind == "multitarget":
        for column, (place, part) in zip(columns, target.parts, strict=True):
            _check_spellings(column, dict(zip(part.names, np.nansum(values[:, place], 0), strict=True)), key)
    elif target.kind != "regression" and len(columns) == 1:
        _check_spellings(columns[0], dict(zip(target.names, class_counts(target, values), strict=True)), key)
        if target.kind == "multilabel":
            _check_lists(categories(table.column(columns[0]))[0], target, key, task)
        elif target.kind != "retrieval":
            _check_names(columns[0], target.names, len(values), key)


def check_learnable(target: LabelSpace, values: np.ndarray) -> None:
    """Refuse a main target that is the same for all samples."""
    if target.kind == "regression":
        if constant := [name for name, column in zip(target.names, values.T, strict=True) if np.nanstd(column) == 0]:
            raise UserError(f"data.label: {constant[0]} is the same for every sample, so there is nothing to learn.")
    elif target.kind != "multilabel" and np.count_nonzero(counts := class_counts(target, values)) < 2:
        raise UserError(
            f"data.label: every sample's class is {target.names[counts.argmax()]!r}; training needs two classes."
        )


def check_order(task: Task, target: LabelSpace, key: str = "task.metrics") -> None:
    """Refuse kappa, which ranks the classes, unless their names or the recipe give them an order."""
    if task.classes or "kappa" not in map(name_of, task.metric_names):
        return
    for ranked in [target] if target.indexed else [part for _, part in target.parts]:
        if not states_an_order(ranked.names):
            raise UserError(
                f"{key}: kappa needs the classes in order, and the names {quoted(ranked.names)} give none. Train with "
                "task.classes, which lists them from the lowest to the highest."
            )


def class_counts(target: LabelSpace, values: np.ndarray) -> np.ndarray:
    """How many of these samples have each class or label."""
    if target.indexed:
        return np.bincount(values[~np.isnan(values)].astype(int), minlength=len(target.names))
    return np.nansum(np.hstack([1 - values, values]) if target.kind == "binary" else values, 0)


def _check_spellings(column: str, counts: dict[str, float], key: str) -> None:
    letters = cased_letters(counts)
    if alike := [group for group in look_alikes(counts) if not letters.issuperset(group)]:
        common, rare, *_ = sorted(alike[0], key=lambda name: -counts[name])
        more = f" It has {len(alike) - 1:,} more such pair(s)." if len(alike) > 1 else ""
        raise UserError(
            f"{key}: {column} holds both {common!r} and {rare!r}.{more} If they are one class, mend the table or set "
            f"data.label_map={{{column!r}: {{{rare!r}: {common!r}}}}}. If they are two, list all classes in "
            f"{'task.classes' if key == 'data.label' else 'its `classes`'}."
        )


def _check_names(column: str, names: list[str], samples: int, key: str) -> None:
    fractions = sum("." in name or "," in name for name in names)
    if all(map(is_numeric, names)) and fractions > max(10, samples / 4):
        raise UserError(
            f"{key}: {len(names):,} numbers such as {quoted(names[:2])} would count as unrelated classes. To learn "
            "their values, set task.kind=regression. If they are classes, list them in task.classes."
        )
    splits = [name for name in names if role_of(name)]
    are_folders = len(set(map(role_of, splits))) > 1 or all(name.casefold() in _FOLDERS for name in names)
    if are_folders and column == "label":  # The column that `pack` fills with the names of folders.
        raise UserError(
            f"{key}: {quoted(splits or names)} look like the names of folders, and not of classes. Check what was "
            "packed. If they are classes, list all classes in task.classes."
        )


def _check_lists(cells: list[str], target: LabelSpace, key: str, task: Task) -> None:
    names = target.names
    if marks := [name for name in names if name.casefold() in MISSING_MARKS]:
        raise UserError(f"{key}: a cell lists {marks[0]!r}, which stands for a missing value. Mend that cell.")
    if task.separator is not None:
        mark = "[" if are_lists(cells) else joining_mark(names, ("|",), evident=False) or joining_mark(names, (";",))
        if left := [name for name in names if (mark and mark in name) or (name[:-1] in names and name[-1] in ",;")]:
            raise UserError(
                f"{key}: with task.separator {task.separator!r}, {quoted(left[:3])} would count as labels. Remove that "
                "key, or set it to what the cells use."
            )
    elif target.separator == " " and len(cells) < _MOST_CELLS_COMPARED and not are_lists(cells):
        phrases = [cell for cell in cells if " " in cell and cell not in names and cell[0].isupper()]
        words = {frozenset(cell.split()) for cell in cells}
        if phrases and not any(one < other for one in words for other in words):
            raise UserError(
                f"{key}: {quoted(phrases[:1])} may be one label or several. If it is one, set task.separator='|'. If "
                "it is several, set task.separator=' '."
            )
