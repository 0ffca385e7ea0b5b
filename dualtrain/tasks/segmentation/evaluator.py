"""Dice and IoU, by image and over the whole set, from counts of pixels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from dualtrain.arguments import args_of, name_of
from dualtrain.evaluation.bootstrap import Draws
from dualtrain.evaluation.evaluator import ResamplingEvaluator, SampleRows
from dualtrain.evaluation.metric import Metric

_Empty = Annotated[float, Field(ge=0, le=1)] | None
"""What a class scores where neither the truth nor the prediction has it. With None it does not count there."""


def dice(right: np.ndarray, predicted: np.ndarray, true: np.ndarray, empty: _Empty = None) -> np.ndarray:
    return _share(2 * right, predicted + true, empty)


def iou(right: np.ndarray, predicted: np.ndarray, true: np.ndarray, empty: _Empty = None) -> np.ndarray:
    return _share(right, predicted + true - right, empty)


def _share(counts: np.ndarray, totals: np.ndarray, empty: float | None) -> np.ndarray:
    return np.where(totals > 0, counts / np.maximum(totals, 1), math.nan if empty is None else empty)


METRICS = {
    "dice": Metric(dice, is_share=True, is_mean=True),
    "iou": Metric(iou, is_share=True, is_mean=True),
    "set_dice": Metric(dice, is_share=True),
    "set_iou": Metric(iou, is_share=True),
}
"""Each is a mean over the classes: of the mean over the images, or for `set_` of all pixels taken together."""


@dataclass(frozen=True)
class MaskEvaluator(ResamplingEvaluator):
    names: list[str]
    scored: list[int]
    describe: Callable[[np.ndarray], list[str]]

    @property
    def reported(self) -> dict[str, str]:
        return {label: name for label, (name, _) in self._classes_by_label.items()}

    @property
    def _classes_by_label(self) -> dict[str, tuple[str, list[int]]]:
        """With several classes, each is also reported alone, as `dice/CLASS`."""
        alone = self.scored if len(self.scored) > 1 else []
        return {str(name): (name, self.scored) for name in self.metric_names} | {
            f"{name}/{self.names[at]}": (name, [at]) for name in self.metric_names for at in alone
        }

    def value(self, label: str, scores: np.ndarray, thresholds: np.ndarray) -> float:
        return float(self.in_draws(label, scores, Draws(np.zeros(len(scores), int), np.ones((1, 1), np.float32)))[0])

    def losses(self, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return dice_losses(scores, self.cases.truth, self.scored)

    def sample_rows(self, tables: list[np.ndarray], best: int, thresholds: np.ndarray) -> SampleRows:
        right, predicted = np.hsplit(tables[best], 2)
        values = {f"dice_{self.names[at]}": dice(right, predicted, self.cases.truth)[:, at] for at in self.scored}
        losses = self.losses(tables[best], thresholds)
        return SampleRows(self.describe(self.cases.truth), self.describe(predicted), losses, values)

    def in_draws(self, label: str, scores: np.ndarray, draws: Draws) -> np.ndarray:
        name, classes = self._classes_by_label[label]
        metric, counts = (
            METRICS[name_of(name)],
            [each[:, classes] for each in (*np.hsplit(scores, 2), self.cases.truth)],
        )
        assert metric.function is not None
        if metric.is_mean:
            return _mean_of_classes(draws.means(metric.function(*counts, **args_of(name))))
        return _mean_of_classes(metric.function(*map(draws.sums, counts), **args_of(name)))


def dice_losses(scores: np.ndarray, truth: np.ndarray, scored: list[int]) -> np.ndarray:
    """What each image lacks of a Dice of 1. It is 0 for one that is rightly empty."""
    right, predicted = np.hsplit(scores, 2)
    return np.nan_to_num(1 - _mean_of_classes(dice(right, predicted, truth)[:, scored]))


def _mean_of_classes(values: np.ndarray) -> np.ndarray:
    defined = ~np.isnan(values)
    return _share(np.nansum(values, 1), defined.sum(1), None)
