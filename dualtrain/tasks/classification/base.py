"""`Classification`: what the tasks whose scores are probabilities have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import special

from dualtrain.errors import UserError, quoted, shortened, suggest
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import Choice, Gallery
from dualtrain.tasks.vector import VectorTask

if TYPE_CHECKING:
    from torch import nn

_SHOWN_CLASSES = 30


@dataclass(frozen=True)
class Classification(VectorTask):
    one_of_many: ClassVar[bool] = False
    """Whether the prediction is the name with the highest score, and not each name that passes a threshold."""
    noun: ClassVar[str] = "classes"

    def class_counts(self, truth: np.ndarray) -> np.ndarray:
        """How many of these samples have each name."""
        return np.nansum(self.as_scores(truth), 0)

    def check(self, truth: np.ndarray, settings: TaskSection) -> None:
        if np.count_nonzero(counts := self.class_counts(truth)) < 2:
            raise UserError(
                f"data.label: every sample's class is {self.names[counts.argmax()]!r}; training needs two classes."
            )

    def summary(self, truth: np.ndarray, training: np.ndarray, validation: np.ndarray) -> str:
        trained, validated = (self.class_counts(truth[rows]) for rows in (training, validation))
        order = np.arange(len(trained)) if len(trained) <= _SHOWN_CLASSES else np.argsort(-trained, kind="stable")
        texts = [f"{shortened(self.names[at], 40)!r} {trained[at]:,.0f}/{validated[at]:,.0f}" for at in order]
        if len(texts) > _SHOWN_CLASSES:
            texts[10:-5] = [f"{len(texts) - 15:,} more"]
        return f"{len(trained):,} {self.noun}, with their training/validation samples: {', '.join(texts)}."

    def warnings(self, truth: np.ndarray, training: np.ndarray, settings: TaskSection) -> Iterator[str]:
        counts = zip(self.names, self.class_counts(truth[training]), self.class_counts(truth), strict=True)
        if unseen := [name for name, in_training, in_all in counts if in_all and not in_training]:
            yield (
                f"data.label: no training sample has {quoted(unseen)}, so it can't be learned. Check the labels and "
                "the split."
            )

    def class_weights(self, settings: TaskSection) -> np.ndarray | None:
        if settings.class_weights is None:
            return None
        if settings.class_weights == "balanced":
            return self.balanced_weights(np.maximum(1, self.counts))
        for name in settings.class_weights.keys() - set(self.names):
            raise UserError(f"task.class_weights: there is no class {name}.{suggest(name, self.names)}")
        return np.array([settings.class_weights.get(name, 1) for name in self.names])

    def balanced_weights(self, counts: np.ndarray) -> np.ndarray:
        return self.samples / (np.count_nonzero(self.counts) * counts)

    def sample_losses(self, y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return -y_true * np.log(np.maximum(scores, 1e-38))

    def each_against_the_rest(self, y_true: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each class or label that a metric averages over: whether a sample has it, and its score."""
        return y_true >= 0.5, scores

    @property
    def even_chances(self) -> np.ndarray:
        """Each name's probability if nothing is known."""
        return np.full(len(self.names), 1 / len(self.names))

    def logits_of(self, scores: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(scores, 1e-30))

    def probabilities_of(self, logits: np.ndarray) -> np.ndarray:
        """Undoes `logits_of`."""
        return special.softmax(logits, 1)

    def tempered(self, scores: np.ndarray, temperature: float) -> np.ndarray:
        return scores if temperature == 1 else self.probabilities_of(self.logits_of(scores) / temperature)

    def exported(self, galleries: Sequence[Gallery], threshold: float, temperature: float) -> nn.Module:
        from dualtrain.tasks.exporting import MeanScores, TemperedScores

        if temperature == 1:
            return MeanScores()
        sizes = [len(task.names) for _, task in self.subtasks.values()] or [len(self.names)]
        return TemperedScores(temperature, None if self.independent_outputs else sizes)


def oversampling(recipe: Recipe, counts: dict[str, int]) -> Iterator[Choice]:
    """Draw rare classes more often, unless the recipe deals with them in another way."""
    largest, smallest, settings = max(counts.values()), min(counts.values()), recipe.task
    if largest > 10 * smallest and not (settings.class_weights or settings.loss == "focal" or recipe.data.weight):
        reason = f"The largest class has {largest:,} samples and the smallest {smallest:,}."
        yield Choice("train.balance", 0.5, f"{reason} Rare classes are drawn more often.")
