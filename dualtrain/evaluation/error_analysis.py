"""Error analysis: which validation samples were wrong. The worst come first, which finds wrong labels."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dualtrain.evaluation.comparing import Entry
from dualtrain.evaluation.curves import curves
from dualtrain.evaluation.definitions import YES_OR_NO
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.evaluation.metrics import compared
from dualtrain.evaluation.retrieval import NEW, RANKS, Matches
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


def judge(evaluator: Evaluator, scores: np.ndarray, held_out: np.ndarray) -> Judged:
    """The mistakes are those of `scores`, which the final weights gave. The figures are those of `held_out`."""
    task, target, cases = evaluator.task, evaluator.target, evaluator.cases
    if task.kind in YES_OR_NO:  # Thresholds are tuned for F1, whichever metrics the recipe names.
        evaluator = replace(evaluator, task=task.model_copy(update={"metrics": ["f1"]}))
    thresholds = evaluator.held_out_thresholds(scores)
    if task.kind == "retrieval":
        matches = Matches.of_table(scores).with_new(thresholds)
        actual = [task.new_label if each == NEW else target.names[int(each)] for each in cases.truth[:, 0]]
        errors = evaluator.losses(scores, thresholds) * (2 + matches.similarities[:, 0])
        return Judged(actual, matches.texts(target.names, task.new_label), errors, None, {})
    decisions, actual = decide(target, scores, thresholds), describe(target, cases.truth)
    blank = np.isnan(evaluator.y_true)
    filled = np.where(blank, scores, evaluator.y_true)  # What is said of a blank label is never wrong.
    wrong = np.not_equal(decisions, decide(target, filled, thresholds) if blank.any() else actual)
    y_true, pooled = compared(task, target, cases.truth, held_out, cases.members)
    confusion = _confusion(evaluator, held_out, y_true, pooled) if target.kind in ("multiclass", "binary") else None
    return Judged(actual, decisions, np.abs(scores - filled).sum(1) * wrong, confusion, curves(target, y_true, pooled))


def _confusion(evaluator: Evaluator, scores: np.ndarray, y_true: np.ndarray, pooled: np.ndarray) -> dict[str, Any]:
    target, known = evaluator.target, ~np.isnan(y_true).any(1)
    thresholds = evaluator.held_out_thresholds(scores)[evaluator.firsts][known]
    pairs = Counter(zip(decide(target, y_true[known]), decide(target, pooled[known], thresholds), strict=True))
    blame = Counter(name for pair in pairs.elements() if pair[0] != pair[1] for name in pair)
    most = set(sorted(target.names, key=lambda name: -blame[name])[:_CONFUSED_CLASSES])
    shown = [name for name in target.names if name in most]
    return {
        "classes": shown,
        "counts": [[pairs[real, y_pred] for y_pred in shown] for real in shown],
        "all_classes": len(target.names),
        "cross_fitted": target.kind == "binary",
        "pool_by": evaluator.task.pool_by,
    }


def worst_first(evaluator: Evaluator, entries: list[Entry], best: str, first_fold: int = 0) -> pa.Table:
    """A table of each sample's truth and scores, the worst first.

    Several runs give their mean scores, since a wrong label is one that all of them contradict.
    """
    task, target, cases = evaluator.task, evaluator.target, evaluator.cases
    entry = next(each for each in entries if each.name == best)
    if task.kind == "retrieval":
        matches, losses = (
            Matches.of_table(entry.scores).with_new(entry.thresholds),
            evaluator.losses(entry.scores, entry.thresholds),
        )
        truth = [task.new_label if each == NEW else target.names[int(each)] for each in cases.truth[:, 0]]
        y_pred, names, scores = matches.texts(target.names, task.new_label), list(RANKS), matches.similarities
    else:
        scores, names = np.mean([each.scores for each in entries], 0), target.names
        truth, y_pred, losses = (
            describe(target, cases.truth),
            decide(target, scores),
            evaluator.losses(scores, entry.thresholds),
        )
    groups = np.where(cases.groups == "", [pool.replace("\t", "_") for pool in cases.pools], cases.groups)
    columns = {
        "id": cases.ids,
        "truth": truth,
        "prediction": y_pred,
        "loss": losses,
        "fold": cases.folds + first_fold,
        "group": groups,
    }
    columns |= {f"score_{name}": column for name, column in zip(names, scores.T, strict=True)}
    return pa.table(columns).take(np.argsort(-losses, kind="stable"))
