"""A finished run's stored validation, or its folds' joined, as scores beside their labelled samples."""

from dataclasses import dataclass, replace

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.labels import read_labels
from dualtrain.data.targets import LabelSpace
from dualtrain.errors import UserError
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.retrieval import Matches
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.predictions import as_written, read_predictions
from dualtrain.runs.reading import begun_runs, readable
from dualtrain.runs.truth import read_truth, validated_cases

_REBUILD = "Run train again, which rebuilds it."


@dataclass(frozen=True)
class Scored:
    name: str
    recipe: Recipe
    target: LabelSpace
    cases: Cases
    scores: np.ndarray
    """For retrieval, a `Matches.table`."""
    readable: np.ndarray
    threshold: float | None = None
    """One that was tuned on other samples."""

    def take(self, rows: np.ndarray) -> "Scored":
        return replace(self, cases=self.cases.take(rows), scores=self.scores[rows], readable=self.readable[rows])

    @classmethod
    def joined(cls, name: str, folds: list["Scored"]) -> "Scored":
        cases = [
            replace(fold.cases, folds=fold.cases.folds + number * (len(folds) > 1)) for number, fold in enumerate(folds)
        ]
        scores, flags = (np.concatenate([getattr(fold, field) for fold in folds]) for field in ("scores", "readable"))
        return cls(name, folds[0].recipe, folds[0].target, Cases.joined(cases), scores, flags, folds[0].threshold)


def stored_validation(address: str) -> Scored:
    return Scored.joined(address, [stored_fold(each) for each in begun_runs(address)])


def stored_fold(address: str) -> Scored:
    folder = readable(address, lambda each: [each.summary_file, each.predictions_file, each.truth_file])
    recipe, target = folder.recipe(), folder.card().encoding.main
    if recipe.data.validation is None:
        raise UserError(f"{address} was trained on all its samples. Give labelled data with --input.")
    if folder.finished_summary() is None:
        raise UserError(f"{address} is unfinished, so it has stored no predictions. Run train again, or give --input.")
    try:
        table = read_predictions(folder.predictions_file)
        cases, flags = read_truth(folder) if folder.truth_file.exists() else _from_its_data(folder, table.scores)
        if list(table.ids) != list(map(as_written, cases.ids)):
            raise ValueError("rows are missing or have moved")
    except (OSError, ValueError) as error:
        raise UserError(f"predictions.csv or truth.parquet of {address} is damaged ({error}). {_REBUILD}") from None
    scores = table.scores
    if recipe.task.kind == "retrieval":
        scores = Matches.of_texts(table.predictions, scores, target.names, recipe.task.new_label).table
    return Scored(address, recipe, target, cases, scores, flags)


def own_data(folder: RunFolder, purpose: str) -> Dataset:
    """What a run was trained on, if that is still as it was."""
    try:
        dataset = Dataset.of(folder.recipe())
    except UserError as error:
        raise UserError(f"{purpose} needs the data of {folder.address}. {error}") from None
    if dataset.fingerprint != folder.card().fingerprint:
        raise UserError(f"{purpose} needs the data of {folder.address}, and {dataset.name} has changed since.")
    return dataset


def _from_its_data(folder: RunFolder, scores: np.ndarray) -> tuple[Cases, np.ndarray]:
    """For a run from before truth.parquet. Its unreadable samples are those with the training set's means."""
    recipe, dataset = folder.recipe(), own_data(folder, "Without truth.parquet, this")
    labels = read_labels(dataset, recipe.data, recipe.task)
    if recipe.task.kind == "retrieval":
        return validated_cases(recipe, dataset, labels), scores[:, 1] != 0
    guessed = np.isclose(scores, labels.encoding.main.means, rtol=2e-7, atol=0).all(1)
    return validated_cases(recipe, dataset, labels), ~guessed | guessed.all()
