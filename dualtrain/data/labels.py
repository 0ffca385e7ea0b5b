"""Classes, targets and the validation split, from the columns of a data set."""

import hashlib
import warnings
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from dualtrain.data.dataset import Dataset
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Data, Validation


@dataclass(frozen=True)
class Labels:
    classes: list[str]
    targets: np.ndarray
    """Each sample's position in `classes`."""
    training: np.ndarray
    validation: np.ndarray

    @property
    def class_counts(self) -> list[int]:
        return np.bincount(self.targets[self.training], minlength=len(self.classes)).tolist()

    @property
    def split_fingerprint(self) -> str:
        return hashlib.sha256(self.validation.astype("<i8").tobytes()).hexdigest()[:16]


def read_labels(dataset: Dataset, data: Data) -> Labels:
    classes, targets = _encode(dataset, data.label, "data.label")
    if len(classes) < 2:
        raise UserError(f"data.label: every sample's {data.label} is {classes[0]!r}; training needs two classes.")
    held_out = np.zeros(len(targets), bool)
    if data.validation is not None:
        held_out = _hold_out(dataset, data.validation, targets)
    return Labels(classes, targets, np.flatnonzero(~held_out), np.flatnonzero(held_out))


def _encode(dataset: Dataset, name: str, key: str, among: np.ndarray | None = None) -> tuple[list[str], np.ndarray]:
    """A column's distinct values in order (numbers by value), and each sample's position among them."""
    column, ids = dataset.column(name), dataset.ids
    if among is not None:
        column, ids = column.take(among), ids.take(among)
    empty = pc.indices_nonzero(pc.equal(pc.utf8_trim_whitespace(column.fill_null("")), ""))
    if len(empty):
        examples = ", ".join(ids.take(empty[:5]).to_pylist())
        raise UserError(
            f"{key}: column {name} of {dataset.name} is empty for {len(empty)} of {len(column)} samples "
            f"({examples}). Fill them in, in data.table, or remove those rows and pack again."
        )
    distinct = pc.unique(column)
    values = distinct.to_pylist()
    numeric = all(value.removeprefix("-").isdecimal() for value in values)
    order = sorted(range(len(values)), key=lambda i: (int(values[i]) if numeric else 0, values[i]))
    codes = pc.index_in(column, value_set=distinct.take(order))
    return [values[i] for i in order], codes.to_numpy().astype(np.int32)


def _hold_out(dataset: Dataset, split: Validation, targets: np.ndarray) -> np.ndarray:
    if split.column is None:
        return _fold(dataset, split, targets)
    column = dataset.column(split.column).fill_null("")
    held_out = pc.equal(column, split.value).to_numpy(zero_copy_only=False) & ~dataset.training_only
    if not held_out.any():
        present = ", ".join(map(repr, pc.unique(column)[:10].to_pylist()))
        raise UserError(f"data.validation: no sample's {split.column} is {split.value!r}. It holds {present}.")
    return held_out


def _fold(dataset: Dataset, split: Validation, targets: np.ndarray) -> np.ndarray:
    # Imported here because it takes a second, which a split by column need not pay.
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    # The folds don't follow run.seed, so that runs with different seeds validate on the same samples.
    splitter, groups = StratifiedKFold(split.folds, shuffle=True, random_state=0), None
    eligible = np.flatnonzero(~dataset.training_only)  # So that such a source leaves the folds as they are.
    if split.group is not None:
        splitter = StratifiedGroupKFold(split.folds)
        _, groups = _encode(dataset, split.group, "data.validation.group", eligible)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # A rare class need not reach every fold.
            _, chosen = list(splitter.split(eligible, targets[eligible], groups))[split.fold]
    except ValueError as error:
        raise UserError(f"data.validation: too few samples per class for {split.folds} folds: {error}") from None
    if len(chosen) in (0, len(eligible)):
        raise UserError(f"data.validation: {split.group} has too few values for {split.folds} folds.")
    held_out = np.zeros(len(targets), bool)
    held_out[eligible[chosen]] = True
    return held_out
