"""What the data themselves say is held out."""

import re
from dataclasses import dataclass

import pyarrow.compute as pc

from dualtrain.data.dataset import Dataset
from dualtrain.data.presence import read_presence
from dualtrain.data.roles import Role, role_in, role_of
from dualtrain.data.tables.cells import categories

_SPLIT_COLUMN = re.compile(
    r"(.*[\W_])?(split|subset|set|partition|usage|stage|phase|dataset)s?([\W_](name|type))?", re.IGNORECASE
)
_FOLD_COLUMN = re.compile(r"(k|cv|strat)?[\W_]?folds?([\W_]?(id|no|num|number|index))?", re.IGNORECASE)
_MOST_VALUES = 100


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
        named, own = bool(_SPLIT_COLUMN.fullmatch(name)), role_of(re.sub(r"^(is|in|for)(?=[\W_A-Z])", "", name))
        roles = {value: (role_in if named else role_of)(value) for value in values}
        if own and (flags := read_presence(values)):
            other: Role = "validation" if own == "training" else "training"
            roles = {value: own if flag else other for value, flag in zip(values, flags, strict=True)}
        elif not named and None in roles.values():
            continue
        whole = len(values) == 1 and not pc.any(pc.equal(dataset.image_column(name), "")).as_py()
        if {"validation", "test"} & set(roles.values()) and not whole:
            found.append(StatedSplit(name, roles))
    return sorted(found, key=lambda split: not split.values("validation"))


def fold_column(dataset: Dataset, labels: list[str]) -> str | None:
    names = [name for name in _short_columns(dataset, labels) if _FOLD_COLUMN.fullmatch(name)]
    return next((name for name in names if len(categories(dataset.image_column(name))[0]) > 1), None)


def _short_columns(dataset: Dataset, labels: list[str]) -> list[str]:
    names = [name for name in dataset.columns if name.casefold() not in map(str.casefold, labels)]
    return [name for name in names if len(pc.unique(dataset.image_column(name))) <= _MOST_VALUES]
