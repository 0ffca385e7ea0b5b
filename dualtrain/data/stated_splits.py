"""What the data themselves say is held out."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from dualtrain.data.dataset import Dataset
from dualtrain.data.path_columns import PATH_SPLIT
from dualtrain.data.presence import read_presence
from dualtrain.data.roles import Role, role_in, role_of, role_of_a_split
from dualtrain.data.tables.cells import categories

_SPLIT_COLUMN = re.compile(
    r"(.*[\W_])?(split|subset|set|partition|usage|stage|phase|dataset)s?([\W_](name|type))?", re.IGNORECASE
)
_FOLD_COLUMN = re.compile(r"(k|cv|strat)?[\W_]?folds?([\W_]?(id|no|num|number|index))?", re.IGNORECASE)
_FINDING = re.compile(r"pos|neg|present|absent|[+-]$", re.IGNORECASE)
_MOST_VALUES, _MOST_PARTS = 100, 10


@dataclass(frozen=True)
class StatedSplit:
    column: str
    roles: dict[str, Role | None]
    """By the column's distinct cells."""

    def values(self, role: Role) -> list[str]:
        return [value for value, own in self.roles.items() if own == role]


def stated_splits(dataset: Dataset, labels: list[str]) -> list[StatedSplit]:
    """Columns with cells such as `train` and `val`, or named like `is_valid`."""
    found = []
    for name in _short_columns(dataset, labels):
        values = categories(dataset.image_column(name))[0]
        named = _SPLIT_COLUMN.fullmatch(name) or _FOLD_COLUMN.fullmatch(name)
        roles = _flagged_roles(dataset, name) or _spelled_roles(values, bool(named))
        whole = len(values) == 1 and not pc.any(pc.equal(dataset.image_column(name), "")).as_py()
        if {"validation", "test"} & set(roles.values()) and not whole:
            found.append(StatedSplit(name, roles))
    # A table that has a split or folds of its own has drawn them anew, whatever folders the images came from.
    own = [split for split in found if split.column != PATH_SPLIT and len(split.roles) <= _MOST_PARTS]
    if own or fold_column(dataset, labels):
        found = [split for split in found if split.column != PATH_SPLIT]
    return sorted(found, key=lambda split: not split.values("validation"))


def _spelled_roles(values: list[str], named: bool) -> dict[str, Role | None]:
    """Empty unless the column is `named` as a split, or its cells show that it is one."""
    roles = {value: (role_of_a_split if named else role_in)(value) for value in values}
    plain = list(map(role_of, values))
    mostly = "training" in plain and 2 * list(roles.values()).count(None) < len(values)
    if not (named or mostly or all(plain)):
        return {}
    if not named and len(values) > _MOST_PARTS:  # Of ids such as val_07, no one stands for the validation set.
        return {value: None if role == "validation" else role for value, role in roles.items()}
    # Beside `dev` or `val`, `eval` is the test set.
    last = [value for value in values if value.strip().casefold() in ("eval", "evaluation")]
    if any(role == "validation" and value not in last for value, role in roles.items()):
        roles.update(dict.fromkeys(last, "test"))
    return roles


def _flagged_roles(dataset: Dataset, name: str) -> dict[str, Role | None] | None:
    """Of a column such as `is_valid`. A medical `test` that is positive, or a `valid` that most rows are, is none."""
    values, codes = categories(dataset.image_column(name))
    own, flags = role_of(re.sub(r"^(is|in|for)(?=[\W_A-Z])", "", name)), read_presence(values)
    if not own or not flags or any(_FINDING.match(value) for value in values):
        return None
    if (
        own != "training"
        and name.casefold() in ("valid", "is_valid", "test")
        and np.take([*flags, 0], codes).mean() > 0.5
    ):
        return None
    other: Role = "validation" if own == "training" else "training"
    return {value: own if flag else other for value, flag in zip(values, flags, strict=True)}


def unclear_splits(dataset: Dataset, labels: list[str]) -> list[str]:
    """Columns that are named as a split, and whose few cells don't say which is which."""
    clear = {split.column for split in stated_splits(dataset, labels)}
    return [
        name
        for name in _short_columns(dataset, labels)
        if re.search("(split|partition)$", name, re.IGNORECASE)
        and name not in clear
        and 2 <= sum(not role_of_a_split(value) for value in categories(dataset.image_column(name))[0]) <= 10
    ]


def fold_column(dataset: Dataset, labels: list[str]) -> str | None:
    names = [name for name in _short_columns(dataset, labels) if _FOLD_COLUMN.fullmatch(name)]
    return next((name for name in names if len(categories(dataset.image_column(name))[0]) > 1), None)


def _short_columns(dataset: Dataset, labels: list[str]) -> list[str]:
    names = [name for name in dataset.columns if name.casefold() not in map(str.casefold, labels)]
    return [name for name in names if len(pc.unique(dataset.image_column(name))) <= _MOST_VALUES]
