"""`task.kind: retrieval`. It is trained as a classifier of identities. Its scores are a `Matches.table`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dualtrain.data.groups import SplitRules
from dualtrain.errors import UserError
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import ErrorAnalysis, Evaluator, SampleRows
from dualtrain.evaluation.metric import Metric
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import INPUT, Choice, Gallery, LabelColumns, Task
from dualtrain.tasks.classification import checks, reading
from dualtrain.tasks.classification.exclusive import Multiclass
from dualtrain.tasks.predictions import Predictions, check_score_names, where_scored
from dualtrain.tasks.retrieval.matching import NEW, NONE, RANKS, TOP, Matches, best_threshold, match

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Retrieval(Multiclass):
    kind = "retrieval"
    metrics = {"map5": Metric(is_share=True)}
    default_metrics = ["map5"]
    averages_scores = False
    uses_gallery = True
    threshold_range = (-1, 1)
    default_threshold = None
    noun = "identities"

    @classmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        reading.one_column(columns, cls.kind)
        return super().read(columns)

    def read_known(self, columns: LabelColumns) -> np.ndarray:
        return reading.known_classes(columns, columns.names[0], self.names, takes_new=columns.key == INPUT)

    def check_names(self, columns: LabelColumns, truth: np.ndarray) -> None:
        checks.check_spellings(columns, columns.names[0], self.names, self.class_counts(truth))

    def check(self, truth: np.ndarray, settings: TaskSection) -> None:
        super().check(truth, settings)
        if settings.new_label in self.names:
            raise UserError(f"task.new_label {settings.new_label!r} is an identity in data.label. Choose another word.")

    @classmethod
    def defaults(cls, recipe: Recipe, counts: dict[str, int], parent: Callable[[], Task | None]) -> Iterator[Choice]:
        return iter(())

    @classmethod
    def split_rules(cls, settings: TaskSection) -> SplitRules:
        return SplitRules(settings.pool_by, many_classes=True, open_set=True)

    def held_out_truth(self, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        return np.where(np.isin(truth, known), truth, NEW)

    def warnings(self, truth: np.ndarray, training: np.ndarray, settings: TaskSection) -> Iterator[str]:
        return iter(())

    def scores(self, averaged: list[np.ndarray], galleries: Sequence[Gallery]) -> np.ndarray:
        return match(averaged, galleries).table

    @property
    def prior(self) -> np.ndarray:
        return Matches(np.array([[NEW] + [NONE] * (TOP - 1)]), np.zeros((1, TOP))).table[0]

    def evaluator(self, settings: TaskSection, cases: Cases) -> Evaluator:
        return RetrievalEvaluator(settings, cases, self)

    def predictions(
        self, settings: TaskSection, ids: Sequence[str], scores: np.ndarray, threshold: float
    ) -> Predictions:
        """Five identities, with their similarities."""
        found = Matches.of_table(np.nan_to_num(scores))
        is_prior = found.identities[:, :1] == NEW
        matches = Matches.of_table(np.where(is_prior, found.table, found.with_new(threshold).table))
        similarities = np.where(np.isnan(scores[:, :1]), np.nan, matches.similarities).astype(np.float32)
        return Predictions(
            ids, where_scored(scores, matches.texts(self.names, settings.new_label)), RANKS, similarities
        )

    def scores_in(self, settings: TaskSection, predictions: Predictions) -> np.ndarray:
        check_score_names(predictions, RANKS)
        texts = [text or "" for text in predictions.predictions]
        return Matches.of_texts(texts, predictions.scores, self.names, settings.new_label).table

    def exported(self, galleries: Sequence[Gallery], threshold: float, temperature: float) -> nn.Module:
        from dualtrain.tasks.retrieval.exporting import Matcher

        return Matcher(galleries, threshold)


@dataclass(frozen=True)
class RetrievalEvaluator(Evaluator):
    """Computes MAP@5. The threshold is the similarity below which an image is called new."""

    task: Retrieval

    @property
    def needs_thresholds(self) -> bool:
        return True

    def threshold(self, scores: np.ndarray, without: int | None = None) -> float:
        if not (rows := self.cases.cross_folds != without).any():
            return 0.5
        return best_threshold(Matches.of_table(scores[rows]), self.cases.truth[rows, 0])

    def stored(self, scores: np.ndarray, threshold: float) -> np.ndarray:
        return Matches.of_table(scores).as_stored(threshold).table

    def losses(self, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """What each sample lacks of a MAP@5 of 1."""
        return 1 - Matches.of_table(scores).with_new(thresholds).precisions(self.cases.truth[:, 0])

    def sample_values(self, name: str, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return 1 - self.losses(scores, thresholds)

    def sample_rows(self, tables: list[np.ndarray], best: int, thresholds: np.ndarray) -> SampleRows:
        names, new_label = self.task.names, self.settings.new_label
        matches = Matches.of_table(tables[best]).with_new(thresholds)
        truth = [new_label if each == NEW else names[int(each)] for each in self.cases.truth[:, 0]]
        similarities = dict(zip(RANKS, matches.similarities.T, strict=True))
        return SampleRows(truth, matches.texts(names, new_label), self.losses(tables[best], thresholds), similarities)

    def analyse(self, scores: np.ndarray, held_out: np.ndarray) -> ErrorAnalysis:
        """Of two equal mistakes, the one with the greater similarity is worse."""
        rows = self.sample_rows([scores], 0, self.held_out_thresholds(scores))
        return ErrorAnalysis(rows.truth, rows.decisions, rows.losses * (2 + rows.scores[RANKS[0]]))
