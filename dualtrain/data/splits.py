"""Which samples are trained on and which are held out. Nothing here follows `run.seed`, so that seeds compare."""

import warnings
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.groups import Link, SplitRules, column_links, fixed_links, joined
from dualtrain.data.leaks import Leak, without_leaks
from dualtrain.data.lineage import Identities, Usage
from dualtrain.data.randomness import Stream, random_bits
from dualtrain.data.roles import plain_split, role_of_a_split
from dualtrain.data.tables.cells import categories, groups
from dualtrain.errors import UserError, quoted
from dualtrain.recipe.schema import Data, Validation

MAX_FOLDS = 100


def each_fold(dataset: Dataset, validation: Validation) -> list[Validation]:
    """The splits that `fold: all` stands for."""
    if validation.column is None:
        return [validation.model_copy(update={"fold": fold}) for fold in range(validation.folds or 0)]
    values, _ = categories(dataset.column(validation.column).filter(~dataset.training_only))
    if not 2 <= len(values) <= MAX_FOLDS:
        raise UserError(f"data.validation: {validation.column} has {len(values)} values, not 2 to {MAX_FOLDS} folds.")
    return [validation.model_copy(update={"fold": 0, "value": value}) for value in values]


def one_fold(dataset: Dataset, validation: Validation) -> Validation:
    """The validation of one fold, with the value that a column's `fold` stands for. `all` gives the first."""
    if validation.value is not None or (validation.column is None and validation.fold != "all"):
        return validation
    splits, number = each_fold(dataset, validation), 0 if validation.fold == "all" else validation.fold
    if number >= len(splits):
        raise UserError(f"data.validation.fold counts from 0, and {validation.column} has {len(splits)} values.")
    return splits[number]


