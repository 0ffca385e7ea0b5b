"""Runs on the same samples: which is best, by how much, and whether a blend or a temperature does better."""

from dataclasses import dataclass, replace

import numpy as np

from dualtrain.evaluation.blending import Blend, best_blends
from dualtrain.evaluation.bootstrap import Estimate
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.evaluation.findings import BlendScore, Evaluation, RunScore, Slice, Temperature
from dualtrain.evaluation.metrics import lower_is_better
from dualtrain.evaluation.temperature import fit_temperature, tempered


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
    task, target, first = evaluator.task, evaluator.target, evaluator.task.metric_names[0]
    sign = -1 if lower_is_better(first) else 1
    parts = {name: (rows, evaluator.among(rows)) for name, rows in slices.items()}
    estimates = [evaluator.estimates(entry.scores, entry.thresholds) for entry in entries]
    order = np.argsort([-sign * each[first].value for each in estimates], kind="stable").tolist()

    def scored(entry: Entry, own: dict[str, Estimate]) -> RunScore:
        by = {
            name: Slice(len(rows), part.intervals(part.estimates(entry.scores[rows], entry.thresholds[rows])))
            for name, (rows, part) in parts.items()
        }
        gaps = {name: estimate.gap(estimates[order[0]][name]) for name, estimate in own.items()}
        return RunScore(entry.name, evaluator.intervals(own), gaps, by)

    # What is fitted on all samples, and then what is fitted without each part.
    fits = [(Blend(np.eye(len(entries))[order[0]]), entries[order[0]].scores)] * (evaluator.cases.parts.max() + 2)
    fits[0] = fits[0][0], entries[order[0]].to_fit
    blend_score = temperature = None
    if len(entries) > 1 and task.kind != "retrieval":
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
    if task.kind not in ("regression", "retrieval"):
        temperature = _temperature(evaluator, [scores for _, scores in fits])
        blend = replace(blend, temperature=temperature.value if temperature.used else 1.0)
    runs = [scored(entries[place], estimates[place]) for place in order]
    threshold = evaluator.threshold(tempered(target, scores, blend.temperature))
    return Evaluation(len(scores), evaluator.cases.unit_count, runs, blend_score, temperature, threshold), blend


def _held_out(evaluator: Evaluator, tables: list[np.ndarray]) -> np.ndarray:
    """Each part's rows, from the table that was fitted without them."""
    scores = np.empty_like(tables[0])
    for part, table in enumerate(tables):
        scores[evaluator.cases.parts == part] = table[evaluator.cases.parts == part]
    return scores


def _temperature(evaluator: Evaluator, tables: list[np.ndarray]) -> Temperature:
    target, parts = evaluator.target, evaluator.cases.parts
    whole, *others = (
        fit_temperature(target, evaluator.y_true[parts != part], table[parts != part])
        for part, table in enumerate(tables, -1)
    )
    plain = _held_out(evaluator, tables[1:])
    calibrated = plain.copy()
    for part, value in enumerate(others):
        calibrated[parts == part] = tempered(target, plain[parts == part], value)
    before, after = (evaluator.estimate("loss", scores, np.empty(0)) for scores in (plain, calibrated))
    return Temperature(whole, after.interval(), (after - before).interval(), after.value < before.value)
