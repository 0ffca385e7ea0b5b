"""Which validation samples were wrong, by the thresholds and the pools that the metrics use."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dualtrain.evaluation.assessing import Assessor
from dualtrain.evaluation.curves import curves
from dualtrain.evaluation.definitions import YES_OR_NO
from dualtrain.evaluation.metrics import compared
from dualtrain.evaluation.retrieval import NEW, Matches
from dualtrain.evaluation.scores import decide, describe

_CONFUSED_CLASSES = 20


@dataclass(frozen=True)
class Judged:
    truth: list[str]
    decisions: list[str]
    errors: np.ndarray
    """How wrong each sample's decision is, from 0."""
    confusion: dict[str, Any] | None
    curves: dict[str, Any]


def judge(assessor: Assessor, scores: np.ndarray, held_out: np.ndarray) -> Judged:
    """The mistakes are those of `scores`, which the final weights gave. The figures are those of `held_out`."""
    task, target, cases = assessor.task, assessor.target, assessor.cases
    if task.kind in YES_OR_NO:  # Thresholds are tuned for F1, whichever metrics the recipe names.
        assessor = replace(assessor, task=task.model_copy(update={"metrics": ["f1"]}))
    thresholds = assessor.held_out_thresholds(scores)
    if task.kind == "retrieval":
        matches = Matches.of_table(scores).with_new(thresholds)
        actual = [task.new_label if each == NEW else target.names[int(each)] for each in cases.truth[:, 0]]
        errors = assessor.losses(scores, thresholds) * (2 + matches.similarities[:, 0])
        return Judged(actual, matches.texts(target.names, task.new_label), errors, None, {})
    decisions, actual = decide(target, scores, thresholds), describe(target, cases.truth)
    blank = np.isnan(assessor.perfect)
    filled = np.where(blank, scores, assessor.perfect)  # What is said of a blank label is never wrong.
    wrong = np.not_equal(decisions, decide(target, filled, thresholds) if blank.any() else actual)
    perfect, pooled = compared(task, target, cases.truth, held_out, cases.members)
    confusion = _confusion(assessor, held_out, perfect, pooled) if target.kind in ("multiclass", "binary") else None
    return Judged(actual, decisions, np.abs(scores - filled).sum(1) * wrong, confusion, curves(target, perfect, pooled))


def _confusion(assessor: Assessor, scores: np.ndarray, perfect: np.ndarray, pooled: np.ndarray) -> dict[str, Any]:
    target, known = assessor.target, ~np.isnan(perfect).any(1)
    thresholds = assessor.held_out_thresholds(scores)[assessor.firsts][known]
    pairs = Counter(zip(decide(target, perfect[known]), decide(target, pooled[known], thresholds), strict=True))
    blame = Counter(name for pair in pairs.elements() if pair[0] != pair[1] for name in pair)
    most = set(sorted(target.names, key=lambda name: -blame[name])[:_CONFUSED_CLASSES])
    shown = [name for name in target.names if name in most]
    return {
        "classes": shown,
        "counts": [[pairs[real, said] for said in shown] for real in shown],
        "all_classes": len(target.names),
        "cross_fitted": target.kind == "binary",
        "pool_by": assessor.task.pool_by,
    }
