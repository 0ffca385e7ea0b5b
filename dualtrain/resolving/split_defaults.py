"""Choosing what is held out: the split of an earlier run, the one that the data state, or folds that don't leak."""

from typing import Any

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.groups import column_links, group_columns, joined, shared
from dualtrain.data.leaks import all_links
from dualtrain.data.lineage import Identities, Usage
from dualtrain.data.splits import each_fold, fold_units, one_fold
from dualtrain.data.stated_splits import fold_column, stated_splits, unclear_splits
from dualtrain.data.tables.cells import categories
from dualtrain.errors import UserError, quoted
from dualtrain.recipe.schema import DEFAULT_FOLDS, Validation
from dualtrain.recipe.values import listed
from dualtrain.resolving.draft import Draft
from dualtrain.runs.lineage_file import ancestors_of, parent_run
from dualtrain.tasks.kinds import task_type
from dualtrain.tasks.labels import split_rules


def leave_out_test_set(draft: Draft, images: Dataset) -> None:
    """Leave a test set out, unless the recipe validates on it or lists it in `data.where`."""
    data = draft.recipe.data
    eligible = ~images.training_only[images.owners]
    for split in stated_splits(images, listed(data.label)):
        values, codes = categories(images.image_column(split.column))
        own = next((each for name, each in data.where.items() if name.casefold() == split.column.casefold()), None)
        validation = data.validation
        meant = [*(own.only if own else ())]
        if validation and (validation.column or "").casefold() == split.column.casefold():
            meant += values if validation.value is None else [validation.value]
        tested = [
            value
            for value in split.values("test")
            if value.strip().casefold() not in [each.strip().casefold() for each in meant]
            and eligible[codes == values.index(value)].any()
        ]
        if tested and own is not None:
            raise UserError(
                f"data.where keeps the rows whose {split.column} is {quoted(tested)}, which is a test set. Add it to "
                f"data.where.{split.column}.without. To train on it, list all that is wanted in data.where."
            )
        if tested:
            reason = "A test set is neither trained nor validated on."
            draft.choose(f"data.where.{split.column}", {"without": tested}, reason)


def choose_validation(draft: Draft, dataset: Dataset) -> None:
    if draft.recipe.data.validation is None:
        return
    chooses_form = draft.leaves_out("data.validation.column") and draft.leaves_out("data.validation.folds")
    ancestors = ancestors_of(draft.recipe, dataset) if chooses_form else []
    if chooses_form and not _follow_parent(draft, dataset, ancestors):
        _follow_the_data(draft, dataset)
    _choose_group(draft, dataset)
    validation = _validation(draft)
    if validation.column is None and draft.leaves_out("data.validation.folds"):
        _choose_folds(draft, dataset)
    elif (
        chooses_form
        and validation.column
        and draft.leaves_out("data.validation.leaks")
        and _leaks(draft, dataset, ancestors)
    ):
        reason = "The data's own split shares patients or copies with training, and those samples are left out."
        draft.choose("data.validation.leaks", "drop", reason)


def _validation(draft: Draft) -> Validation:
    assert draft.recipe.data.validation is not None
    return draft.recipe.data.validation


def _choose_form(draft: Draft, keys: dict[str, Any], reason: str) -> bool:
    draft.fill({("data", "validation", name): value for name, value in keys.items()})
    draft.reasons["data.validation"] = reason
    return True


def _follow_parent(draft: Draft, dataset: Dataset, ancestors: list[Usage]) -> bool:
    """If these data hold samples that the run in `model.init_from`, or the one that found the regions, held out."""
    parent = parent_run(draft.recipe, dataset)
    if parent is None or not ancestors or not Identities.of(dataset).validated_by(ancestors[0]).any():
        return False
    folder, all_folds = parent
    earlier, reason = folder.recipe().data.validation, f"As in {ancestors[0].run}, whose weights saw the other samples."
    if earlier is None:
        return False
    keys: dict[str, Any] = (
        {"fold": "all" if all_folds else earlier.fold} if draft.leaves_out("data.validation.fold") else {}
    )
    if earlier.column is None:
        return _choose_form(draft, {"folds": earlier.folds, **keys}, reason)
    cells = categories(dataset.image_column(earlier.column))[0] if earlier.column in dataset.columns else []
    if earlier.value is not None and earlier.value not in cells:
        return _choose_form(draft, {"folds": DEFAULT_FOLDS}, reason)  # Which then hold out what it held out.
    if keys and not all_folds and earlier.value is not None:
        keys = {"value": earlier.value}
    return _choose_form(draft, {"column": earlier.column, **keys}, reason)