def split(
    dataset: Dataset,
    data: Data,
    rules: SplitRules,
    strata: np.ndarray,
    notes: list[str],
    ancestors: Sequence[Usage] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """The training and the validation samples. `ancestors` are the runs that the first weights come from."""
    validation = data.validation and one_fold(dataset, data.validation)
    eligible = np.flatnonzero(~dataset.training_only)  # So that such a source leaves the folds as they are.
    units = np.arange(len(strata)) if validation is None else fold_units(dataset, validation, rules)
    folds, held_out = np.full(len(strata), -1), np.zeros(len(strata), bool)
    if validation is not None and validation.column is not None:
        folds[eligible], chosen = folds_by_column(dataset, validation, eligible)
        held_out = folds == chosen
    elif validation is not None:
        folds[eligible] = _by_folds(validation, strata[eligible], units[eligible], rules.open_set)
        held_out = folds == validation.fold
        if held_out.sum() in (0, len(eligible)):
            raise UserError(
                f"data.validation: the samples form only {len(np.unique(units[eligible]))} groups by "
                f"{', '.join(validation.groups) or 'their content'}, too few to fill {validation.folds} folds. "
                "Use fewer folds, or a column of your own folds, or set data.validation=null to train without a score."
            )
        if ancestors and validation.leaks != "allow":
            held_out = _as_ancestors_did(dataset, validation, held_out, units, ancestors)
    kept = np.ones(len(strata), bool)
    if data.fraction < 1:
        if rules.pool_by and not (validation and validation.group):
            units = units + len(units)
            units[eligible] = groups(dataset, rules.pool_by, "task.pool_by", eligible)[1]
        kept = _subset(data.fraction, folds, strata, units, every_stratum=not rules.open_set)
    trained, held_out = kept & ~held_out, kept & held_out
    if validation is not None:
        trained, held_out = without_leaks(dataset, data, rules, trained, held_out, ancestors, notes)
    return np.flatnonzero(trained).astype(np.int32), np.flatnonzero(held_out).astype(np.int32)


def rarest_labels(truth: np.ndarray) -> np.ndarray:
    """The place of each sample's rarest label, as its stratum. Samples without a label form one more."""
    present = truth >= 0.5
    rarity = np.where(present, present.sum(0, dtype=np.int32), np.int32(len(truth) + 1))
    return np.where(present.any(1), rarity.argmin(1), truth.shape[1]).astype(np.int32)


def fold_units(dataset: Dataset, validation: Validation, rules: SplitRules) -> np.ndarray:
    """A number for each sample. Those that share one go into one fold."""
    units, eligible = np.arange(len(dataset)), ~dataset.training_only
    owners = np.where(np.append(eligible, False)[dataset.owners], dataset.owners, -1)
    links = column_links(dataset, validation.groups)
    if validation.leaks == "allow":  # The cells count as they are written.
        links = [Link(name, categories(dataset.image_column(name))[1]) for name in validation.groups]
    if links:
        # Groups are numbered in the order of their cells, so that the folds don't follow the order of the rows.
        codes = links[0].codes
        known = np.flatnonzero((owners >= 0) & (codes >= 0))
        units += int(dataset.view_counts.sum())  # `_subset` draws by these numbers, so stored runs depend on them.
        units[owners[known]] = np.unique(codes[known], return_inverse=True)[1]
    return joined(units, owners, links + ([] if validation.leaks == "allow" else fixed_links(dataset, rules)))


def _as_ancestors_did(
    dataset: Dataset, validation: Validation, drawn: np.ndarray, units: np.ndarray, ancestors: Sequence[Usage]
) -> np.ndarray:
    """Hold out what the parent held out, and nothing that an ancestor trained on. Only new samples go by `drawn`."""
    identities, parent = Identities.of(dataset), ancestors[0]
    validated = identities.validated_by(parent)
    same_fold = (validation.fold, validation.folds) == parent.folds if parent.folds else validation.fold == 0
    if validated.any() and not same_fold:
        return drawn  # Which leaks, and is dealt with as `leaks` says.
    seen = identities.trained_by_any(ancestors)
    held_out = (drawn | np.isin(units, units[validated])) & ~np.isin(units, units[seen]) & ~dataset.training_only
    if not held_out.any():
        raise Leak(
            f"{parent.run} or a run before it was trained on every sample that could be held out, or on its patient "
            "or a copy, so no score would be true. Add new samples, or set data.validation=null to train without a "
            "score. If the score may flatter, set data.validation.leaks=allow."
        )
    return held_out


def folds_by_column(dataset: Dataset, validation: Validation, eligible: np.ndarray) -> tuple[np.ndarray, int]:
    """The fold of each of the `eligible` rows, and the fold that is held out."""
    values, codes = categories(dataset.column(validation.column or "").take(eligible))
    if validation.value == "" and (codes < 0).any():
        return np.where(codes < 0, len(values), codes), len(values)
    if validation.value not in values:
        raise UserError(
            f"data.validation: no sample's {validation.column} is {validation.value!r}. It holds {quoted(values, 10)}."
        )
    chosen = values.index(validation.value)
    if validation.leaks != "allow" and role_of_a_split(validation.value):  # `Val` and `valid` mean `val`.
        meant = plain_split(validation.value)
        alike = [code for code, value in enumerate(values) if plain_split(value) == meant]
        codes = np.where(np.isin(codes, alike), chosen, codes)
    return codes, chosen


def _by_folds(validation: Validation, strata: np.ndarray, units: np.ndarray, identities: bool) -> np.ndarray:
    arrays = (each.astype(np.int64).tobytes() for each in (strata, units))
    return _drawn_folds(validation.folds or 0, validation.group is not None, identities, *arrays)


@lru_cache(maxsize=1)
def _drawn_folds(count: int, grouped: bool, identities: bool, strata_bytes: bytes, unit_bytes: bytes) -> np.ndarray:
    """All folds share one draw, which takes tens of seconds for 50,000 groups."""
    # Imported here because it takes a second, which a split by column need not pay.
    from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

    strata, units = np.frombuffer(strata_bytes, np.int64), np.frombuffer(unit_bytes, np.int64)
    if grouped and len(np.unique(units)) < count:
        return np.full(len(strata), -1)
    # Without groups, nearly every unit is one sample, and its first sample stands for it.
    firsts, members = np.unique(np.arange(len(units)) if grouped else units, return_index=True, return_inverse=True)[1:]
    strata = strata[firsts]
    # Thousands of identities with a few images each can't be balanced, and grouped it would take hours.
    if identities and (grouped or np.bincount(strata).max() < count):
        splitter = GroupKFold(count) if grouped else KFold(count, shuffle=True, random_state=0)
    else:
        splitter = StratifiedGroupKFold(count) if grouped else StratifiedKFold(count, shuffle=True, random_state=0)
    folds = np.full(len(strata), -1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # A rare class need not reach every fold.
            for fold, (_, chosen) in enumerate(splitter.split(strata, strata, units if grouped else None)):
                folds[chosen] = fold
    except ValueError as error:
        raise UserError(f"data.validation: too few samples per class for {count} folds: {error}") from None
    return folds[members]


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
