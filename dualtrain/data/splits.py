"""Which samples are trained on and which are held out. Nothing here follows `run.seed`, so that seeds compare."""

import warnings

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.randomness import Stream, random_bits
from dualtrain.data.tables.cells import categories, groups
from dualtrain.errors import UserError, quoted
from dualtrain.recipe.schema import Data, Validation
from dualtrain.recipe.task import Task

MAX_FOLDS = 100


def each_fold(dataset: Dataset, validation: Validation) -> list[Validation]:
    """The splits that `fold: all` stands for."""
    if validation.column is None:
        return [validation.model_copy(update={"fold": fold}) for fold in range(validation.folds or 0)]
    values, _ = categories(dataset.column(validation.column).filter(~dataset.training_only))
    if not 2 <= len(values) <= MAX_FOLDS:
        raise UserError(f"data.validation: {validation.column} has {len(values)} values, not 2 to {MAX_FOLDS} folds.")
    return [validation.model_copy(update={"fold": 0, "value": value}) for value in values]


def split(
    dataset: Dataset, data: Data, task: Task, strata: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The training and the validation samples. Of all folds, the first is taken."""
    validation = data.validation
    if validation is not None and validation.fold == "all":
        validation = each_fold(dataset, validation)[0]
    eligible = np.flatnonzero(~dataset.training_only)  # So that such a source leaves the folds as they are.
    members = np.arange(len(strata))
    if validation is not None and validation.group is not None:
        members += len(members)
        members[eligible] = groups(dataset, [validation.group], "data.validation.group", eligible)[1]
    elif task.pool_by and data.fraction < 1:
        members += len(members)
        members[eligible] = groups(dataset, task.pool_by, "task.pool_by", eligible)[1]
    folds, held_out = np.full(len(strata), -1), np.zeros(len(strata), bool)
    if validation is not None and validation.column is not None:
        folds[eligible], chosen = _by_column(dataset, validation, eligible)
        held_out = folds == chosen
        if validation.group and len(shared := np.flatnonzero(held_out & np.isin(members, members[~held_out]))):
            raise UserError(
                f"data.validation: {validation.group} {dataset.column(validation.group)[shared[0]]} is on both sides "
                f"of the split by {validation.column}. Mend that column, or use folds."
            )
    elif validation is not None:
        folds[eligible] = _by_folds(validation, strata[eligible], members[eligible], task.kind == "retrieval")
        held_out = folds == validation.fold
        if held_out.sum() in (0, len(eligible)):
            raise UserError(f"data.validation: {validation.group} has too few values for {validation.folds} folds.")
    kept = np.ones(len(strata), bool)
    if data.fraction < 1:
        kept = _subset(data.fraction, folds, strata, members, every_stratum=task.kind != "retrieval")
    if validation is not None and validation.group is not None and dataset.rules > 1:
        cells = categories(dataset.column(validation.group))[1]
        if (related := kept & dataset.training_only & np.isin(cells, cells[held_out])).any():
            kept &= ~related
            notes.append(
                f"{related.sum():,} training_only samples, such as {dataset.ids[related.argmax()]}, are left out, "
                f"since their {validation.group} is validated on."
            )
    return np.flatnonzero(kept & ~held_out).astype(np.int32), np.flatnonzero(kept & held_out).astype(np.int32)


def _by_column(dataset: Dataset, validation: Validation, eligible: np.ndarray) -> tuple[np.ndarray, int]:
    values, codes = categories(dataset.column(validation.column or "").take(eligible))
    if validation.value == "" and (codes < 0).any():
        return np.where(codes < 0, len(values), codes), len(values)
    if validation.value not in values:
        raise UserError(
            f"data.validation: no sample's {validation.column} is {validation.value!r}. It holds {quoted(values, 10)}."
        )
    return codes, values.index(validation.value)


def _by_folds(validation: Validation, strata: np.ndarray, members: np.ndarray, identities: bool) -> np.ndarray:
    # Imported here because it takes a second, which a split by column need not pay.
    from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

    count, grouped = validation.folds or 0, validation.group is not None
    # Thousands of identities with a few images each can't be balanced, and grouped it would take hours.
    if identities and (grouped or np.bincount(strata).max() < count):
        splitter = GroupKFold(count) if grouped else KFold(count, shuffle=True, random_state=0)
    else:
        splitter = StratifiedGroupKFold(count) if grouped else StratifiedKFold(count, shuffle=True, random_state=0)
    folds = np.full(len(strata), -1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # A rare class need not reach every fold.
            for fold, (_, chosen) in enumerate(splitter.split(strata, strata, members if grouped else None)):
                folds[chosen] = fold
    except ValueError as error:
        raise UserError(f"data.validation: too few samples per class for {count} folds: {error}") from None
    return folds


def _subset(
    fraction: float, folds: np.ndarray, strata: np.ndarray, members: np.ndarray, every_stratum: bool
) -> np.ndarray:
    """Evenly spaced groups, from a list sorted by fold and by the class of each group's rarest sample."""
    by_rarity = np.argsort(np.bincount(strata)[strata], kind="stable")
    names, first = np.unique(members[by_rarity], return_index=True)
    fold, stratum = folds[by_rarity[first]], strata[by_rarity[first]]
    order = np.lexsort((random_bits(Stream.SUBSET, names), stratum, fold))
    places = np.arange(len(order))
    if every_stratum:  # Counting afresh in each, so that its first is taken.
        starts = np.r_[True, (np.diff(fold[order]) != 0) | (np.diff(stratum[order]) != 0)]
        places -= np.maximum.accumulate(places * starts)
    taken = np.floor(places * fraction) > np.floor((places - 1) * fraction)
    return np.isin(members, names[order[taken]])
