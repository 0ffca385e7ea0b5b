"""Choosing the label, the task, the views, and the sizes of the input and the batch."""

import re
from contextlib import suppress

import numpy as np

from dualtrain.data.class_names import read_classes
from dualtrain.data.containers.foreign import ForeignSet
from dualtrain.data.dataset import Dataset
from dualtrain.data.label_cells import LabelCells
from dualtrain.data.label_lists import are_lists, joining_mark
from dualtrain.data.presence import read_presence
from dualtrain.data.roles import words_of
from dualtrain.data.tables.cells import categories
from dualtrain.data.tables.numbers import read_numbers
from dualtrain.errors import UserError, quoted
from dualtrain.evaluation.metrics import check_metrics, is_built_in
from dualtrain.plugins import registered
from dualtrain.recipe.schema import Recipe, Views
from dualtrain.resolving.draft import Draft
from dualtrain.runs.lineage_file import parent_run

_LABELS = ("label", "target", "class", "category", "labels", "tags")
_MOST_GRADES, _FEWEST_AMOUNTS, _LARGEST_SIDE = 50, 12, 1024
_CLASS_WORDS = {"class", "cls", "category", "species", "breed", "identity", "id", "code", "type", "kind", "digit"}
_QUANTITY_WORDS = {"age", "count", "score", "price", "year", "weight", "height", "size", "percent", "angle", "value"}
_NEGATIVE = re.compile(
    r"benign|normal|healthy|control|background|clean|good|ok|none|real|(neg|no|non|not|without)([\W_].*|[A-Z].*)?",
    re.IGNORECASE,
)
_AMOUNT = re.compile(r"\s*[<>~\u2264\u2265]?=?\s*-?\d[\d.,]*\s*(%|[^\W\d]{1,3})?\s*")
_CORRECTED_SHARE = 0.25
"""A table that has rows for more of the images was probably meant to have them for all."""


def choose_label(draft: Draft, images: Dataset) -> None:
    recipe = draft.recipe
    by_folders = recipe.data.label == "label" and not (recipe.data.table or recipe.task.classes)
    for source in images.sources:
        if by_folders and isinstance(source, ForeignSet) and source.outer_folders:
            raise UserError(
                f"The classes of {source.path} may be the folders {quoted(source.outer_folders)}, or those inside. "
                "For the outer ones, unpack the tars and pack their folder. For the inner, list them in task.classes."
            )
    folded = {column.casefold(): column for column in images.columns}
    label = next((folded[name] for name in _LABELS if name in folded), None)
    if not draft.leaves_out("data.label") or "label" in folded:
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


def choose_views(draft: Draft, images: Dataset) -> None:
    """`images` has a file's patches, frames or tiles as one sample, and nothing else grouped."""
    views, usual = draft.recipe.data.views, Views().count
    if draft.leaves_out("data.views.count") and (views is not None or images.packing.makes_bags):
        owners = images.owners
        if views is not None and views.by:
            cells = np.stack([categories(images.image_column(name))[1] for name in views.by], 1)
            owners = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
        largest = int(np.bincount(owners).max())
        reason = f"A sample has up to {largest:,} images. A step draws this many, and validation takes all."
        draft.choose("data.views.count", int(np.clip(largest, 2, usual)), reason)
        if images.packing.makes_bags and draft.leaves_out("model.view_pool"):
            draft.choose("model.view_pool", "attention", "A few of a sample's images may hold the answer.")


