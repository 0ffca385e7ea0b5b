"""The metrics of some scores on labelled samples, each with its values in the same draws."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dualtrain.arguments import name_of
from dualtrain.data.targets import LabelSpace
from dualtrain.evaluation.bootstrap import TAIL, Draws, Estimate, Interval
from dualtrain.evaluation.bootstrap_metrics import resampled
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.definitions import YES_OR_NO, yes_or_no
from dualtrain.evaluation.metrics import compared, for_each_target, is_share, one_metric, tuned_threshold
from dualtrain.evaluation.retrieval import Matches, best_threshold
from dualtrain.evaluation.scores import as_scores, sample_losses
from dualtrain.recipe.task import Task


@dataclass(frozen=True)
class Evaluator:
    """Computes a task's metrics and their intervals on labelled samples.

    For retrieval, the scores are a `Matches.table`.
    """

    task: Task
    target: LabelSpace
    cases: Cases

    @cached_property
    def y_true(self) -> np.ndarray:
        return as_scores(self.target, self.cases.truth)

    @cached_property
    def _draws(self) -> Draws:
        return Draws.bootstrap(self.cases)

    @cached_property
    def firsts(self) -> np.ndarray:
        """A sample of each row that the metrics count."""
        members = self.cases.members
        return np.arange(len(self.cases)) if members is None else np.unique(members, return_index=True)[1]

    def among(self, rows: np.ndarray) -> "Evaluator":
        return replace(self, cases=self.cases.take(rows))

    def threshold(self, scores: np.ndarray, without: int | None = None) -> float | None:
        """The best on all samples, or `without` one part. None for a task that has none."""
        if self.task.kind not in (*YES_OR_NO, "retrieval"):
            return None
        if not (rows := self.cases.parts != without).any():
            return 0.5
        if self.task.kind == "retrieval":
            return best_threshold(Matches.of_table(scores[rows]), self.cases.truth[rows, 0])
        return tuned_threshold(self.target, *(part[rows[self.firsts]] for part in self._compared(scores)))

    def held_out_thresholds(self, scores: np.ndarray | list[np.ndarray]) -> np.ndarray:
        """Each sample's cross-fitted threshold: the best on the other parts. A list has scores for each part."""
        if not (self.task.kind == "retrieval" or (self.task.kind in YES_OR_NO and "f1" in self.task.metric_names)):
            return np.full(len(self.cases), 0.5)
        parts = self.cases.parts
        tables = scores if isinstance(scores, list) else [scores] * (parts.max() + 1)
        return np.array([self.threshold(table, part) for part, table in enumerate(tables)])[parts]

    def measure(self, scores: np.ndarray) -> dict[str, float]:
        """The task's metrics but `loss`, with cross-fitted thresholds. One that the samples leave undefined is NaN."""
        names = [name for name in self.task.metric_names if name != "loss"]
        of_targets = for_each_target(names, self.target)
        if not np.isfinite(scores).all():
            return dict.fromkeys([*map(str, names), *of_targets], math.nan)
        thresholds = self.held_out_thresholds(scores)
        values = {str(name): self.value(name, scores, thresholds) for name in names}
        for label, (name, place, part) in of_targets.items():
            values[label] = self._of_target(place, part).value(name, scores[:, place], thresholds)
        return values

    def tuned(self, scores: np.ndarray) -> dict[str, float]:
        """The `threshold` for new data, which is the best on all samples. Empty for a task that has none."""
        threshold = self.threshold(scores) if np.isfinite(scores).all() else None
        return {} if threshold is None else {"threshold": threshold}

    def value(self, name: str, scores: np.ndarray, thresholds: np.ndarray) -> float:
        """One metric, without the work that its interval takes."""
        if name == "loss" or self.task.kind == "retrieval":
            values = self._of_samples(name, scores, thresholds)
            return math.nan if np.isnan(values).all() else float(np.nanmean(values))
        name, y_true, scores = self._decided(name, scores, thresholds)
        return one_metric(name, self.target, y_true, scores)

    def losses(self, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Each sample's loss. For retrieval, that is what it lacks of a MAP@5 of 1."""
        if self.task.kind == "retrieval":
            return 1 - Matches.of_table(scores).with_new(thresholds).precisions(self.cases.truth[:, 0])
        return sample_losses(self.target, self.y_true, scores)

    def estimate(self, name: str, scores: np.ndarray, thresholds: np.ndarray) -> Estimate:
        if name == "loss" or self.task.kind == "retrieval":
            means = self._draws.means(self._of_samples(name, scores, thresholds)[:, None])[:, 0]
            return Estimate(float(means[0]), means)
        name, y_true, scores = self._decided(name, scores, thresholds)
        return Estimate(
            one_metric(name, self.target, y_true, scores),
            resampled(name, self.target, y_true, scores, self._draws.of_rows(self.firsts)),
        )

    def _of_samples(self, name: str, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Each sample's loss, or for retrieval its precision."""
        losses = self.losses(scores, thresholds)
        return losses if name == "loss" else 1 - losses

    def _decided(self, name: str, scores: np.ndarray, thresholds: np.ndarray) -> tuple[str, np.ndarray, np.ndarray]:
        """The metric to compute and its pooled arguments. F1 takes decisions, and of those pF1 is F1."""
        y_true, scores = self._compared(scores)
        if name == "f1" and self.task.kind in YES_OR_NO:
            return "pf1", y_true, (scores >= thresholds[self.firsts, None]).astype(np.float64)
        return name, y_true, scores

    def estimates(self, scores: np.ndarray, thresholds: np.ndarray) -> dict[str, Estimate]:
        found = {str(name): self.estimate(name, scores, thresholds) for name in self.task.metric_names}
        for label, (name, place, part) in for_each_target(self.task.metric_names, self.target).items():
            found[label] = self._of_target(place, part).estimate(name, scores[:, place], thresholds)
        return found

    def intervals(self, estimates: dict[str, Estimate]) -> dict[str, Interval]:
        names = self.task.metric_names
        metrics = {label: each[0] for label, each in for_each_target(names, self.target).items()}
        metrics |= {str(name): name for name in names}
        return {label: self._interval(metrics.get(label, label), each) for label, each in estimates.items()}

    def _of_target(self, place: slice, part: LabelSpace) -> "Evaluator":
        return Evaluator(self.task, part, replace(self.cases, truth=self.cases.truth[:, place]))

    def without_each_part(self, scores: np.ndarray) -> np.ndarray:
        """What a choice goes by: the first metric on all samples, and then without each part in turn."""
        name, draws = self.task.metric_names[0], Draws.leaving_out(self.cases.parts)
        if self.task.kind == "retrieval":
            cuts = (self.threshold(scores, part) for part in range(-1, len(draws.weights) - 1))
            losses = np.column_stack([self.losses(scores, np.full(len(scores), cut)) for cut in cuts])
            return 1 - draws.means(losses).diagonal()
        if name == "loss":
            return draws.means(sample_losses(self.target, self.y_true, scores)[:, None])[:, 0]
        return resampled(name, self.target, *self._compared(scores), draws.of_rows(self.firsts))

    def _compared(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.cases.members is None:
            return self.y_true, scores
        return compared(self.task, self.target, self.cases.truth, scores, self.cases.members)

    def _interval(self, name: str, estimate: Estimate) -> Interval:
        """No draw holds a mistake that the samples lack. So a flawless share gets the binomial's exact bound."""
        interval = estimate.interval()
        if not is_share(name):
            return interval
        unseen = 1 - TAIL ** (1 / self._witnesses(name)) if interval.high - interval.low < 1e-6 else 0
        low, high = np.clip([interval.low - unseen, interval.high + unseen], 0, 1).tolist()
        return Interval(interval.value, low, high)

    def _witnesses(self, name: str) -> int:
        """The units in which a mistake could have shown: for most metrics, those of the rarest class."""
        if name_of(name) in ("accuracy", "map5", "top_k"):
            return self.cases.unit_count
        truth = yes_or_no(self.target, self.y_true, self.y_true)[0]
        known = ~np.isnan(self.y_true[:, -truth.shape[1] :])
        sides = np.hstack([truth & known, ~truth & known]).T
        return min((len(set(self.cases.units[column])) for column in sides if column.any()), default=1)
