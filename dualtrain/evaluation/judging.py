"""Which validation samples were wrong, by the threshold and the pools that the metrics use."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualtrain.data.targets import LabelSpace
from dualtrain.evaluation.metrics import compared
from dualtrain.evaluation.scores import as_scores, decide, describe
from dualtrain.recipe.task import Task

_CONFUSED_CLASSES = 20


@dataclass(frozen=True)
class Judged:
    truth: list[str]
    decisions: list[str]
    errors: np.ndarray
    """How wrong each sample's decision is, from 0."""
    confusion: dict[str, Any] | None = None
    curves: Callable[[], dict[str, Any]] = dict
    """Made only for the last validation."""


def judge(
    task: Task,
    target: LabelSpace,
    truth: np.ndarray,
    scores: np.ndarray,
    readable: np.ndarray,
    pools: np.ndarray | None,
    threshold: float,
) -> Judged:
    """`pools` are those of the readable samples."""
    decisions, actual = decide(target, scores, threshold), describe(target, truth)
    perfect = as_scores(target, truth)
    blank = np.isnan(perfect)
    filled = np.where(blank, scores, perfect)  # What is said of a blank label is never wrong.
    wrong = np.not_equal(decisions, decide(target, filled, threshold) if blank.any() else actual)
    errors = np.abs(scores - filled).sum(1) * wrong * readable

    def drawn() -> dict[str, Any]:
        from dualtrain.evaluation.curves import curves

        return curves(target, *compared(task, target, truth[readable], scores[readable], pools))

    if target.kind not in ("multiclass", "binary"):
        return Judged(actual, decisions, errors, None, drawn)
    if pools is None:
        counted = readable & ~blank.any(1)
        pairs = Counter((real, said) for real, said, counts in zip(actual, decisions, counted, strict=True) if counts)
    else:
        perfect, pooled = compared(task, target, truth[readable], scores[readable], pools)
        known = ~np.isnan(perfect).any(1)
        pairs = Counter(zip(decide(target, perfect[known]), decide(target, pooled[known], threshold), strict=True))
    blame = Counter(name for pair in pairs.elements() if pair[0] != pair[1] for name in pair)
    most = set(sorted(target.names, key=lambda name: -blame[name])[:_CONFUSED_CLASSES])
    shown = [name for name in target.names if name in most]
    confusion = {
        "classes": shown,
        "counts": [[pairs[real, said] for said in shown] for real in shown],
        "all_classes": len(target.names),
        "threshold": threshold if target.kind == "binary" else None,
        "pool_by": task.pool_by,
    }
    return Judged(actual, decisions, errors, confusion, drawn)
