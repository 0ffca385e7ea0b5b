"""The labels as they were read, and what about them deserves a look although training on them is sound."""

from collections.abc import Iterator

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.label_checks import class_counts
from dualtrain.data.label_lists import are_lists, joining_mark
from dualtrain.data.labels import Labels
from dualtrain.data.tables.numbers import is_numeric
from dualtrain.errors import quoted, shortened
from dualtrain.recipe.schema import Data
from dualtrain.recipe.task import Task

_SHOWN_CLASSES = 30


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
    trained, validated = (class_counts(target, labels.truth[rows]) for rows in (labels.training, labels.validation))
    order = np.arange(len(trained)) if len(trained) <= _SHOWN_CLASSES else np.argsort(-trained, kind="stable")
    parts = [f"{shortened(target.names[at], 40)!r} {trained[at]:,.0f}/{validated[at]:,.0f}" for at in order]
    if len(parts) > _SHOWN_CLASSES:
        parts[10:-5] = [f"{len(parts) - 15:,} more"]
    noun = {"multilabel": "labels", "retrieval": "identities"}.get(target.kind, "classes")
    return f"{len(trained):,} {noun}, with their training/validation samples: {', '.join(parts)}."


def label_warnings(dataset: Dataset, data: Data, task: Task, labels: Labels) -> Iterator[str]:
    """Warnings of labels that can't be learned, or that suit another kind of task."""
    if task.kind not in ("regression", "retrieval"):
        yield from _of_counts(labels)
    if labels.encoding.main.indexed and task.kind == "multiclass" and not task.classes:
        yield from _of_classes(labels)


def _of_counts(labels: Labels) -> Iterator[str]:
    target, trained = labels.encoding.main, labels.truth[labels.training]
    counts = zip(target.names, class_counts(target, trained), class_counts(target, labels.truth), strict=True)
    if unseen := [name for name, in_training, in_all in counts if in_all and not in_training]:
        yield (
            f"data.label: no training sample has {quoted(unseen)}, so it can't be learned. Check the labels and the "
            "split."
        )
    if target.kind == "multilabel" and (
        always := [name for name, cells in zip(target.names, trained.T, strict=True) if not (cells < 1).any()]
    ):
        yield f"data.label: every training sample has {quoted(always)}. Check that the cells mean what they seem to."


def _of_classes(labels: Labels) -> Iterator[str]:
    names = labels.classes
    if len(names) > max(10, len(labels.truth) / 2):
        yield (
            f"data.label: {len(names):,} classes for {len(labels.truth):,} samples looks like a column of ids. For "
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
