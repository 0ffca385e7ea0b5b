"""The labels as they were read, and what about them can't have been meant."""

import re
from collections.abc import Iterator

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.label_lists import SEPARATORS, joining_mark
from dualtrain.data.labels import Labels
from dualtrain.data.roles import IMAGE_FOLDERS, role_of
from dualtrain.data.tables.cells import categories
from dualtrain.data.tables.numbers import BLANK_WORDS, doubtful_point, is_numeric, number
from dualtrain.errors import quoted, shortened
from dualtrain.recipe.schema import Data
from dualtrain.recipe.task import Task
from dualtrain.recipe.values import listed

_SHOWN_CLASSES, _MOST_CLASSES_OF_NUMBERS = 30, 50
_NO_VALUE = re.compile(r"#[A-Z0-9/]+[!?]?|<NA>|\?|\\N|-+")
_NOT_CLASSES = IMAGE_FOLDERS | {"mask", "masks", "labels", "annotations"}
_WITH_UNIT = re.compile(r"[$\u20ac\u00a3<>~]?\s*[+-]?\d[\d.,]*\s*[^\W\d]{0,4}[%\u20ac\u00b0]?")


def describe_labels(labels: Labels) -> str:
    """What is about to be learned, for a look before step 1."""
    share = np.isnan(labels.truth).mean()
    return _described(labels) + f" {share:.1%} of the labels are unknown, and add no loss and no metric." * bool(share)


def _described(labels: Labels) -> str:
    target = labels.encoding.main
    if target.kind == "regression":
        ranges = zip(
            target.names, np.nanmin(labels.truth, 0).tolist(), np.nanmax(labels.truth, 0).tolist(), strict=True
        )
        return (
            "Values: "
            + ", ".join(f"{shortened(name)} from {low:.12g} to {high:.12g}" for name, low, high in ranges)
            + "."
        )
    trained, validated = _counts(labels, labels.training), _counts(labels, labels.validation)
    order = np.arange(len(trained)) if len(trained) <= _SHOWN_CLASSES else np.argsort(-trained, kind="stable")
    parts = [f"{shortened(target.names[at], 40)!r} {trained[at]:,.0f}/{validated[at]:,.0f}" for at in order]
    if len(parts) > _SHOWN_CLASSES:
        parts[10:-5] = [f"{len(parts) - 15:,} more"]
    noun = {"multilabel": "labels", "retrieval": "identities"}.get(target.kind, "classes")
    return f"{len(trained):,} {noun}, with their training/validation samples: {', '.join(parts)}."


def label_doubts(dataset: Dataset, data: Data, task: Task, labels: Labels) -> Iterator[str]:
    columns = listed(data.label)
    for number_, target in enumerate(labels.encoding.targets):
        key, own = ("task.auxiliary", listed(task.auxiliary[number_ - 1].label)) if number_ else ("data.label", columns)
        if target.kind == "regression":
            yield from _of_numbers(dataset, key, own)
        elif target.kind == "multitarget":
            for column, (_, part) in zip(own, target.parts, strict=True):
                yield from near_misses(key, column, part.names, "classes")
        elif len(own) == 1:
            yield from near_misses(key, own[0], target.names, "classes")
    for each in labels.encoding.inputs:
        if each.categories is None:
            yield from _of_numbers(dataset, "data.inputs", [each.column])
            continue
        yield from near_misses("data.inputs", each.column, each.categories, "categories", blanks=False)
        if (
            each.column not in data.categorical
            and len(each.categories) > 10
            and all(map(_WITH_UNIT.fullmatch, each.categories))
        ):
            yield (
                f"data.inputs: {each.column} counts as categories, since cells such as {quoted(each.categories[:1])} "
                "are not plain numbers."
            )
    if task.kind == "regression":
        if constant := [name for name, values in zip(columns, labels.truth.T, strict=True) if np.nanstd(values) == 0]:
            yield f"data.label: {constant[0]} is the same for every sample."
    elif task.kind != "retrieval":
        yield from _of_counts(labels)
        if len(columns) == 1 and task.kind != "multitarget":
            cells = categories(dataset.column(columns[0]))[0]
            yield from (_of_lists(cells, task, labels) if task.kind == "multilabel" else _of_classes(task, labels))


def near_misses(key: str, column: str, names: list[str], noun: str, blanks: bool = True) -> Iterator[str]:
    if alike := look_alikes(names):
        yield (
            f"{key}: {' and '.join(repr(shortened(name)) for name in alike[0][:5])} count as different {noun}. Mend "
            "the table if they are one."
        )
    missing = [name for name in names if _NO_VALUE.fullmatch(name) or name.casefold() in set(BLANK_WORDS) - {"none"}]
    missing = [name for name in missing if blanks or name.startswith("#")]
    odd = [name for name in names if name in missing or (name == column and len(names) > 2)][:6]
    if odd and set(names) != {"+", "-"}:
        yield (
            f"{key}: {column} holds {quoted(odd)}, which looks like a missing value or a header, and counts as one of "
            f"the {noun}. Mend it, or leave those rows out with data.where."
        )


