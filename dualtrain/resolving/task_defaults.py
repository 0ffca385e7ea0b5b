"""Choosing the label, the task and the views."""

from functools import cache, partial

import numpy as np

from dualtrain.data.class_names import read_classes
from dualtrain.data.containers.foreign import ForeignSet
from dualtrain.data.dataset import Dataset
from dualtrain.data.image_cells import ImageCells
from dualtrain.data.label_cells import LabelCells
from dualtrain.data.tables.cells import categories
from dualtrain.errors import UserError, quoted
from dualtrain.recipe.schema import MAX_VIEWS, Recipe, Views
from dualtrain.resolving.draft import Draft
from dualtrain.runs.lineage_file import parent_run
from dualtrain.tasks.base import Task
from dualtrain.tasks.guessing import guess_kind, suits_the_recipe
from dualtrain.tasks.kinds import task_type, task_types
from dualtrain.tasks.targets import Masks
from dualtrain.tasks.vector import VectorTask

_LABELS = ("label", "target", "class", "category", "labels", "tags")
_CORRECTED_SHARE = 0.25
"""A table that has rows for more of the images was probably meant to have them for all."""


def choose_label(draft: Draft, images: Dataset) -> None:
    recipe, kind = draft.recipe, task_type(draft.recipe.task.kind)
    if not kind.has_labels():
        return
    folded = {column.casefold(): column for column in images.columns}
    named = [folded.get(name.casefold()) for name, each in kind.targets.items() if not isinstance(each, Masks)]
    if draft.leaves_out("data.label") and not kind.has_own_rows and all(named):
        return draft.choose("data.label", named if named[1:] else named[0], "It is named as the task's targets are.")
    by_folders = recipe.data.label == "label" and not (recipe.data.table or recipe.task.classes)
    for source in images.sources:
        if by_folders and isinstance(source, ForeignSet) and source.outer_folders:
            raise UserError(
                f"The classes of {source.path} may be the folders {quoted(source.outer_folders)}, or those inside. "
                "For the outer ones, unpack the tars and pack their folder. For the inner, list them in task.classes."
            )
    label = next((folded[name] for name in _LABELS if name in folded), None)
    if not draft.leaves_out("data.label") or "label" in folded:
        return
    if label is None and recipe.data.image_label:
        draft.choose("data.label", recipe.data.image_label, "Only the images have labels. A bag's follows from theirs.")
        return
    if label is None:
        known = f"Its columns are {', '.join(images.columns)}." if images.columns else "It holds images only."
        raise UserError(
            f"{images.name} has no column label. {known} Name the one to learn in data.label, or with --label."
        )
    draft.choose("data.label", label, "No column is called label, and this one's name says as much.")


def settle_table(draft: Draft, images: Dataset) -> None:
    """Refuse a `data.table` that lacks some images, unless it is clear what becomes of them."""
    data, covered = draft.recipe.data, images.in_table
    if covered.all() or data.table_missing != "stop":
        return
    sources, reason = images.image_sources, None
    if not set(sources[covered]) & set(sources[~covered]):
        reason = "The table covers some entries of data.path wholly, and the others not at all."
    elif covered.mean() <= _CORRECTED_SHARE and all(
        set(categories(images.image_column(name))[0]) <= images.packed_values(name) for name in images.table_columns
    ):
        reason = f"The table corrects {covered.sum():,} of {len(covered):,} images, with cells like the packed ones."
    if reason is None or not draft.leaves_out("data.table_missing"):
        raise UserError(
            f"data.table: {data.table} has no row for {(~covered).sum():,} of {len(covered):,} images, such as "
            f"{images.image_ids[int(covered.argmin())]}. Add them, or set data.table_missing: `drop` leaves them out, "
            "and `keep` gives them their packed cells, and blanks in the table's new columns."
        )
    draft.choose("data.table_missing", "keep", reason)


def choose_scans(draft: Draft, images: Dataset) -> None:
    """Make a sample of each series, give scans a head that knows their order, and notice a label of each slice."""
    label = draft.recipe.data.label
    if not isinstance(label, str) or draft.recipe.task.has_masks:
        return
    if images.packing.series and len(np.unique(series := categories(images.image_column("series"))[1])) < len(series):
        draft.choose("data.views.by", ["series"], "The slices of a series are one sample.")
        pairs = np.stack([series, read_classes(images.image_column(label))[1]], 1)
        of_slices = len(np.unique(pairs, axis=0)) > len(np.unique(series))
    elif images.packing.frames:
        of_slices = ImageCells(images).holds_lists(label)
    else:
        return
    draft.choose("model.view_pool", "transformer", "It is told each slice's position in its scan.")
    if of_slices:
        draft.choose("data.image_label", label, "Each slice has a label of its own, and a scan's follows from those.")


