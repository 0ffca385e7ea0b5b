"""The tasks that say yes or no at a threshold: `binary`, and `multilabel`, which does so for each label."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from dualtrain.data.presence import read_presence
from dualtrain.data.splits import rarest_labels
from dualtrain.data.tables.cells import categories
from dualtrain.data.tables.numbers import read_numbers
from dualtrain.errors import UserError, quoted
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import Choice, LabelColumns, Loss, LossOptions, Task
from dualtrain.tasks.classification import checks, reading
from dualtrain.tasks.classification.base import Classification, oversampling
from dualtrain.tasks.classification.evaluator import ThresholdEvaluator
from dualtrain.tasks.classification.exclusive import IGNORE_INDEX
from dualtrain.tasks.classification.label_lists import read_lists
from dualtrain.tasks.classification.metrics import BINARY, MULTILABEL
from dualtrain.tasks.vector import (
    UNKNOWN,
    Probe,
    check_columns_are_outputs,
    pooled,
    pooled_known,
    strata_with_blanks,
    with_unknowns,
)

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_CHANCE = 3e-8
"""What a float32 score of 1 may still lack of it."""
_NEGATIVE = re.compile(
    r"benign|normal|healthy|control|background|clean|good|ok|none|real|(neg|no|non|not|without)([\W_].*|[A-Z].*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class YesOrNo(Classification):
    """Each output is a logit of its own."""

    threshold_range = (0, 1)

    def build_loss(self, options: LossOptions) -> Loss:
        from dualtrain.tasks.classification.loss import SigmoidLoss

        return SigmoidLoss(self, options)

    def evaluator(self, settings: TaskSection, cases: Cases) -> Evaluator:
        return ThresholdEvaluator(settings, cases, self)

    def each_against_the_rest(self, y_true: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first = len(self.names) - self.outputs  # A binary task's negative class does not count.
        return y_true[:, first:] >= 0.5, scores[:, first:]

    def pooled_truth(self, truth: np.ndarray, members: np.ndarray) -> np.ndarray:
        """A group is positive if any of its samples is."""
        return self.as_scores(pooled_known(truth, members, "max"))

    @property
    def activation_code(self) -> str:
        return "outputs.sigmoid()"


@dataclass(frozen=True)
class Binary(YesOrNo):
    """Its names are the negative class and the positive one. A sample's truth is its share of the positive one."""

    kind = "binary"
    metrics = BINARY
    default_metrics = ["roc_auc", "accuracy"]
    explained_name = 1

    @classmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        if len(columns.names) > 1:
            check_columns_are_outputs(columns)
        column = reading.one_column(columns, cls.kind)
        if columns.classes:
            if len(columns.classes) != 2:
                raise UserError(
                    f"{columns.key}: a binary task needs two classes, and the recipe lists {quoted(columns.classes)}."
                )
            task = cls(list(columns.classes))
            return task, task.read_known(columns)
        names, truth = reading.found_pair(columns, columns.settings.positive if columns.key == "data.label" else None)
        checks.check_spellings(columns, column, names, cls(names).class_counts(truth))
        checks.check_are_classes(columns, names)
        return cls(names), truth

    def read_known(self, columns: LabelColumns) -> np.ndarray:
        return reading.known_pair(columns, self.names)

    @classmethod
    def placeholder(cls, names: list[str], count: int, columns: list[str]) -> Task:
        return super().placeholder(names, 2, columns)

    @classmethod
    def defaults(cls, recipe: Recipe, counts: dict[str, int], parent: Callable[[], Task | None]) -> Iterator[Choice]:
        if len(names := list(counts)) != 2:
            return
        says_which = read_presence(names) or None not in read_numbers(names)
        if not (says_which or recipe.task.classes or recipe.task.positive):
            yield Choice("task.positive", *_positive_class(counts, parent(), recipe.model.init_from))
        yield from oversampling(recipe, counts)

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return strata_with_blanks(truth, lambda known: known[:, 0] + 0.5)

    @property
    def outputs(self) -> int:
        return 1

    def activate(self, outputs: Tensor) -> Tensor:
        import torch

        return torch.cat([-outputs, outputs], 1).sigmoid()

    def as_scores(self, truth: np.ndarray) -> np.ndarray:
        return np.hstack([1 - truth, truth])

    def pooled(self, scores: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
        return self.as_scores(pooled(scores[:, 1:], members, how))

    def decide(self, scores: np.ndarray, threshold: float | np.ndarray = 0.5) -> list[str]:
        return [self.names[place] for place in (scores[:, 1] >= threshold).tolist()]

    def margin(self, outputs: Tensor, name: int) -> Tensor:
        return outputs[0] if name else -outputs[0]

    def for_pytorch(self, truth: Tensor, soft: bool) -> Tensor:
        import torch

        return torch.cat([1 - truth, truth], 1) if soft else truth[:, 0].nan_to_num(IGNORE_INDEX).long()

    def probed(self, truth: np.ndarray, probe: Probe) -> np.ndarray:
        return probe.classify(self.strata(truth), ~np.isnan(truth[:, 0]), 2)

    def submitted(self, named: int | None, thresholded: bool) -> int | None:
        if thresholded:
            return None
        return 1 if named is None else named


@dataclass(frozen=True)
class Multilabel(YesOrNo):
    """Any number of labels, from a column that lists them or from a column for each."""

    kind = "multilabel"
    metrics = MULTILABEL
    default_metrics = ["roc_auc", "f1"]
    independent_outputs = True
    noun = "labels"

    @classmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        separator = columns.settings.separator
        if len(columns.names) > 1:
            check_columns_are_outputs(columns)
            return cls(columns.names, separator=separator or " "), reading.shares(columns)
        cells = categories(columns.table.column(columns.names[0]))[0]
        if columns.classes:
            task = cls(list(columns.classes), separator=separator or read_lists(cells)[1])
            return task, task.read_known(columns)
        names, separator, truth = reading.found_lists(columns)
        checks.check_spellings(columns, columns.names[0], names, truth.sum(0))
        checks.check_lists(columns, cells, names, separator)
        return cls(names, separator=separator), truth

    def read_known(self, columns: LabelColumns) -> np.ndarray:
        if len(columns.names) > 1:
            return reading.shares(columns)
        return reading.known_lists(columns, self.names, self.separator)

    def check(self, truth: np.ndarray, settings: TaskSection) -> None:
        """One label is enough, since a sample may lack it."""

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return rarest_labels(truth)

    def warnings(self, truth: np.ndarray, training: np.ndarray, settings: TaskSection) -> Iterator[str]:
        yield from super().warnings(truth, training, settings)
        if always := [name for name, cells in zip(self.names, truth[training].T, strict=True) if not (cells < 1).any()]:
            yield (
                f"data.label: every training sample has {quoted(always)}. Check that the cells mean what they seem to."
            )

    def balanced_weights(self, counts: np.ndarray) -> np.ndarray:
        """The weight of each label's presence."""
        return np.maximum(1, self.samples - counts) / counts

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def sample_losses(self, y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return super().sample_losses(y_true, scores) - (1 - y_true) * np.log(np.maximum(1 - scores, _LEAST_CHANCE))

    @property
    def even_chances(self) -> np.ndarray:
        return np.full(len(self.names), 0.5)

    def logits_of(self, scores: np.ndarray) -> np.ndarray:
        return super().logits_of(scores) - np.log(np.maximum(1 - scores, _LEAST_CHANCE))

    def probabilities_of(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(logits)

    def decide(self, scores: np.ndarray, threshold: float | np.ndarray = 0.5) -> list[str]:
        present = scores >= np.reshape(threshold, (-1, 1))
        return [self.separator.join(self.names[label] for label in np.flatnonzero(row)) for row in present]

    def describe(self, truth: np.ndarray) -> list[str]:
        texts = self.decide(truth)
        for row, label in np.argwhere(np.isnan(truth)).tolist():
            texts[row] += f"{self.separator if texts[row] else ''}{self.names[label]}{UNKNOWN}"
        return with_unknowns(texts, truth)

    def probed(self, truth: np.ndarray, probe: Probe) -> np.ndarray:
        return np.stack([probe.classify(each >= 0.5, ~np.isnan(each), 2)[:, 1] for each in truth.T], 1)


def _positive_class(counts: dict[str, int], parent: Task | None, address: str | None) -> tuple[str, str]:
    """Guess which of two classes is the one to detect, and give the reason."""
    names = list(counts)
    negative = [bool(_NEGATIVE.fullmatch(name)) for name in names]
    if parent and sorted(parent.names) == sorted(names):
        return parent.names[1], f"As in {address}."
    if sum(negative) == 1:
        return names[negative.index(False)], f"The class to detect, since the other is {names[negative.index(True)]}."
    if 2 * min(counts.values()) <= max(counts.values()):
        return min(names, key=counts.__getitem__), "The class to detect: a guess, since it is much the rarer."
    return names[1], "The class to detect: a guess, since it comes later."
