"""Ways in which a split would make the validation score flatter the model."""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from dualtrain.data.dataset import Dataset
from dualtrain.data.held_out import fold_column, stated_splits, unclear_splits
from dualtrain.data.indexed import find_column
from dualtrain.data.label_doubts import near_misses
from dualtrain.data.labels import Labels
from dualtrain.data.leaks import image_sides, leaking_values, likely_groups
from dualtrain.data.tables.cells import categories
from dualtrain.errors import quoted
from dualtrain.recipe.schema import Data
from dualtrain.recipe.task import Task
from dualtrain.recipe.values import listed


def split_doubts(dataset: Dataset, data: Data, task: Task, labels: Labels) -> Iterator[str]:
    sides = image_sides(dataset, labels.training, labels.validation)
    yield from _unheeded(dataset, data, sides)
    if (validation := data.validation) is None:
        return
    used = {name.casefold() for name in (*data.where, validation.column or "", validation.group or "")}
    column: str | None
    for column in unclear_splits(dataset, listed(data.label)):
        if column.casefold() not in used:
            yield (
                f"Column {column} looks like a split, and all of {quoted(categories(dataset.image_column(column))[0])} "
                f"are trained on. To honour it, set data.validation={{column: {column}, value: ...}} and data.where."
            )
    for key, name in (("column", validation.column), ("group", validation.group)):
        if name:
            yield from near_misses(f"data.validation.{key}", name, categories(dataset.image_column(name))[0], "values")
    if validation.column is None and (column := fold_column(dataset, listed(data.label))):
        yield (
            f"Column {column} holds folds, and data.validation draws others. To use them, set it to "
            f"{{column: {column}, fold: all}}."
        )
    own = {name.casefold() for name in listed(data.label)}
    # A pool of several columns, such as patient and side, may be whole although its first is not.
    given = [validation.group, *(task.pool_by if len(task.pool_by) == 1 else ())]
    named = [find_column(name, dataset.columns, dataset.name) for name in given if name]
    for name in dict.fromkeys([*named, *likely_groups(dataset.columns)]):
        if name.casefold() not in own and (values := leaking_values(dataset, name, sides)):
            is_set = name.casefold() == (validation.group or "").casefold()
            remedy = "A new run" if is_set and dataset.rules == 1 else f"data.validation.group={name}"
            yield (
                f"{len(values):,} values of {name}, such as {quoted(values[:1])}, are both trained and validated on, "
                f"so the score may flatter. {remedy} keeps each on one side."
            )
    if dataset.views is None:  # Patches of bare background are equal without being copies.
        keys = dataset.content_keys
        if len(copies := np.flatnonzero((sides == 1) & np.isin(keys, keys[sides == 0]))):
            yield (
                f"{len(copies):,} validation images, such as {dataset.image_ids[copies[0]]}, have an exact copy that "
                "is trained on, so the score may flatter. `dualtrain inspect` lists them."
            )


def _unheeded(dataset: Dataset, data: Data, sides: np.ndarray) -> Iterator[str]:
    """What `data.where` lists by name is meant to be used."""
    for split in stated_splits(dataset, listed(data.label)):
        cells = dataset.image_column(split.column).filter(sides == 0)
        counts = {each["values"]: each["counts"] for each in pc.value_counts(cells).to_pylist()}
        meant = [
            text
            for name, each in data.where.items()
            if name.casefold() == split.column.casefold()
            for text in each.only
        ]
        held, tested = (
            [value for value in split.values(role) if value in counts and value not in meant]
            for role in ("validation", "test")
        )
        remedies = [f"data.validation={{column: {split.column}, value: {json.dumps(value)}}}" for value in held[:1]]
        if data.validation and (data.validation.column or "").casefold() == split.column.casefold():
            remedies, tested, held = [], held + tested, []
        if tested:
            remedies.append(f"data.where.{split.column}.without={json.dumps(tested)}")
        if held or tested:
            yield (
                f"{sum(counts[value] for value in held + tested):,} images whose {split.column} is "
                f"{quoted(held + tested)} are trained on. To hold them out, set {' and '.join(remedies)}. If it is "
                "meant, list them in data.where."
            )