def _follow_the_data(draft: Draft, dataset: Dataset) -> bool:
    data = draft.recipe.data
    labels = listed(data.label) if task_type(draft.recipe.task.kind).has_labels() else []
    if draft.leaves_out("data.validation.fold"):
        blank = np.all([categories(dataset.image_column(name))[1] < 0 for name in labels], 0) & bool(labels)
        usable = ~blank & ~np.append(dataset.training_only, True)[dataset.owners]
        for split in stated_splits(dataset, labels):
            values, codes = categories(dataset.image_column(split.column))
            sizes = {value: usable[codes == values.index(value)].sum() for value in split.values("validation")}
            if any(sizes.values()) and sum(sizes.values()) < usable.sum():
                stated = {"column": split.column, "value": max(sizes, key=sizes.__getitem__)}
                return _choose_form(draft, stated, "The data state this split.")
    if column := fold_column(dataset, labels):
        # A fold of -1 marks rows that are always trained on.
        first = min(categories(dataset.image_column(column))[0], key=lambda value: not value[0].isdigit())
        keys = {"column": column} | ({"value": first} if draft.leaves_out("data.validation.fold") else {})
        return _choose_form(draft, keys, "The data state these folds. `fold: all` in place of the value trains each.")
    for column in unclear_splits(dataset, labels):
        if column.casefold() not in map(str.casefold, data.where):
            cells = quoted(categories(dataset.image_column(column))[0])
            raise UserError(
                f"Column {column} looks like a split, and its cells {cells} don't say which is which. Set "
                f"data.validation={{column: {column}, value: ...}}, and leave a test set out with data.where. To "
                "ignore the column, set data.validation.folds=5."
            )
    return False


def _choose_group(draft: Draft, dataset: Dataset) -> None:
    """The parent's group or the coarsest column that names a patient, and any other that joins further samples."""
    if not draft.leaves_out("data.validation.group"):
        return
    recipe, units = draft.recipe, np.arange(len(dataset))
    names: list[str | None] = []
    pooled = recipe.task.pool_by if len(recipe.task.pool_by) == 1 else []
    earlier = (parent := parent_run(recipe, dataset)) and parent[0].recipe().data.validation
    inherited = [name for name in earlier.groups if name in dataset.columns] if earlier else []
    for link in column_links(
        dataset, [*inherited, *group_columns(dataset, recipe.data, split_rules(recipe.task)), *pooled]
    ):
        if not np.array_equal(merged := joined(units, dataset.owners, [link]), units):
            names, units = [*names, link.column], merged
    if names:
        reason = f"Each of the {len(np.unique(units)):,} groups stays on one side."
        draft.choose("data.validation.group", names if len(names) > 1 else names[0], reason)


def _choose_folds(draft: Draft, dataset: Dataset) -> None:
    validation = _validation(draft)
    units = fold_units(dataset, validation, split_rules(draft.recipe.task))[~dataset.training_only]
    sizes = np.unique(units, return_counts=True)[1]
    if len(validation.groups) > 1 and sizes.max() > 0.8 * len(units) and "data.validation.group" in draft.reasons:
        raise UserError(
            f"Between them, the columns {', '.join(validation.groups)} join nearly all samples into one group. Name "
            "the one that is the patient in data.validation.group, and set data.validation.leaks=allow."
        )
    folds = int(np.clip(len(sizes), 2, DEFAULT_FOLDS))
    reason = f"One of {folds} folds is held out, and `fold: all` trains each in turn."
    _choose_form(draft, {"folds": folds}, reason)


def _leaks(draft: Draft, dataset: Dataset, ancestors: list[Usage]) -> bool:
    recipe, validation = draft.recipe, _validation(draft)
    links, seen = (
        all_links(dataset, recipe.data, split_rules(recipe.task)),
        Identities.of(dataset).trained_by_any(ancestors),
    )
    for fold in each_fold(dataset, validation) if validation.fold == "all" else [one_fold(dataset, validation)]:
        values, codes = categories(dataset.column(fold.column or ""))
        held_out = (codes == values.index(fold.value or "")) & ~dataset.training_only
        trained = ~held_out & ~dataset.training_only
        if (seen & held_out).any() or any(len(shared(link, dataset.owners, trained, held_out)) for link in links):
            return True
    return False
