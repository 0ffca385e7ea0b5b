"""`Evaluator`: the metrics of some scores on labelled samples, each with its values in the same bootstrap draws."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from dualtrain.arguments import name_of
from dualtrain.evaluation.bootstrap import TAIL, Draws, Estimate, Interval
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.metric import Metric, plugin_metric
from dualtrain.recipe.task import TaskSection

Self = TypeVar("Self", bound="Evaluator")


class HasMetrics(Protocol):
    metrics: ClassVar[dict[str, Metric]]
    default_metrics: ClassVar[list[str]]


@dataclass(frozen=True)
class ErrorAnalysis:
    """What the report shows of a validation."""

    truth: list[str]
    decisions: list[str]
    errors: np.ndarray
    """How wrong each sample's decision is, from 0."""
    confusion: dict[str, Any] | None = None
    curves: dict[str, Any] = field(default_factory=dict)


class SampleRows(NamedTuple):
    """What `evaluate --out` writes of each sample."""

    truth: list[str]
    decisions: list[str]
    losses: np.ndarray
    scores: dict[str, np.ndarray]


@dataclass(frozen=True)
class Evaluator(ABC):
    """Computes a task's metrics and their intervals on labelled samples. `Task.evaluator` makes one.

    In this class, each metric is the mean of a value for each sample. A threshold is *cross-fitted*: each sample is
    decided at the one that is best on the other folds of `Cases.cross_folds`.
    """

    settings: TaskSection
    cases: Cases
    task: HasMetrics

    @property
    def metric_names(self) -> list[str]:
        """Those to compute. The first decides what is best."""
        return self.settings.metrics or self.task.default_metrics

    @abstractmethod
    def losses(self, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """How badly each sample was predicted. NaN for a sample without a label."""

    @abstractmethod
    def sample_rows(self, tables: list[np.ndarray], best: int, thresholds: np.ndarray) -> SampleRows:
        """Describe each sample, from one or several runs' scores. The `thresholds` are the `best` run's."""

    def sample_values(self, name: str, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Each sample's value of a metric that is their mean."""
        return self.losses(scores, thresholds)

    def analyse(self, scores: np.ndarray, held_out: np.ndarray) -> ErrorAnalysis:
        """The mistakes are those of `scores`, which the final weights gave. The figures are those of `held_out`."""
        rows = self.sample_rows([scores], 0, self.held_out_thresholds(scores))
        return ErrorAnalysis(rows.truth, rows.decisions, rows.losses)

    def threshold(self, scores: np.ndarray, without: int | None = None) -> float | None:
        """The best on all samples, or `without` one fold. None for a task that has none."""
        return None

    @property
    def needs_thresholds(self) -> bool:
        """Whether a metric depends on a tuned threshold."""
        return False

    def stored(self, scores: np.ndarray, threshold: float) -> np.ndarray:
        """The scores as predictions.csv gives them back, so that `evaluate` finds the figures that `train` did."""
        return scores

    def metric(self, name: str) -> Metric:
        return self.task.metrics.get(name_of(name)) or plugin_metric(name)

    @property
    def sign(self) -> int:
        """1 if more of the first metric is better, and -1 if less is."""
        return -1 if self.metric(self.metric_names[0]).lower_is_better else 1

    @cached_property
    def draws(self) -> Draws:
        return Draws.bootstrap(self.cases)

    def among(self: Self, rows: np.ndarray) -> Self:
        return replace(self, cases=self.cases.take(rows))

    def held_out_thresholds(self, scores: np.ndarray | list[np.ndarray]) -> np.ndarray:
        """Each sample's cross-fitted threshold. A list has scores for each fold."""
        if not self.needs_thresholds:
            return np.full(len(self.cases), 0.5)
        folds = self.cases.cross_folds
        tables = scores if isinstance(scores, list) else [scores] * (folds.max() + 1)
        return np.array([self.threshold(table, fold) for fold, table in enumerate(tables)])[folds]

    def tuned(self, scores: np.ndarray) -> dict[str, float]:
        """The `threshold` for new data, which is the best on all samples. Empty for a task that has none."""
        threshold = self.threshold(scores) if np.isfinite(scores).all() else None
        return {} if threshold is None else {"threshold": threshold}

    @property
    def reported(self) -> dict[str, str]:
        """The metrics by the names under which they are reported."""
        return {str(name): name for name in self.metric_names}

    def measure(self, scores: np.ndarray) -> dict[str, float]:
        """The task's metrics but `loss`, with cross-fitted thresholds. One that the samples leave undefined is NaN."""
        labels = [label for label in self.reported if label != "loss"]
        if not np.isfinite(scores).all():
            return dict.fromkeys(labels, math.nan)
        thresholds = self.held_out_thresholds(scores)
        return {label: self.value(label, scores, thresholds) for label in labels}

    def value(self, label: str, scores: np.ndarray, thresholds: np.ndarray) -> float:
        """One of the `reported` metrics, or `loss`, without the work that its interval takes."""
        values = self.sample_values(label, scores, thresholds)
        return math.nan if np.isnan(values).all() else float(np.nanmean(values))

    def estimate(self, label: str, scores: np.ndarray, thresholds: np.ndarray) -> Estimate:
        means = self.draws.means(self.sample_values(label, scores, thresholds)[:, None])[:, 0]
        return Estimate(float(means[0]), means)

    def estimates(self, scores: np.ndarray, thresholds: np.ndarray) -> dict[str, Estimate]:
        return {label: self.estimate(label, scores, thresholds) for label in self.reported}

    def intervals(self, estimates: dict[str, Estimate]) -> dict[str, Interval]:
        return {
            label: self._interval(self.metric(self.reported.get(label, label)), each)
            for label, each in estimates.items()
        }

    def without_each_fold(self, scores: np.ndarray) -> np.ndarray:
        """What a choice goes by: the first metric on all samples, and then without each fold in turn."""
        name, draws = self.metric_names[0], Draws.leaving_out(self.cases.cross_folds)
        if not self.needs_thresholds:
            return draws.means(self.sample_values(name, scores, self.held_out_thresholds(scores))[:, None])[:, 0]
        cuts = (self.threshold(scores, fold) for fold in range(-1, len(draws.weights) - 1))
        values = [self.sample_values(name, scores, np.full(len(scores), cut)) for cut in cuts]
        return draws.means(np.column_stack(values)).diagonal()

    def witnesses(self, metric: Metric) -> int:
        """The number of unrelated groups in which a mistake could have shown."""
        return self.cases.unit_count

    def _interval(self, metric: Metric, estimate: Estimate) -> Interval:
        """No draw holds a mistake that the samples lack. So a flawless share gets the binomial's exact bound."""
        interval = estimate.interval()
        if not metric.is_share:
            return interval
        unseen = 1 - TAIL ** (1 / self.witnesses(metric)) if interval.high - interval.low < 1e-6 else 0
        low, high = np.clip([interval.low - unseen, interval.high + unseen], 0, 1).tolist()
        return Interval(interval.value, low, high)


class ResamplingEvaluator(Evaluator):
    """The evaluator of a task without a threshold, whose metrics need not be means over the samples."""

    @abstractmethod
    def in_draws(self, label: str, scores: np.ndarray, draws: Draws) -> np.ndarray:
        """One of the `reported` metrics, in each of the draws."""

    def estimate(self, label: str, scores: np.ndarray, thresholds: np.ndarray) -> Estimate:
        values = self.in_draws(label, scores, self.draws)
        return Estimate(float(values[0]), values)

    def without_each_fold(self, scores: np.ndarray) -> np.ndarray:
        return self.in_draws(self.metric_names[0], scores, Draws.leaving_out(self.cases.cross_folds))


class AveragingEvaluator(Evaluator):
    """The evaluator of a task whose scores can be averaged, so that runs can be blended."""

    @property
    @abstractmethod
    def y_true(self) -> np.ndarray:
        """The scores of a model that is never wrong. NaN where a label is blank."""

    @abstractmethod
    def residuals(self, scores: np.ndarray) -> np.ndarray:
        """The errors that a blend's weights are fitted to."""

    @property
    def ranked_columns(self) -> int:
        """How many of the last columns of scores may be blended by their ranks."""
        return 0

    def fit_temperature(self, scores: np.ndarray, rows: np.ndarray) -> float | None:
        """The temperature with the least loss on these rows. None unless the scores are probabilities."""
        return None

    def tempered(self, scores: np.ndarray, temperature: float) -> np.ndarray:
        return scores
