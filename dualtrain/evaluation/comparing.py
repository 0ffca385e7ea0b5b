"""Runs on the same samples: which is best, by how much, and whether a blend or a temperature does better."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dualtrain.evaluation.blending import Blend, best_blends
from dualtrain.evaluation.bootstrap import Estimate
from dualtrain.evaluation.evaluator import AveragingEvaluator, Evaluator
from dualtrain.evaluation.findings import BlendScore, Evaluation, RunScore, Slice, Temperature


@dataclass(frozen=True)
class Entry:
    name: str
    scores: np.ndarray
    thresholds: np.ndarray
    """For each sample, one that was not fitted on it."""
    final: np.ndarray | None = None
    """The final weights' own scores, where these samples chose their epoch and `scores` are therefore cross-fitted."""

    @property
    def to_fit(self) -> np.ndarray:
        """What a blend, a temperature or a threshold for new data is fitted on."""
        return self.scores if self.final is None else self.final


def compare(evaluator: Evaluator, entries: list[Entry], slices: dict[str, np.ndarray]) -> tuple[Evaluation, Blend]:
    """`slices` are rows by name. The blend's weights are in the order of `entries`."""
    first, sign = str(evaluator.metric_names[0]), evaluator.sign
    subsets = {name: (rows, evaluator.among(rows)) for name, rows in slices.items()}
    estimates = [evaluator.estimates(entry.scores, entry.thresholds) for entry in entries]
    order = np.argsort([-sign * each[first].value for each in estimates], kind="stable").tolist()

    def scored(entry: Entry, own: dict[str, Estimate]) -> RunScore:
        by = {
            name: Slice(len(rows), subset.intervals(subset.estimates(entry.scores[rows], entry.thresholds[rows])))
            for name, (rows, subset) in subsets.items()
        }
        gaps = {name: estimate.gap(estimates[order[0]][name]) for name, estimate in own.items()}
        return RunScore(entry.name, evaluator.intervals(own), gaps, by)

    # What is fitted on all samples, and then what is fitted without each fold.
    fits = [(Blend(np.eye(len(entries))[order[0]]), entries[order[0]].scores)] * (evaluator.cases.cross_folds.max() + 2)
    fits[0] = fits[0][0], entries[order[0]].to_fit
    blend_score = temperature = None
    if len(entries) > 1 and isinstance(evaluator, AveragingEvaluator):
        fits = list(best_blends(evaluator, [entry.scores for entry in entries]))
        if any(entry.final is not None for entry in entries):
            fits[0] = next(best_blends(evaluator, [entry.to_fit for entry in entries]))
        held_out = _held_out(evaluator, [scores for _, scores in fits[1:]])
        entry = Entry("blend", held_out, evaluator.held_out_thresholds([scores for _, scores in fits[1:]]))
        own = evaluator.estimates(entry.scores, entry.thresholds)
        constant = np.broadcast_to(np.ma.masked_invalid(evaluator.y_true).mean(0).filled(0), held_out.shape)
        rivals = (
            estimates[order[0]][first],
            evaluator.estimate(first, constant, evaluator.held_out_thresholds(constant)),
        )
        gaps = [own[first].gap(rival) for rival in rivals]
        blend_score = BlendScore(
            **vars(scored(entry, own)),
            method=fits[0][0].method,
            weights=dict(zip((each.name for each in entries), fits[0][0].weights.tolist(), strict=True)),
            gain=all(sign * gap.low > 0 and sign * gap.high > 0 for gap in gaps),
        )
    blend, scores = fits[0]
    if isinstance(evaluator, AveragingEvaluator):
        temperature = _temperature(evaluator, [scores for _, scores in fits])
        if temperature and temperature.used:
            blend, scores = replace(blend, temperature=temperature.value), evaluator.tempered(scores, temperature.value)
    runs = [scored(entries[place], estimates[place]) for place in order]
    threshold = evaluator.threshold(scores)
    return Evaluation(len(scores), evaluator.cases.unit_count, runs, blend_score, temperature, threshold), blend


def worst_first(evaluator: Evaluator, entries: list[Entry], best: str, first_fold: int = 0) -> pa.Table:
    """A table of each sample's truth and scores. The worst come first, which finds wrong labels."""
    cases, place = evaluator.cases, [each.name for each in entries].index(best)
    rows = evaluator.sample_rows([each.scores for each in entries], place, entries[place].thresholds)
    columns = {
        "id": cases.ids,
        "truth": rows.truth,
        "prediction": rows.decisions,
        "loss": rows.losses,
        "fold": cases.folds + first_fold,
        "group": np.where(cases.groups == "", [pool.replace("\t", "_") for pool in cases.pools], cases.groups),
    }
    columns |= {f"score_{name}": column for name, column in rows.scores.items()}
    return pa.table(columns).take(np.argsort(-rows.losses, kind="stable"))


def _held_out(evaluator: Evaluator, tables: list[np.ndarray]) -> np.ndarray:
    """Each fold's rows, from the table that was fitted without them."""
    scores = np.empty_like(tables[0])
    for fold, table in enumerate(tables):
        scores[evaluator.cases.cross_folds == fold] = table[evaluator.cases.cross_folds == fold]
    return scores


def _temperature(evaluator: AveragingEvaluator, tables: list[np.ndarray]) -> Temperature | None:
    folds = evaluator.cases.cross_folds
    whole, *others = (evaluator.fit_temperature(table, folds != fold) for fold, table in enumerate(tables, -1))
    if whole is None:
        return None
    plain = _held_out(evaluator, tables[1:])
    calibrated = plain.copy()
    for fold, value in enumerate(others):
        calibrated[folds == fold] = evaluator.tempered(plain[folds == fold], value or 1)
    before, after = (evaluator.estimate("loss", scores, np.empty(0)) for scores in (plain, calibrated))
    return Temperature(whole, after.interval(), (after - before).interval(), after.value < before.value)
