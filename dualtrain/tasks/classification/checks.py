"""The checks of classes that were found in the cells, and may not be what was meant. Listed ones are taken as meant."""

from collections.abc import Iterator

import numpy as np

from dualtrain.data.class_names import cased_letters, look_alikes
from dualtrain.data.roles import IMAGE_FOLDERS, role_of
from dualtrain.data.tables.numbers import MISSING_MARKS, is_numeric
from dualtrain.errors import UserError, quoted
from dualtrain.tasks.base import LabelColumns
from dualtrain.tasks.classification.label_lists import are_lists, joining_mark

_FOLDERS = IMAGE_FOLDERS | {"mask", "masks", "labels", "annotations"}
_MOST_CELLS_COMPARED = 2000


def check_spellings(columns: LabelColumns, column: str, names: list[str], samples: np.ndarray) -> None:
    """Refuse two classes that may be spellings of one. `samples` counts each one's."""
    counts, key = dict(zip(names, samples, strict=True)), columns.key
    letters = cased_letters(counts)
    if alike := [group for group in look_alikes(counts) if not letters.issuperset(group)]:
        common, rare, *_ = sorted(alike[0], key=lambda name: -counts[name])
        more = f" It has {len(alike) - 1:,} more such pair(s)." if len(alike) > 1 else ""
        raise UserError(
            f"{key}: {column} holds both {common!r} and {rare!r}.{more} If they are one class, mend the table or set "
            f"data.label_map={{{column!r}: {{{rare!r}: {common!r}}}}}. If they are two, list all classes in "
            f"{'task.classes' if key == 'data.label' else 'its `classes`'}."
        )


def check_are_classes(columns: LabelColumns, names: list[str]) -> None:
    """Refuse measurements, and the names of folders such as train and test."""
    key, fractions = columns.key, sum("." in name or "," in name for name in names)
    if all(map(is_numeric, names)) and fractions > max(10, len(columns.table.ids) / 4):
        raise UserError(
            f"{key}: {len(names):,} numbers such as {quoted(names[:2])} would count as unrelated classes. To learn "
            "their values, set task.kind=regression. If they are classes, list them in task.classes."
        )
    splits = [name for name in names if role_of(name)]
    are_folders = len(set(map(role_of, splits))) > 1 or all(name.casefold() in _FOLDERS for name in names)
    if are_folders and columns.names == ["label"]:  # The column that `pack` fills with the names of folders.
        raise UserError(
            f"{key}: {quoted(splits or names)} look like the names of folders, and not of classes. Check what was "
            "packed. If they are classes, list all classes in task.classes."
        )


def check_lists(columns: LabelColumns, cells: list[str], names: list[str], separator: str) -> None:
    """Refuse labels that show that the `cells` were split at the wrong `separator`."""
    key = columns.key
    if marks := [name for name in names if name.casefold() in MISSING_MARKS]:
        raise UserError(f"{key}: a cell lists {marks[0]!r}, which stands for a missing value. Mend that cell.")
    if columns.settings.separator is not None:
        mark = "[" if are_lists(cells) else joining_mark(names, ("|",), evident=False) or joining_mark(names, (";",))
        if left := [name for name in names if (mark and mark in name) or (name[:-1] in names and name[-1] in ",;")]:
            raise UserError(
                f"{key}: with task.separator {separator!r}, {quoted(left[:3])} would count as labels. Remove that "
                "key, or set it to what the cells use."
            )
    elif separator == " " and len(cells) < _MOST_CELLS_COMPARED and not are_lists(cells):
        phrases = [cell for cell in cells if " " in cell and cell not in names and cell[0].isupper()]
        words = {frozenset(cell.split()) for cell in cells}
        if phrases and not any(one < other for one in words for other in words):
            raise UserError(
                f"{key}: {quoted(phrases[:1])} may be one label or several. If it is one, set task.separator='|'. If "
                "it is several, set task.separator=' '."
            )


def hints_of_other_tasks(names: list[str], samples: int) -> Iterator[str]:
    """Warnings of classes that look like ids, or like lists of labels."""
    if len(names) > max(10, samples / 2):
        yield (
            f"data.label: {len(names):,} classes for {samples:,} samples looks like a column of ids. For "
            "identities, set task.kind=retrieval, and for amounts task.kind=regression."
        )
    elif not all(map(is_numeric, names)) and (
        mark := "[" if are_lists(names) else joining_mark(names, ("|", ";", ","))
    ):
        example = next((name for name in names if mark in name), names[0])
        yield (
            f"data.label: {quoted([example])} counts as one class. For several labels in a cell, set "
            "task.kind=multilabel."
        )
