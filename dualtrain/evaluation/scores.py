"""Scores in their units, pooled, and as predictions."""

import numpy as np

from dualtrain.data.targets import LabelSpace
from dualtrain.units import format_number

_DIGITS_OF_A_SPREAD = 7
UNKNOWN = "?"
LEAST_CHANCE = 3e-8
"""What a float32 score of 1 may still lack of it."""


def in_units(target: LabelSpace, scores: np.ndarray) -> np.ndarray:
    """Bring the result of `to_scores` into the labels' units.

    Values become float64, since float32 can't hold a small spread round a large mean.
    """
    if target.kind != "regression":
        return scores
    values = scores.astype(np.float64) * target.spreads + target.means
    places = _DIGITS_OF_A_SPREAD - np.floor(np.log10(target.spreads)).astype(int)
    return np.stack([column.round(digits) for column, digits in zip(values.T, places, strict=True)], 1)


def decide(target: LabelSpace, scores: np.ndarray, threshold: float | np.ndarray = 0.5) -> list[str]:
    """The column `prediction`. An array holds a threshold for each row."""
    separator = target.separator
    if target.kind == "regression":
        return [separator.join(map(format_number, row)) for row in scores]
    if target.kind == "multilabel":
        present = scores >= np.reshape(threshold, (-1, 1))
        return [separator.join(target.names[label] for label in np.flatnonzero(row)) for row in present]
    if target.kind == "multitarget":
        return list(map(separator.join, zip(*decide_each(target, scores).values(), strict=True)))
    chosen = scores[:, 1] >= threshold if target.kind == "binary" else scores.argmax(1)
    return [target.names[position] for position in chosen.tolist()]


def decide_each(target: LabelSpace, scores: np.ndarray) -> dict[str, list[str]]:
    """The predictions for each column of a multi-target task. Empty for any other task."""
    return {name: describe(part, scores[:, at]) for name, (at, part) in zip(target.columns, target.parts, strict=True)}


def as_scores(target: LabelSpace, truth: np.ndarray) -> np.ndarray:
    """The scores of a model that is never wrong. NaN where a label is blank."""
    if target.indexed:
        return np.where(np.isnan(truth), np.float32(np.nan), truth == np.arange(target.outputs))
    return np.hstack([1 - truth, truth]) if target.kind == "binary" else truth


def sample_losses(target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each sample's loss, with no smoothing, weight or margin. It is NaN for a sample without a label."""
    if target.kind == "regression":
        losses = ((scores - y_true) / target.spreads) ** 2
    else:
        losses = -y_true * np.log(np.maximum(scores, 1e-38))
    if target.kind == "multilabel":
        losses = losses - (1 - y_true) * np.log(np.maximum(1 - scores, LEAST_CHANCE))
    terms = target.outputs if target.kind in ("regression", "multilabel") else len(target.sizes) or 1
    blank = np.isnan(y_true)
    return np.where(blank.all(1), np.nan, np.where(blank, 0, losses).sum(1) / terms)


def describe(target: LabelSpace, truth: np.ndarray) -> list[str]:
    if target.indexed:
        texts = [target.names[position] for position in np.nan_to_num(truth[:, 0]).astype(int).tolist()]
    else:
        texts = decide(target, as_scores(target, truth))
    for row, label in np.argwhere(np.isnan(truth)).tolist() if target.kind == "multilabel" else ():
        texts[row] += f"{target.separator * bool(texts[row])}{target.names[label]}{UNKNOWN}"
    return [UNKNOWN if blank else text for text, blank in zip(texts, np.isnan(truth).all(1).tolist(), strict=True)]


def pooled(values: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
    """One row for each group. `members` holds each row's group, from 0."""
    order = np.argsort(members, kind="stable")
    _, starts, counts = np.unique(members[order], return_index=True, return_counts=True)
    if how == "max":
        return np.maximum.reduceat(values[order], starts)
    return np.add.reduceat(values[order].astype(np.float64), starts) / counts[:, None]


def pooled_truth(values: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
    """Pool each group's labels without the blank ones. NaN where a group has no other."""
    known = pooled(~np.isnan(values), members, how)
    return pooled(np.nan_to_num(values), members, how) / np.where(known, known, np.nan)


def pooled_scores(target: LabelSpace, scores: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
    if target.kind != "binary":
        return pooled(scores, members, how)
    return as_scores(target, pooled(scores[:, 1:], members, how))
