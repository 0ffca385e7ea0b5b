"""A finished run's stored validation, or its folds' joined, as scores beside their labelled samples."""

from dataclasses import dataclass, replace

import numpy as np

from dualtrain.console import tell
from dualtrain.data.dataset import Dataset
from dualtrain.errors import UserError
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.images.settings import Packing
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.predictions import read_predictions
from dualtrain.runs.reading import begun_runs, readable
from dualtrain.runs.truth import Truth, read_truth, validated_cases
from dualtrain.tasks.base import Task
from dualtrain.tasks.kinds import task_type
from dualtrain.tasks.labels import read_labels

_REBUILD = "Run train again, which rebuilds it."


@dataclass(frozen=True)
class Scored:
    name: str
    recipe: Recipe
    task: Task
    cases: Cases
    scores: np.ndarray
    readable: np.ndarray
    threshold: float | None = None
    """One that was tuned on other samples."""
    final: np.ndarray | None = None
    """The final weights' own scores, where `scores` are of other epochs: of those that other samples chose."""

    @property
    def final_scores(self) -> np.ndarray:
        return self.scores if self.final is None else self.final

    def evaluator(self) -> Evaluator:
        return self.task.evaluator(self.recipe.task, self.cases)

    def take(self, rows: np.ndarray) -> "Scored":
        final = None if self.final is None else self.final[rows]
        cases, scores, readable = self.cases.take(rows), self.scores[rows], self.readable[rows]
        return replace(self, cases=cases, scores=scores, readable=readable, final=final)

    @classmethod
    def joined(cls, name: str, folds: list["Scored"]) -> "Scored":
        if len(folds) == 1:
            return replace(folds[0], name=name)
        cases = Cases.joined([replace(fold.cases, folds=fold.cases.folds + at) for at, fold in enumerate(folds)])
        samples, counts = np.unique(cases.samples, return_counts=True)
        if (counts > 1).any():
            raise UserError(
                f"The folds of {name} are of different splits: {(counts > 1).sum():,} samples, such as "
                f"{cases.ids[cases.samples == samples[counts.argmax()]][0]}, are validated on by two. Remove the fold "
                "that came from elsewhere, and run train again."
            )
        scores, flags = (np.concatenate([getattr(fold, field) for fold in folds]) for field in ("scores", "readable"))
        is_chosen = any(fold.final is not None for fold in folds)
        final = np.concatenate([fold.final_scores for fold in folds]) if is_chosen else None
        return replace(folds[0], name=name, cases=cases, scores=scores, readable=flags, final=final)


def stored_validation(address: str) -> Scored:
    return Scored.joined(address, [stored_fold(each) for each in begun_runs(address)])


def stored_fold(address: str) -> Scored:
    folder = readable(address, lambda each: [each.summary_file, each.predictions_file, each.truth_file])
    recipe, task = folder.recipe(), folder.card().encoding.main
    task_type(recipe.task.kind)  # Which asks for its plugin.
    if recipe.data.validation is None:
        raise UserError(f"{address} was trained on all its samples. Give labelled data with --input.")
    if folder.finished_summary() is None:
        raise UserError(f"{address} is unfinished, so it has stored no predictions. Run train again, or give --input.")
    try:
        table = read_predictions(folder.predictions_file, task.score_dtype)
        scores = task.scores_in(recipe.task, table)
        truth = read_truth(folder) if folder.truth_file.exists() else _from_its_data(folder, table.scores)
        if list(table.ids) != list(truth.cases.ids):
            raise ValueError("rows are missing or have moved")
    except (OSError, ValueError) as error:
        raise UserError(f"predictions.csv or truth.parquet of {address} is damaged ({error}). {_REBUILD}") from None
    flags = truth.readable
    scored = Scored(address, recipe, task, truth.cases, scores, flags)
    if truth.held_out is None and recipe.train.final_weights == "best":
        tell(
            [
                f"{address} holds only the scores of its best epoch, which these samples chose, so its figures are too "
                "good. Score it on other data with --input, or train it anew."
            ]
        )
    if truth.held_out is None or np.array_equal(truth.held_out[flags], scores[flags]):
        return scored
    return replace(scored, scores=truth.held_out, final=scores)


def own_data(folder: RunFolder, purpose: str) -> Dataset:
    """What a run was trained on, if that is still as it was."""
    try:
        recipe, packing = folder.recipe(), Packing.from_json(folder.card().packing)
        dataset = Dataset(recipe.data, recipe.hardware, labelled=True, packing=packing)
    except UserError as error:
        raise UserError(f"{purpose} needs the data of {folder.address}. {error}") from None
    if dataset.fingerprint != folder.card().fingerprint:
        raise UserError(f"{purpose} needs the data of {folder.address}, and {dataset.name} has changed since.")
    return dataset


def _from_its_data(folder: RunFolder, scores: np.ndarray) -> Truth:
    """For a run without truth.parquet. Its unreadable samples have no scores, or the training set's means."""
    recipe, dataset = folder.recipe(), own_data(folder, "Without truth.parquet, this")
    labels = read_labels(dataset, recipe.data, recipe.task)
    cases, scored = validated_cases(recipe, dataset, labels), ~np.isnan(scores).all(1)
    if labels.task.uses_gallery:  # Without features, nothing is similar.
        return Truth(cases, scored & (scores[:, 1] != 0))
    guessed = np.isclose(scores, labels.task.prior, rtol=2e-7, atol=0).all(1)
    return Truth(cases, scored & (~guessed | guessed.all()))