def look_alikes(names: list[str]) -> list[list[str]]:
    """Texts that differ only by letter case, spaces or a number's form."""
    forms: dict[object, list[str]] = {}
    for name in names:
        plain = "." in name or (name.isdecimal() and len(name) < 16 and str(int(name)) == name)
        value = number(name) if plain else None
        forms.setdefault(" ".join(name.casefold().replace("_", " ").split()) if value is None else value, []).append(
            name
        )
    return [group for group in forms.values() if len(group) > 1]


def _counts(labels: Labels, samples: np.ndarray) -> np.ndarray:
    target, truth = labels.encoding.main, labels.truth[samples]
    if target.indexed:
        return np.bincount(truth[~np.isnan(truth)].astype(int), minlength=len(target.names))
    return np.nansum(np.hstack([1 - truth, truth]) if target.kind == "binary" else truth, 0)


def _of_numbers(dataset: Dataset, key: str, columns: list[str]) -> Iterator[str]:
    for name in columns:
        if text := doubtful_point(categories(dataset.column(name))[0]):
            yield (
                f"{key}: {text!r} in {name} is ambiguous, and its point is read as a decimal one. If it separates "
                f"thousands, write {text.replace('.', '')}."
            )


def _of_counts(labels: Labels) -> Iterator[str]:
    names, trained = labels.classes, _counts(labels, labels.training)
    if unseen := [name for name, count in zip(names, trained, strict=True) if not count]:
        yield (
            f"data.label: no training sample has {quoted(unseen)}, so it can't be learned. Check the labels and the "
            "split."
        )
    if labels.encoding.main.kind == "multilabel" and (
        always := [
            name for name, cells in zip(names, labels.truth[labels.training].T, strict=True) if not (cells < 1).any()
        ]
    ):
        yield f"data.label: every training sample has {quoted(always)}. Check that the cells mean what they seem to."


def _of_classes(task: Task, labels: Labels) -> Iterator[str]:
    names = labels.classes
    numeric = all(map(is_numeric, names))
    if (
        numeric
        and len(names) > 2
        and (
            sum("." in name or "," in name for name in names) > 10
            or len(names) > max(_MOST_CLASSES_OF_NUMBERS, len(labels.truth) / 4)
        )
    ):
        yield (
            f"data.label: {len(names):,} numbers count as unrelated classes. To learn their values, set "
            "task.kind=regression."
        )
    elif len(names) > max(10, len(labels.truth) / 2):
        yield (
            f"data.label: {len(names):,} classes for {len(labels.truth):,} samples looks like a column of ids. For "
            "identities, set task.kind=retrieval."
        )
    elif not numeric and (
        mark := joining_mark(names) or joining_mark(names, (" ",)) or joining_mark(names, ("|", ";"), evident=False)
    ):
        example = next(name for name in names if mark in name)
        yield (
            f"data.label: {quoted([example])} counts as one class. For several labels in a cell, set "
            "task.kind=multilabel."
        )
    elif all(name.startswith("[") for name in names):
        yield f"data.label: {quoted(names[:1])} counts as one class. For lists of labels, set task.kind=multilabel."
    folders, splits = [name for name in names if name.casefold() in _NOT_CLASSES], list(filter(role_of, names))
    folders = [name for name in folders if name.casefold() != "mask" or len(folders) > 1]  # Or `no_mask` is beside it.
    if folders := folders + (splits if len(splits) > 1 else []):
        yield f"data.label: {quoted(folders)} looks like a folder's name, and counts as a class. Check what was packed."
    if "kappa" in task.metric_names and not all(name.lstrip("-").isdecimal() for name in names):
        yield f"task.metrics: kappa ranks the classes as {quoted(names)}. For another order, number them."


def _of_lists(cells: list[str], task: Task, labels: Labels) -> Iterator[str]:
    names, separator = labels.classes, labels.encoding.main.separator
    if task.separator is not None and (
        left := [
            name for name in names if any(mark in name for mark in (*SEPARATORS[:2], "[", "]")) or name.endswith(",")
        ]
    ):
        remedy = "Remove that key, or set it to what the cells use."
        yield f"data.label: with task.separator {separator!r}, {quoted(left[:3])} count as labels. {remedy}"
    elif task.separator is None and separator == " ":
        split = [cell for cell in cells if " " in cell and cell not in names and cell[0] not in "[({"]
        words = {frozenset(cell.split()) for cell in cells}
        if split and len(words) < 2000 and not any(one < other for one in words for other in words):
            yield (
                f"data.label: {quoted(split[:1])} counts as several labels. If it is one, set task.separator='|'; if "
                "not, ' '."
            )
