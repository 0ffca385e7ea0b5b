"""Opening the runs that a task's options name as its teachers."""

import hashlib

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.lineage import Identities
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.lineage_file import lineage_of, teacher_options
from dualtrain.runs.reading import begun_runs
from dualtrain.runs.trained_weights import check_buildable, trained_run
from dualtrain.tasks.kinds import task_type
from dualtrain.tasks.labels import read_labels
from dualtrain.tasks.teacher import Teacher, TeacherModel
from dualtrain.tasks.vector import VectorTask


def open_teachers(recipe: Recipe, dataset: Dataset) -> dict[str, Teacher]:
    """By the option's name."""
    teachers = {}
    for name, address in teacher_options(recipe.task).items():
        try:
            models = [_model(run, dataset) for run in _honest_folds(address, recipe, dataset)]
        except UserError as error:
            raise UserError(f"task.args.{name}: {error}") from None
        teachers[name] = Teacher(address, models)
    return teachers


def _honest_folds(address: str, recipe: Recipe, dataset: Dataset) -> list[str]:
    """The folds that were not trained on this run's validation samples. Without any, the one that saw the fewest."""
    folds = begun_runs(address)
    if len(folds) == 1 or recipe.data.validation is None:
        return folds
    held_out, identities = read_labels(dataset, recipe.data, recipe.task).validation, Identities.of(dataset)
    seen = [identities.trained_by_any(lineage_of(fold, dataset))[held_out].sum() for fold in folds]
    return [fold for fold, count in zip(folds, seen, strict=True) if not count] or [folds[int(np.argmin(seen))]]


def _model(address: str, dataset: Dataset) -> TeacherModel:
    weights = trained_run(address)
    folder, card = weights.folder, weights.folder.card()
    recipe, encoding = folder.standalone_recipe().stage_recipes()[-1], card.encoding
    if weights.path != folder.weights_file:
        raise UserError(f"{address} is unfinished. Run train again to finish it.")
    kind = task_type(encoding.main.kind)
    if not issubclass(kind, VectorTask) or kind.uses_gallery or encoding.inputs or card.views > 1:
        raise UserError(f"{address} can't be a teacher. That takes a classifier or a regressor of single images.")
    if encoding.channels != (len(dataset.shapes.scales["mean"]) if dataset.shapes.scales else 3):
        raise UserError(f"{address} takes {encoding.channels} channels, unlike these data. Pack them as its own were.")
    check_buildable(folder, recipe)
    content = hashlib.sha256()
    for _, tensor in sorted(weights.read().items()):
        content.update(tensor.float().numpy().tobytes())
    size = recipe.train.image_size
    return TeacherModel(address, recipe.model, encoding, size, card.normalisation, weights.read, content.hexdigest())
