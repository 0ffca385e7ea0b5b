"""Guessing `task.kind` from a label column, for a recipe that leaves it out."""

import re

import numpy as np

from dualtrain.data.presence import read_presence
from dualtrain.data.roles import words_of
from dualtrain.data.tables.cells import Columns
from dualtrain.data.tables.numbers import read_numbers
from dualtrain.errors import UserError, quoted
from dualtrain.plugins import registered
from dualtrain.recipe.schema import Recipe
from dualtrain.tasks.classification.label_lists import are_lists, joining_mark
from dualtrain.tasks.metrics import check_metrics, is_built_in

_MOST_GRADES, _FEWEST_AMOUNTS = 50, 12
_CLASS_WORDS = {"class", "cls", "category", "species", "breed", "identity", "id", "code", "type", "kind", "digit"}
_QUANTITY_WORDS = {"age", "count", "score", "price", "year", "weight", "height", "size", "percent", "angle", "value"}
_AMOUNT = re.compile(r"\s*[<>~\u2264\u2265]?=?\s*-?\d[\d.,]*\s*(%|[^\W\d]{1,3})?\s*")


def guess_kind(recipe: Recipe, table: Columns, label: str, names: list[str], codes: np.ndarray) -> tuple[str, str]:
    """The kind and the reason. `names` are the distinct cells of the column `label`, and `codes` each sample's."""
    classes = "multiclass", f"Column {label} holds {len(names):,} classes."
    rows = np.flatnonzero(codes >= 0)[:1000]
    folders = (name.split("/")[:-1] for name in table.ids.take(rows).to_pylist())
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


def suits_the_recipe(kind: str, recipe: Recipe) -> bool:
    """False where other keys of the recipe were written for `multiclass`, which is the default."""
    settings = recipe.task
    if kind == "multiclass":
        return True
    own_code = registered("loss", settings.loss) or not all(is_built_in(name, settings) for name in settings.metrics)
    for_classes = settings.class_weights or settings.loss in ("cross_entropy", "focal")
    try:
        check_metrics(settings.model_copy(update={"kind": kind}))
    except UserError:
        return False
    return not (own_code or recipe.model.arcface or (kind == "regression" and for_classes))
