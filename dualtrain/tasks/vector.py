"""`VectorTask`: the base of the tasks whose model gives one vector of logits for each sample."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np

from dualtrain.arguments import args_of
from dualtrain.errors import UserError
from dualtrain.evaluation.bootstrap import Draws, Estimate
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import AveragingEvaluator, ErrorAnalysis, Evaluator, SampleRows
from dualtrain.evaluation.metric import Metric, mean_of_defined
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import LABEL, Gallery, LabelColumns, Self, Task
from dualtrain.tasks.predictions import Predictions, check_score_names, where_scored
from dualtrain.tasks.targets import Values

if TYPE_CHECKING:
    from torch import Tensor, nn

UNKNOWN = "?"
ALL = slice(None)


class Probe(Protocol):
    """Fits a small model to fixed features of the training samples whose label is `known`, and predicts the others."""

    def classify(self, classes: np.ndarray, known: np.ndarray, count: int) -> np.ndarray: ...

    def regress(self, values: np.ndarray, known: np.ndarray) -> np.ndarray: ...


class Piece(NamedTuple):
    """A part of a table of scores that has no blank label. A metric is the mean of its pieces'."""

    task: VectorTask
    y_true: np.ndarray
    scores: np.ndarray
    rows: np.ndarray | slice


@dataclass(frozen=True)
class VectorTask(Task, ABC):
    """A task with one target, `label`, and one score for each name.

    Beyond the protocol, such a task works with `explain`, `probe`, `export`, `batches`, `--like` and `--roi-run`.
    """

    targets = {LABEL: Values()}
    averages_scores = True
    has_own_rows = True
    score_dtype: ClassVar[type[np.floating]] = np.float32
    independent_outputs: ClassVar[bool] = False
    """Whether each output has a label of its own, which may be blank while the others are known."""
    explained_name: ClassVar[int | None] = None
    """The place of the name that a heat map explains by default. With None it is the one with the highest score."""

    counts: list[float] = field(default_factory=list)
    """For each name, the sum of the training samples' `as_scores`."""
    samples: int = 1
    separator: str = " "
    """Between the labels or values of one prediction."""

    @classmethod
    def placeholder(cls, names: list[str], count: int, columns: list[str]) -> Task:
        return cls(names[:count], [1] * count, count)

    def outline(self) -> object:
        return self.names, self.samples, np.round(self.counts, 2).tolist()

    @property
    def prior(self) -> np.ndarray:
        """The training samples' mean."""
        return np.array(self.counts) / self.samples

    @property
    def target_shapes(self) -> dict[str, tuple[int, ...]]:
        return {LABEL: (self.outputs,)}

    def encode(self, truth: np.ndarray) -> dict[str, np.ndarray]:
        return {LABEL: truth}

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return np.zeros(len(truth), np.int32)

    @property
    def score_scale(self) -> list[float] | int:
        """What counts as a large error in each score, or in all."""
        return 1

    @property
    def subtasks(self) -> dict[str, tuple[slice, VectorTask]]:
        """If it joins several label columns that are tasks of their own: each one's scores and task."""
        return {}

    def fitted(self: Self, training: np.ndarray) -> Self:
        """This takes `as_scores` of the mean truth. So a task whose truth is a class's number must count by itself."""
        assert isinstance(self, VectorTask)
        sums = self.as_scores(column_means(training)[None])[0] * len(training)
        return replace(self, counts=sums.round(6).tolist(), samples=len(training))

    def as_scores(self, truth: np.ndarray) -> np.ndarray:
        """The scores of a model that is never wrong. NaN where a label is blank."""
        return truth

    def with_pseudo_labels(
        self, truth: np.ndarray, samples: np.ndarray, scores: np.ndarray
    ) -> tuple[VectorTask, np.ndarray, np.ndarray]:
        """Give these samples a model's scores as labels. Returns the task, the truth, and what `encode` is given."""
        truth = truth.copy()
        truth[samples] = scores[:, -truth.shape[1] :]  # A binary task's truth is the last of its two scores.
        return self, truth, truth

    @abstractmethod
    def decide(self, scores: np.ndarray, threshold: float | np.ndarray = 0.5) -> list[str]:
        """The column `prediction`. An array holds a threshold for each row."""

    @abstractmethod
    def sample_losses(self, y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The plain `loss` again, from scores, for `evaluate`, which has no logits. The two must agree.

        It is [N, names]. A sample's loss is the sum of its known ones, divided by the number of its
        `independent_outputs` or `subtasks`, if it has such.
        """

    def describe(self, truth: np.ndarray) -> list[str]:
        return with_unknowns(self.decide(self.as_scores(truth)), truth)

    def evaluator(self, settings: TaskSection, cases: Cases) -> Evaluator:
        return VectorEvaluator(settings, cases, self)

    def predictions(
        self, settings: TaskSection, ids: Sequence[str], scores: np.ndarray, threshold: float
    ) -> Predictions:
        decisions = where_scored(scores, self.decide(scores, threshold))
        each = {name: where_scored(scores, task.describe(scores[:, at])) for name, (at, task) in self.subtasks.items()}
        return Predictions(ids, decisions, self.names, scores, each)

    def scores_in(self, settings: TaskSection, predictions: Predictions) -> np.ndarray:
        check_score_names(predictions, self.names)
        return predictions.scores

    def pooled(self, scores: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
        """One row of scores for each group, by `task.pool`. `members` holds each row's group, from 0."""
        return pooled(scores, members, how)

    def pooled_truth(self, truth: np.ndarray, members: np.ndarray) -> np.ndarray:
        """`as_scores` for each group."""
        return pooled_known(self.as_scores(truth), members, "mean")

    def pieces(self, metric: Metric, y_true: np.ndarray, scores: np.ndarray) -> Iterator[Piece]:
        """Each subtask apart. Blank labels leave the known rows, or of `independent_outputs` the known cells."""
        known = ~np.isnan(y_true)
        if self.subtasks:
            for place, task in self.subtasks.values():
                yield from task.pieces(metric, y_true[:, place], scores[:, place])
        elif known.all():
            yield from [Piece(self, y_true, scores, ALL)] if len(y_true) else []
        elif self.independent_outputs and metric.over_cells:
            yield from (
                [Piece(self, y_true[known, None], scores[known, None], known.nonzero()[0])] if known.any() else []
            )
        else:
            for place in [slice(at, at + 1) for at in range(y_true.shape[1])] if self.independent_outputs else [ALL]:
                if len(rows := np.flatnonzero(known[:, place].all(1))):
                    yield Piece(self, y_true[rows, place], scores[rows, place], rows)

    def value_of(self, metric: Metric, name: str, y_true: np.ndarray, scores: np.ndarray) -> float:
        """One metric. `name` carries the recipe's arguments."""
        assert metric.function is not None
        pieces = self.pieces(metric, y_true, scores)
        return mean_of_defined([metric.function(*piece[:3], **args_of(name)) for piece in pieces])

    def in_draws(self, metric: Metric, name: str, y_true: np.ndarray, scores: np.ndarray, draws: Draws) -> np.ndarray:
        """A metric's value in each draw of the bootstrap. It is NaN in a draw that leaves it undefined."""
        function = partial(metric.bootstrapped or partial(_draw_by_draw, metric.function), **args_of(name))
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values = [function(*piece[:3], draws.of_rows(piece.rows)) for piece in self.pieces(metric, y_true, scores)]
            return np.nanmean([np.full(len(draws.weights), np.nan), *values], 0)

    # What other commands ask.

    def activate_like(self, outputs: Tensor, first: VectorTask) -> Tensor:
        """`activate`, on the scale of an ensemble's first model."""
        return self.activate(outputs)

    def tempered(self, scores: np.ndarray, temperature: float) -> np.ndarray:
        """The scores at a saved blend's temperature."""
        return scores

    def class_weights(self, settings: TaskSection) -> np.ndarray | None:
        """Each name's weight in the loss, by `task.class_weights`."""
        return None

    def margin(self, outputs: Tensor, name: int) -> Tensor:
        """What a heat map explains, from one sample's outputs: how much they speak for the name at this place.

        The place is among the names, and so among the outputs only if each name has a logit.
        """
        return outputs[name]

    def contrast(self, outputs: Tensor) -> Tensor:
        """For `--roi-run`: the outputs, on their last axis, without what does not tell the names apart."""
        return outputs

    def for_pytorch(self, truth: Tensor, soft: bool) -> Tensor:
        """For `batches`: the truth as PyTorch's own losses take it. With `soft`, it must be fit for mixing."""
        return truth

    def probed(self, truth: np.ndarray, probe: Probe) -> np.ndarray:
        """For `probe`: the scores that it gives once it is fitted to this truth."""
        raise UserError(f"probe does not apply to a {self.kind} task.")

    def submitted(self, named: int | None, thresholded: bool) -> int | None:
        """For `--like` with one column to fill: the place of its score, or None for the prediction.

        `named` is the place of the name that the column has. Raises LookupError if one column is not enough.
        """
        return named

    def exported(self, galleries: Sequence[Gallery], threshold: float, temperature: float) -> nn.Module:
        """For `export`: `scores` as a module, which takes each model's average and names its `output_names`."""
        from dualtrain.tasks.exporting import MeanScores

        return MeanScores()

    @property
    def activation_code(self) -> str:
        """For an exported model's card: the Python that makes scores of `outputs`."""
        return "outputs"


def vector_task(task: Task, purpose: str) -> VectorTask:
    """The task, for a command that works only with a vector of logits."""
    if not isinstance(task, VectorTask):
        raise UserError(f"{purpose} does not apply to a {task.kind} task.")
    return task


@dataclass(frozen=True)
class VectorEvaluator(AveragingEvaluator):
    """Computes metrics of whole tables of scores, after pooling the samples by `task.pool_by`."""

    task: VectorTask

    @cached_property
    def y_true(self) -> np.ndarray:
        return self.task.as_scores(self.cases.truth)

    @cached_property
    def firsts(self) -> np.ndarray:
        """A sample of each row that the metrics count."""
        members = self.cases.members
        return np.arange(len(self.cases)) if members is None else np.unique(members, return_index=True)[1]

    @cached_property
    def _of_subtasks(self) -> dict[str, tuple[str, str]]:
        """Each column's own metrics, such as `accuracy/COLUMN`, with the metric and the column."""
        names = [name for name in self.metric_names if name != "loss"]
        return {f"{name}/{column}": (name, column) for name in names for column in self.task.subtasks}

    @property
    def reported(self) -> dict[str, str]:
        return super().reported | {label: name for label, (name, _) in self._of_subtasks.items()}

    def compared(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A perfect model's scores and this one's, pooled."""
        if (members := self.cases.members) is None:
            return self.y_true, scores
        return self.task.pooled_truth(self.cases.truth, members), self.task.pooled(scores, members, self.settings.pool)

    def arguments(self, name: str, scores: np.ndarray, thresholds: np.ndarray) -> tuple[Metric, np.ndarray, np.ndarray]:
        """The metric to compute for a name, and what it is computed from."""
        return self.metric(name), *self.compared(scores)

    def losses(self, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        blank, task = np.isnan(self.y_true), self.task
        terms = task.outputs if task.independent_outputs else len(task.subtasks) or 1
        total = np.where(blank, 0, task.sample_losses(self.y_true, scores)).sum(1)
        return np.where(blank.all(1), np.nan, total / terms)

    def value(self, label: str, scores: np.ndarray, thresholds: np.ndarray) -> float:
        if label == "loss":
            return super().value(label, scores, thresholds)
        evaluator, name, scores = self._narrowed(label, scores)
        metric, y_true, scores = evaluator.arguments(name, scores, thresholds)
        return evaluator.task.value_of(metric, name, y_true, scores)

    def estimate(self, label: str, scores: np.ndarray, thresholds: np.ndarray) -> Estimate:
        if label == "loss":
            return super().estimate(label, scores, thresholds)
        evaluator, name, scores = self._narrowed(label, scores)
        metric, y_true, scores = evaluator.arguments(name, scores, thresholds)
        return Estimate(
            evaluator.task.value_of(metric, name, y_true, scores),
            evaluator.task.in_draws(metric, name, y_true, scores, self.draws.of_rows(self.firsts)),
        )

    def without_each_fold(self, scores: np.ndarray) -> np.ndarray:
        name, draws = self.metric_names[0], Draws.leaving_out(self.cases.cross_folds)
        if name == "loss":
            return draws.means(self.losses(scores, np.empty(0))[:, None])[:, 0]
        return self.task.in_draws(self.metric(name), name, *self.compared(scores), draws.of_rows(self.firsts))

    def sample_rows(self, tables: list[np.ndarray], best: int, thresholds: np.ndarray) -> SampleRows:
        """Several runs give their mean scores, since a wrong label is one that all of them contradict."""
        scores, task = np.mean(tables, 0), self.task
        columns = dict(zip(task.names, scores.T, strict=True))
        return SampleRows(
            task.describe(self.cases.truth), task.decide(scores), self.losses(scores, thresholds), columns
        )

    def analyse(self, scores: np.ndarray, held_out: np.ndarray) -> ErrorAnalysis:
        task, thresholds, blank = self.task, self.held_out_thresholds(scores), np.isnan(self.y_true)
        decisions, truth = task.decide(scores, thresholds), task.describe(self.cases.truth)
        filled = np.where(blank, scores, self.y_true)  # What is said of a blank label is never wrong.
        wrong = np.not_equal(decisions, task.decide(filled, thresholds) if blank.any() else truth)
        return ErrorAnalysis(truth, decisions, np.abs(scores - filled).sum(1) * wrong)

    def residuals(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.y_true) / self.task.score_scale

    def tempered(self, scores: np.ndarray, temperature: float) -> np.ndarray:
        return self.task.tempered(scores, temperature)

    def _narrowed(self, label: str, scores: np.ndarray) -> tuple[VectorEvaluator, str, np.ndarray]:
        """The evaluator, the metric and the scores behind a reported name."""
        if label not in self._of_subtasks:
            return self, self.reported.get(label, label), scores
        name, column = self._of_subtasks[label]
        place, task = self.task.subtasks[column]
        cases = replace(self.cases, truth=self.cases.truth[:, place])
        return replace(self, cases=cases, task=task), name, scores[:, place]


def check_columns_are_outputs(columns: LabelColumns) -> None:
    """Refuse a list of classes, where each label column is an output."""
    if columns.classes and list(columns.classes) != columns.names:
        raise UserError(
            f"The columns of {columns.key} are this task's outputs. Order them there, and remove `classes`."
        )


def column_means(truth: np.ndarray) -> np.ndarray:
    """The mean of each column's known labels, or 0 if it has none."""
    return np.nansum(truth, 0, np.float64) / np.maximum(1, (~np.isnan(truth)).sum(0))


def with_unknowns(texts: list[str], truth: np.ndarray) -> list[str]:
    return [UNKNOWN if blank else text for text, blank in zip(texts, np.isnan(truth).all(1).tolist(), strict=True)]


def strata_with_blanks(truth: np.ndarray, strata: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The `strata` of the samples whose first label is known. The others form one more."""
    blank = np.isnan(truth[:, 0])
    known = strata(truth[~blank]).astype(np.int32)
    classes = np.full(len(truth), known.max() + 1, np.int32)
    classes[~blank] = known
    return classes


def pooled(values: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
    """The mean or the maximum of each group's rows. `members` holds each row's group, from 0."""
    order = np.argsort(members, kind="stable")
    _, starts, counts = np.unique(members[order], return_index=True, return_counts=True)
    if how == "max":
        return np.maximum.reduceat(values[order], starts)
    return np.add.reduceat(values[order].astype(np.float64), starts) / counts[:, None]


def pooled_known(values: np.ndarray, members: np.ndarray, how: str) -> np.ndarray:
    """Pool each group's labels without the blank ones. NaN where a group has no other."""
    known = pooled(~np.isnan(values), members, how)
    return pooled(np.nan_to_num(values), members, how) / np.where(known, known, np.nan)


def _draw_by_draw(
    function: Callable[..., float] | None,
    task: VectorTask,
    y_true: np.ndarray,
    scores: np.ndarray,
    draws: Draws,
    /,
    **args: object,
) -> np.ndarray:
    def of(weights: np.ndarray) -> float:
        assert function is not None
        rows = np.repeat(np.arange(len(scores)), weights[draws.blocks].astype(int))
        try:
            return function(task, y_true[rows], scores[rows], **args) if len(rows) else np.nan
        except (ValueError, ZeroDivisionError):  # As scikit-learn raises for a draw that lacks a class.
            return np.nan

    return np.array([of(weights) for weights in draws.weights])