def choose_image_size(draft: Draft, dataset: Dataset) -> None:
    recipe = draft.recipe
    if not draft.leaves_out("train.image_size") or (recipe.stages and all(each.image_size for each in recipe.stages)):
        return
    sizes = dataset.shapes.all_sizes.reshape(-1, 2)
    usual, step = int(np.median(sizes[sizes[:, 0] > 0].max(1))), _size_step(recipe.model.name)
    limit = f", and the default is at most {_LARGEST_SIDE}" if usual > _LARGEST_SIDE else ""
    reason = f"The images' longer side is usually {usual:,} px{limit}. Half the size is four times as fast."
    draft.choose("train.image_size", max(1, min(usual, _LARGEST_SIDE) // step) * step, reason)


def choose_task(draft: Draft, dataset: Dataset) -> None:
    recipe = draft.recipe
    if not isinstance(label := recipe.data.label, str):
        return
    cells = LabelCells(dataset, recipe.data, [label], recipe.task.classes).column(label)
    names, codes = read_classes(cells)
    if not names:
        return  # Reading the labels says what is wrong.
    counts = np.bincount(codes[codes >= 0], minlength=len(names))
    if draft.leaves_out("task.kind"):
        _choose_kind(draft, *(_parents_kind(recipe, dataset, names) or _kind(recipe, dataset, label, names, codes)))
    task = draft.recipe.task
    is_yes_or_no = read_presence(names) or None not in read_numbers(names)
    if task.kind == "binary" and len(names) == 2 and not (is_yes_or_no or task.classes):
        _choose_positive(draft, dataset, names, counts)
    if (
        draft.leaves_out("train.balance")
        and (task.kind == "multiclass" or (task.kind == "binary" and len(names) == 2))
        and not (task.class_weights or task.loss == "focal" or recipe.data.weight)
        and counts.max() > 10 * counts.min()
    ):
        reason = f"The largest class has {counts.max():,} samples and the smallest {counts.min():,}."
        draft.choose("train.balance", 0.5, f"{reason} Rare classes are drawn more often.")


def choose_batch(draft: Draft, dataset: Dataset) -> None:
    samples = round(len(dataset) * draft.recipe.data.fraction)
    size, norm_batch = 32 if samples >= 128 else 8, draft.recipe.train.norm_batch
    if draft.leaves_out("train.batch_size") and (norm_batch == "auto" or size % norm_batch == 0):
        draft.choose("train.batch_size", size, f"For {samples:,} samples. It is accumulated where it does not fit.")


def _size_step(model: str) -> int:
    """What the model's input must be a multiple of."""
    if patch := re.search(r"patch(\d+)", model):
        return int(patch[1]) if 32 % int(patch[1]) else 32
    from timm.models import get_pretrained_cfg, is_model

    with suppress(RuntimeError, ValueError):
        config = get_pretrained_cfg(model) if is_model(model) and not registered("model", model) else None
        if config is not None and config.fixed_input_size:  # Its windows must tile each feature map.
            return max(config.input_size[1:])
    return 32


def _parents_kind(recipe: Recipe, dataset: Dataset, names: list[str]) -> tuple[str, str] | None:
    """So that a second stage keeps the first's head."""
    parent = recipe.model.init_from and parent_run(recipe, dataset)
    if parent and sorted((target := parent[0].card().encoding.main).names) == sorted(names):
        return target.kind, f"As in {recipe.model.init_from}, which has these classes."
    return None


def _kind(recipe: Recipe, dataset: Dataset, label: str, names: list[str], codes: np.ndarray) -> tuple[str, str]:
    classes = "multiclass", f"Column {label} holds {len(names):,} classes."
    rows = np.flatnonzero(codes >= 0)[:1000]
    folders = (name.split("/")[:-1] for name in dataset.ids.take(rows).to_pylist())
    are_folders = all(names[code] in each for code, each in zip(codes[rows], folders, strict=True))
    numbers = [value for value in read_numbers(names) if value is not None]
    if len(numbers) == len(names) and not (
        are_folders or recipe.task.classes or _are_classes(label, numbers, len(codes))
    ):
        return "regression", f"Column {label} holds {len(numbers):,} numbers from {min(numbers):g} to {max(numbers):g}."
    if len(recipe.task.classes or names) == 2 or (read_presence(names) and not recipe.task.classes):
        return "binary", f"Column {label} holds two classes."
    if are_folders:
        return "multiclass", f"The images lie in {len(names):,} class folders."
    if len(numbers) == len(names) or set(names) <= set(recipe.task.classes):
        return classes
    listed = are_lists(names) and any(name.startswith("[") for name in names)
    if listed or joining_mark(names) or joining_mark(names, ("|",), evident=False):
        return "multilabel", f"Cells of column {label} list several labels."
    _refuse_spoilt_amounts(label, names)
    return classes


def _refuse_spoilt_amounts(label: str, names: list[str]) -> None:
    """One cell such as `<5` or `pending` must not turn measurements into unrelated classes."""
    amounts = list(filter(_AMOUNT.fullmatch, names))
    are_measured = set(words_of(label)) & _QUANTITY_WORDS or any(re.search("[<>%]", name) for name in amounts)
    fractions = sum(bool(re.search(r"\d[.,]\d", name)) for name in amounts)
    if len(amounts) >= max(_FEWEST_AMOUNTS, 0.8 * len(names)) and (are_measured or fractions >= _FEWEST_AMOUNTS):
        odd = [name for name in names if not re.fullmatch(r"\s*-?\d+(\.\d+)?\s*", name)] or names
        raise UserError(
            f"Column {label} seems to hold amounts, but cells such as {quoted(odd[:3])} are not plain numbers. Mend "
            "them, or give them values in data.label_map. If the cells are classes, set task.kind=multiclass."
        )


def _are_classes(label: str, numbers: list[float], samples: int) -> bool:
    words = set(words_of(label))
    if any(value % 1 for value in numbers):
        return False
    if len(numbers) <= _MOST_GRADES or words & _CLASS_WORDS:
        return True
    counted = min(numbers) in (0, 1) and max(numbers) - min(numbers) + 1 == len(numbers)
    if words & _QUANTITY_WORDS or len(numbers) > samples / 2 or (not counted and words != {"label"}):
        return False
    if counted and words == {"label"}:
        return True
    raise UserError(
        f"Column {label} holds {len(numbers):,} whole numbers from {min(numbers):g} to {max(numbers):g}, which may be "
        "classes or amounts. Set task.kind to multiclass or to regression."
    )


def _choose_kind(draft: Draft, kind: str, reason: str) -> None:
    """It stays multiclass where other keys of the recipe were written for that."""
    recipe = draft.recipe
    task, suits = recipe.task, True
    if kind != "multiclass":
        own_code = registered("loss", task.loss) or not all(map(is_built_in, task.metrics))
        for_classes = task.class_weights or task.loss in ("cross_entropy", "focal")
        suits = not (own_code or recipe.model.arcface or (kind == "regression" and for_classes))
        try:
            check_metrics(task.model_copy(update={"kind": kind}))
        except UserError:
            suits = False
    if suits:
        draft.choose("task.kind", kind, reason)


def _choose_positive(draft: Draft, dataset: Dataset, names: list[str], counts: np.ndarray) -> None:
    if not draft.leaves_out("task.positive"):
        return
    negative = [bool(_NEGATIVE.fullmatch(name)) for name in names]
    parent = draft.recipe.model.init_from and parent_run(draft.recipe, dataset)
    if parent and sorted(earlier := parent[0].card().classes) == sorted(names):
        positive, reason = earlier[1], f"As in {draft.recipe.model.init_from}."
    elif sum(negative) == 1:
        positive, reason = (
            names[negative.index(False)],
            f"The class to detect, since the other is {names[negative.index(True)]}.",
        )
    elif 2 * counts.min() <= counts.max():
        positive, reason = names[int(counts.argmin())], "The class to detect: a guess, since it is much the rarer."
    else:
        positive, reason = names[1], "The class to detect: a guess, since it comes later."
    draft.choose("task.positive", positive, reason)