def choose_views(draft: Draft, images: Dataset) -> None:
    """`images` has a file's patches, frames or tiles as one sample, and nothing else grouped."""
    views, usual = draft.recipe.data.views, Views().count
    if draft.leaves_out("data.views.count") and (views is not None or images.packing.makes_bags):
        owners = images.owners
        if views is not None and views.by:
            cells = np.stack([categories(images.image_column(name))[1] for name in views.by], 1)
            owners = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
        largest = int(np.bincount(owners, images.view_counts).max())
        reason = f"A sample has up to {largest:,} images. A step draws this many, and validation takes all."
        if views is not None and views.by and views.pick == "first":
            largest = int(np.bincount(owners[np.unique(images.owners, return_index=True)[1]]).max())
            reason = f"A sample has up to {largest:,} files, of which the first so many are taken."
        elif images.packing.makes_bags and largest > usual and _suits_whole_bags(draft):
            reason = f"A sample has up to {largest:,} images, and the backbone takes this many at a time."
            draft.choose(
                "data.views.pick", "all", "Over a frozen backbone's cached features, a step takes all of them."
            )
        elif draft.recipe.model.view_pool == "gru":
            usual, reason = MAX_VIEWS, f"A sample has up to {largest:,} images, and a GRU should see them without gaps."
        draft.choose("data.views.count", int(np.clip(largest, 2, usual)), reason)
        if images.packing.makes_bags and draft.leaves_out("model.view_pool"):
            draft.choose("model.view_pool", "attention", "A few of a sample's images may hold the answer.")


def _suits_whole_bags(draft: Draft) -> bool:
    recipe = draft.recipe
    varies = recipe.model.drop_path or any(stage.augment.endless for stage in recipe.stage_recipes())
    return (
        recipe.freezes_backbone and not varies and all(map(draft.leaves_out, ("data.views.pick", "data.views.score")))
    )


def choose_task(draft: Draft, dataset: Dataset) -> None:
    recipe = draft.recipe
    if not isinstance(label := recipe.data.label, str) or not issubclass(task_type(recipe.task.kind), VectorTask):
        return
    table = ImageCells(dataset) if recipe.data.labels_only_images else dataset.label_columns
    cells = LabelCells(table, recipe.data, [label], recipe.task.classes).column(label)
    names, codes = read_classes(cells)
    if not names:
        return  # Reading the labels says what is wrong.
    parent = cache(partial(_parents_task, recipe, dataset))
    if draft.leaves_out("task.kind"):
        if dataset.packing.frames and not recipe.data.labels_only_images and ImageCells(dataset).holds_lists(label):
            raise UserError(
                f"Column {label} seems to list a label for each frame. To learn those, set data.image_label={label}. "
                "If each cell is the whole file's label, set task.kind."
            )
        earlier = parent()  # A second stage keeps the first's head.
        if earlier and earlier.kind in task_types() and sorted(earlier.names) == sorted(names):
            kind, reason = earlier.kind, f"As in {recipe.model.init_from}, which has these classes."
        else:
            kind, reason = guess_kind(recipe, table, label, names, codes)
        if suits_the_recipe(kind, recipe):
            draft.choose("task.kind", kind, reason)
    counts = dict(zip(names, np.bincount(codes[codes >= 0], minlength=len(names)).tolist(), strict=True))
    for key, value, reason in task_type(draft.recipe.task.kind).defaults(draft.recipe, counts, parent):
        # `train.balance` draws bags, whose classes are not as frequent as their images'.
        if draft.leaves_out(key) and not (key == "train.balance" and recipe.data.labels_only_images):
            draft.choose(key, value, reason)


def choose_image_task(draft: Draft, dataset: Dataset) -> None:
    recipe, label = draft.recipe, draft.recipe.data.image_label
    if label is None or recipe.data.labels_only_images or not draft.leaves_out("task.image_kind"):
        return
    if not isinstance(label, str):
        raise UserError(
            "data.image_label names several columns. Say what they hold in task.image_kind, such as multilabel."
        )
    table, classes = ImageCells(dataset), recipe.task.image_classes
    names, codes = read_classes(LabelCells(table, recipe.data, [], classes).column(label))
    if names:
        own = recipe.model_copy(update={"task": recipe.task.model_copy(update={"classes": classes})})
        draft.choose("task.image_kind", *guess_kind(own, table, label, names, codes))


def _parents_task(recipe: Recipe, dataset: Dataset) -> Task | None:
    parent = recipe.model.init_from and parent_run(recipe, dataset)
    return parent[0].card().encoding.main if parent else None
