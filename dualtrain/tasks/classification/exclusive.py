"""The tasks whose classes exclude each other: `multiclass`, and `multitarget`, which is one for each column."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from dualtrain.arguments import name_of
from dualtrain.data.class_names import read_classes, states_an_order
from dualtrain.data.groups import SplitRules
from dualtrain.data.splits import rarest_labels
from dualtrain.errors import UserError, quoted
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import LABEL, Choice, LabelColumns, Loss, LossOptions, Task
from dualtrain.tasks.classification import checks, reading
from dualtrain.tasks.classification.base import Classification, oversampling
from dualtrain.tasks.classification.evaluator import ClassEvaluator
from dualtrain.tasks.classification.metrics import MULTICLASS
from dualtrain.tasks.vector import Probe, VectorTask, check_columns_are_outputs, strata_with_blanks, with_unknowns

if TYPE_CHECKING:
    from torch import Tensor

IGNORE_INDEX = -100
"""What PyTorch's cross-entropy takes for a blank label."""


@dataclass(frozen=True)
class Multiclass(Classification):
    """One class of several, from a column of classes or from a column of shares for each class."""

    kind = "multiclass"
    metrics = MULTICLASS
    default_metrics = ["accuracy"]
    one_of_many = True

    indexed: bool = False
    """Whether a sample's truth is one number, its class's place among the names. Otherwise it is a soft label."""
    soft_targets: bool = False
    """Whether the targets are soft labels even so, as they are beside pseudo-labels."""

    @classmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        if len(columns.names) > 1:
            check_columns_are_outputs(columns)
            return cls(columns.names, separator=columns.settings.separator or " "), reading.soft_labels(columns)
        if columns.classes:
            if len(columns.classes) < 2:
                raise UserError(
                    f"{columns.key}: a {cls.kind} task needs two or more classes, and the recipe lists "
                    f"{quoted(columns.classes)}."
                )
            task = cls(list(columns.classes), indexed=True)
            return task, task.read_known(columns)
        names, truth = reading.found_classes(columns)
        task = cls(names, indexed=True)
        task.check_names(columns, truth)
        return task, truth

    def read_known(self, columns: LabelColumns) -> np.ndarray:
        if len(columns.names) > 1:
            return reading.soft_labels(columns)
        return reading.known_classes(columns, columns.names[0], self.names)

    def check_names(self, columns: LabelColumns, truth: np.ndarray) -> None:
        """Refuse classes that were found in the cells, and may not be what was meant."""
        checks.check_spellings(columns, columns.names[0], self.names, self.class_counts(truth))
        checks.check_are_classes(columns, self.names)

    @classmethod
    def placeholder(cls, names: list[str], count: int, columns: list[str]) -> Task:
        return cls(names[:count], [1] * count, count, indexed=True)

    @classmethod
    def defaults(cls, recipe: Recipe, counts: dict[str, int], parent: Callable[[], Task | None]) -> Iterator[Choice]:
        return oversampling(recipe, counts)

    @classmethod
    def split_rules(cls, settings: TaskSection) -> SplitRules:
        return SplitRules(settings.pool_by, many_classes=True)

    def check_metrics(self, settings: TaskSection, key: str) -> None:
        if self.indexed:
            _check_order(self.names, settings, key)

    def class_counts(self, truth: np.ndarray) -> np.ndarray:
        if not self.indexed:
            return super().class_counts(truth)
        return np.bincount(truth[~np.isnan(truth)].astype(int), minlength=len(self.names))

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return strata_with_blanks(truth, lambda known: known[:, 0] if self.indexed else known.argmax(1))

    def fitted(self, training: np.ndarray) -> Multiclass:
        if not self.indexed:
            return super().fitted(training)
        counts = self.class_counts(training)
        return replace(self, counts=counts.tolist(), samples=max(1, int(counts.sum())))

    def warnings(self, truth: np.ndarray, training: np.ndarray, settings: TaskSection) -> Iterator[str]:
        yield from super().warnings(truth, training, settings)
        if self.indexed and not settings.classes:
            yield from checks.hints_of_other_tasks(self.names, len(truth))

    @property
    def target_shapes(self) -> dict[str, tuple[int, ...]]:
        return {LABEL: (1 if self.indexed and not self.soft_targets else len(self.names),)}

    def encode(self, truth: np.ndarray) -> dict[str, np.ndarray]:
        return {LABEL: self.as_scores(truth) if self.soft_targets and truth.shape[1] == 1 else truth}

    def with_pseudo_labels(
        self, truth: np.ndarray, samples: np.ndarray, scores: np.ndarray
    ) -> tuple[VectorTask, np.ndarray, np.ndarray]:
        if not self.indexed:
            return super().with_pseudo_labels(truth, samples, scores)
        truth, soft = truth.copy(), self.as_scores(truth)
        truth[samples, 0], soft[samples] = scores.argmax(1), scores
        return replace(self, soft_targets=True), truth, soft

    def build_loss(self, options: LossOptions) -> Loss:
        from dualtrain.tasks.classification.loss import SoftmaxLoss

        return SoftmaxLoss(self, options)

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def evaluator(self, settings: TaskSection, cases: Cases) -> Evaluator:
        return ClassEvaluator(settings, cases, self)

    def as_scores(self, truth: np.ndarray) -> np.ndarray:
        if not self.indexed:
            return truth
        return np.where(np.isnan(truth), np.float32(np.nan), truth == np.arange(len(self.names)))

    def each_against_the_rest(self, y_true: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y_true.argmax(1)[:, None] == np.arange(y_true.shape[1]), scores

    def decide(self, scores: np.ndarray, threshold: float | np.ndarray = 0.5) -> list[str]:
        return [self.names[place] for place in scores.argmax(1).tolist()]

    def describe(self, truth: np.ndarray) -> list[str]:
        if not self.indexed:
            return super().describe(truth)
        return with_unknowns([self.names[place] for place in np.nan_to_num(truth[:, 0]).astype(int).tolist()], truth)

    def margin(self, outputs: Tensor, name: int) -> Tensor:
        """A class's log-odds against the others. Unlike a probability, they keep a gradient when the model is sure."""
        import torch

        return outputs[name] - torch.cat([outputs[:name], outputs[name + 1 :]]).logsumexp(0)

    def contrast(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(-1, keepdim=True) if self.indexed else outputs

    def for_pytorch(self, truth: Tensor, soft: bool) -> Tensor:
        from dualtrain.tasks.classification.loss import one_hot

        if truth.shape[1] > 1:
            return truth
        return one_hot(truth, len(self.names)) + 0 * truth if soft else truth[:, 0].nan_to_num(IGNORE_INDEX).long()

    def probed(self, truth: np.ndarray, probe: Probe) -> np.ndarray:
        return probe.classify(self.strata(truth), ~np.isnan(truth[:, 0]), len(self.names))

    @property
    def activation_code(self) -> str:
        return "outputs.softmax(1)"


@dataclass(frozen=True)
class Multitarget(Classification):
    """One class in each of several columns. Its names read `column=class`."""

    kind = "multitarget"
    metrics = MULTICLASS
    default_metrics = ["accuracy"]

    columns: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """How many of the names are each column's classes."""

    @classmethod
    def of_columns(cls, classes: dict[str, list[str]], separator: str = " ") -> Multitarget:
        names = [f"{column}={name}" for column, own in classes.items() for name in own]
        return cls(names, separator=separator, columns=list(classes), sizes=list(map(len, classes.values())))

    @classmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        key, separator = columns.key, columns.settings.separator or " "
        if stated := list(columns.classes):
            own = {
                name: [each[len(name) + 1 :] for each in stated if each.startswith(f"{name}=")]
                for name in columns.names
            }
            task = cls.of_columns(own, separator)
            if task.names != stated or min(task.sizes) < 2:
                raise UserError(
                    f"task.classes must list two or more classes for each column of {key} in turn, as in "
                    f"{columns.names[0]}=NAME."
                )
            return task, task.read_known(columns)
        found = {name: read_classes(columns.table.column(name)) for name in columns.names}
        for name, (classes, _) in found.items():
            if len(classes) < 2:
                raise UserError(
                    f"{key}: every sample's {name} is {quoted(classes) or 'blank'}; training needs two classes."
                )
        task = cls.of_columns({name: classes for name, (classes, _) in found.items()}, separator)
        if len(task.names) * (samples := len(columns.table.ids)) > reading.MAX_DENSE_CELLS:
            raise UserError(
                f"{key} holds {len(task.names):,} classes for {samples:,} samples, and the limit is "
                f"{reading.MAX_DENSE_CELLS:,} pairs of them. Is one column a column of ids?"
            )
        for name, (classes, codes) in found.items():
            checks.check_spellings(columns, name, classes, np.bincount(codes[codes >= 0], minlength=len(classes)))
        return task, np.hstack([reading.one_hot(codes, len(classes)) for classes, codes in found.values()])

    def read_known(self, columns: LabelColumns) -> np.ndarray:
        classes = [task.names for _, task in self.subtasks.values()]
        read = [(reading.known_classes(columns, *each), each[1]) for each in zip(columns.names, classes, strict=True)]
        return np.hstack([reading.one_hot(np.nan_to_num(codes[:, 0], nan=-1), len(names)) for codes, names in read])

    @classmethod
    def placeholder(cls, names: list[str], count: int, columns: list[str]) -> Task:
        task = cls.of_columns(dict.fromkeys(columns, names[:count]))
        return replace(task, names=[*names, *task.names][: task.outputs], counts=[1] * task.outputs)

    @cached_property
    def subtasks(self) -> dict[str, tuple[slice, VectorTask]]:
        places = [slice(*each) for each in pairwise([0, *accumulate(self.sizes)])]
        return {
            column: (place, Multiclass([name[len(column) + 1 :] for name in self.names[place]]))
            for column, place in zip(self.columns, places, strict=True)
        }

    def check_metrics(self, settings: TaskSection, key: str) -> None:
        for _, task in self.subtasks.values():
            _check_order(task.names, settings, key)

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return rarest_labels(truth)

    def build_loss(self, options: LossOptions) -> Loss:
        from dualtrain.tasks.classification.loss import MultitargetLoss

        return MultitargetLoss(self, options)

    def balanced_weights(self, counts: np.ndarray) -> np.ndarray:
        return self.samples * self.even_chances / counts

    def activate(self, outputs: Tensor) -> Tensor:
        import torch

        return torch.cat([each.softmax(1) for each in outputs.split(self.sizes, 1)], 1)

    def evaluator(self, settings: TaskSection, cases: Cases) -> Evaluator:
        return ClassEvaluator(settings, cases, self)

    @property
    def even_chances(self) -> np.ndarray:
        return 1 / np.repeat(self.sizes, self.sizes)

    def probabilities_of(self, logits: np.ndarray) -> np.ndarray:
        return np.hstack([Classification.probabilities_of(self, logits[:, at]) for at, _ in self.subtasks.values()])

    def decide(self, scores: np.ndarray, threshold: float | np.ndarray = 0.5) -> list[str]:
        each = [task.describe(scores[:, place]) for place, task in self.subtasks.values()]
        return list(map(self.separator.join, zip(*each, strict=True)))

    def margin(self, outputs: Tensor, name: int) -> Tensor:
        place, task = next(each for each in self.subtasks.values() if name < each[0].stop)
        return task.margin(outputs[place], name - place.start)

    def probed(self, truth: np.ndarray, probe: Probe) -> np.ndarray:
        return np.hstack([task.probed(truth[:, place], probe) for place, task in self.subtasks.values()])

    @property
    def activation_code(self) -> str:
        return f"torch.cat([each.softmax(1) for each in outputs.split({self.sizes}, 1)], 1)"


def _check_order(names: list[str], settings: TaskSection, key: str) -> None:
    """Refuse kappa, which ranks the classes, unless their names or the recipe give them an order."""
    if not settings.classes and "kappa" in map(name_of, settings.metrics) and not states_an_order(names):
        raise UserError(
            f"{key}: kappa needs the classes in order, and the names {quoted(names)} give none. Train with "
            "task.classes, which lists them from the lowest to the highest."
        )
