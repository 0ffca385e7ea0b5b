"""Scores with blank labels, or of several targets, as plain problems. A metric is the mean of theirs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dualtrain.data.targets import LabelSpace

_OVER_ALL_CELLS = ("accuracy", "f1", "pf1")
ALL = slice(None)


class Piece(NamedTuple):
    target: LabelSpace
    y_true: np.ndarray
    scores: np.ndarray
    rows: np.ndarray | slice
    """From which its own were taken."""


def pieces(metric: str, target: LabelSpace, y_true: np.ndarray, scores: np.ndarray) -> Iterator[Piece]:
    known = ~np.isnan(y_true)
    if target.kind == "multitarget":
        for place, part in target.parts:
            yield from pieces(metric, part, y_true[:, place], scores[:, place])
    elif known.all() and not (metric == "kappa" and target.kind == "regression"):
        yield from [Piece(target, y_true, scores, ALL)] * bool(len(y_true))
    elif target.kind == "multilabel" and metric in _OVER_ALL_CELLS:
        yield from [Piece(target, y_true[known, None], scores[known, None], known.nonzero()[0])] * bool(known.any())
    else:
        columns = [slice(at, at + 1) for at in range(y_true.shape[1])]
        for place in columns if target.kind in ("multilabel", "regression") else [ALL]:
            if len(rows := np.flatnonzero(known[:, place].all(1))):
                yield Piece(
                    replace(target, ranges=target.ranges[place]), y_true[rows, place], scores[rows, place], rows
                )
