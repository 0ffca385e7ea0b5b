"""`task.kind: regression`. The model learns each column standardised, and predicts it in the labels' units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from dualtrain.data.tables.numbers import numbers
from dualtrain.errors import UserError, shortened
from dualtrain.evaluation.metric import LOSS, Metric
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import LABEL, Gallery, LabelColumns, Loss, LossOptions, Task
from dualtrain.tasks.regression.metrics import OF_NUMBERS, kappa
from dualtrain.tasks.vector import (
    Piece,
    Probe,
    VectorTask,
    check_columns_are_outputs,
    column_means,
    strata_with_blanks,
)
from dualtrain.units import format_number

if TYPE_CHECKING:
    from torch import Tensor, nn

_DIGITS_OF_A_SPREAD = 7


def _rounded_grades(task: Regression, y_true: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Predictions are clipped to the grades of the run's data. Those of these rows would give their truth away."""
    lowest, highest = task.ranges[0] if task.ranges else (-np.inf, np.inf)
    return y_true[:, 0].round(), scores[:, 0].clip(lowest, highest).round()


@dataclass(frozen=True)
class Regression(VectorTask):
    kind = "regression"
    survives_cropping = False
    metrics = {**OF_NUMBERS, "kappa": kappa(_rounded_grades), "loss": LOSS}
    default_metrics = ["rmse"]
    score_dtype = np.float64  # float32 can't hold a small spread round a large mean.
    independent_outputs = True
    explained_name = 0

    spreads: list[float] = field(default_factory=list)
    """Each column's standard deviation in training."""
    ranges: list[list[float]] = field(default_factory=list)
    """Each column's least and greatest label in the whole data set."""

    @classmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        check_columns_are_outputs(columns)
        truth = np.stack([numbers(columns.table, name, columns.key) for name in columns.names], 1)
        ranges = np.nan_to_num(np.column_stack([np.fmin.reduce(truth), np.fmax.reduce(truth)]))
        return cls(columns.names, separator=columns.settings.separator or " ", ranges=ranges.tolist()), truth

    @classmethod
    def placeholder(cls, names: list[str], count: int, columns: list[str]) -> Task:
        return cls(names[:count], [1] * count, count, spreads=[1] * count)

    def check(self, truth: np.ndarray, settings: TaskSection) -> None:
        if constant := [name for name, column in zip(self.names, truth.T, strict=True) if np.nanstd(column) == 0]:
            raise UserError(f"data.label: {constant[0]} is the same for every sample, so there is nothing to learn.")

    def strata(self, truth: np.ndarray) -> np.ndarray:
        """Up to ten quantiles of the first column."""

        def quantiles(known: np.ndarray) -> np.ndarray:
            bins = min(10, max(1, len(known) // 20))
            return np.searchsorted(np.quantile(known[:, 0], np.arange(1, bins) / bins), known[:, 0])

        return strata_with_blanks(truth, quantiles)

    def fitted(self, training: np.ndarray) -> Regression:
        means = column_means(training)
        spreads = np.sqrt(column_means((training - means) ** 2))
        counts = (means * len(training)).tolist()
        return replace(self, counts=counts, samples=len(training), spreads=np.where(spreads > 0, spreads, 1).tolist())

    def summary(self, truth: np.ndarray, training: np.ndarray, validation: np.ndarray) -> str:
        ranges = zip(self.names, np.nanmin(truth, 0).tolist(), np.nanmax(truth, 0).tolist(), strict=True)
        return (
            f"Values: {', '.join(f'{shortened(name)} from {low:.12g} to {high:.12g}' for name, low, high in ranges)}."
        )

    def encode(self, truth: np.ndarray) -> dict[str, np.ndarray]:
        return {LABEL: (truth - self.prior) / self.spreads}

    def build_loss(self, options: LossOptions) -> Loss:
        from dualtrain.tasks.regression.layers import RegressionLoss

        return RegressionLoss(self, options)

    def activate_like(self, outputs: Tensor, first: VectorTask) -> Tensor:
        assert isinstance(first, Regression)
        ratios, offsets = np.divide(self.spreads, first.spreads), (self.prior - first.prior) / first.spreads
        return outputs * outputs.new_tensor(ratios.tolist()) + outputs.new_tensor(offsets.tolist())

    def scores(self, averaged: list[np.ndarray], galleries: Sequence[Gallery]) -> np.ndarray:
        values = averaged[0].astype(np.float64) * self.spreads + self.prior
        places = _DIGITS_OF_A_SPREAD - np.floor(np.log10(self.spreads)).astype(int)
        return np.stack([column.round(digits) for column, digits in zip(values.T, places, strict=True)], 1)

    def decide(self, scores: np.ndarray, threshold: float | np.ndarray = 0.5) -> list[str]:
        return [self.separator.join(map(format_number, row)) for row in scores]

    def sample_losses(self, y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return ((scores - y_true) / self.spreads) ** 2

    @property
    def score_scale(self) -> list[float]:
        return self.spreads

    def pieces(self, metric: Metric, y_true: np.ndarray, scores: np.ndarray) -> Iterator[Piece]:
        if metric is not self.metrics["kappa"]:
            yield from super().pieces(metric, y_true, scores)
            return
        for place in (slice(at, at + 1) for at in range(y_true.shape[1])):  # Each column has grades of its own.
            column = replace(self, ranges=self.ranges[place])
            yield from VectorTask.pieces(column, metric, y_true[:, place], scores[:, place])

    def probed(self, truth: np.ndarray, probe: Probe) -> np.ndarray:
        columns = self.encode(truth)[LABEL].astype(np.float32).T
        return self.scores([np.stack([probe.regress(each, ~np.isnan(each)) for each in columns], 1)], [])

    def submitted(self, named: int | None, thresholded: bool) -> int | None:
        if named is None and len(self.names) > 1:
            raise LookupError
        return named

    def exported(self, galleries: Sequence[Gallery], threshold: float, temperature: float) -> nn.Module:
        from dualtrain.tasks.regression.layers import MeanInUnits

        return MeanInUnits(self.prior.tolist(), self.spreads)

    @property
    def activation_code(self) -> str:
        return f"outputs.double() * torch.tensor({self.spreads}) + torch.tensor({self.prior.tolist()})"
