"""Scores for `evaluate` that are not stored: on other labelled data, or on the validation samples in another way."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.console import tell
from dualtrain.data.dataset import Dataset
from dualtrain.data.image_cells import ImageCells
from dualtrain.data.label_cells import LabelCells
from dualtrain.data.tables.cells import Columns
from dualtrain.dataframes import Frame
from dualtrain.errors import RunError, UserError
from dualtrain.inference.ensemble import Ensemble
from dualtrain.inference.inputs import RawOptions, identities_of
from dualtrain.inference.job import InferenceJob
from dualtrain.inference.masks import MaskJob
from dualtrain.plugin_guard import with_plugins
from dualtrain.recipe.label_map import LabelMap
from dualtrain.recipe.schema import Hardware
from dualtrain.recipe.values import ImageSizeLike, listed
from dualtrain.runs.lineage_file import lineage_of
from dualtrain.runs.reading import begun_runs
from dualtrain.runs.truth import cases_of
from dualtrain.runs.validated import Scored, own_data, stored_fold
from dualtrain.tasks.base import INPUT, LabelColumns
from dualtrain.tasks.image_labels import ImageLabels
from dualtrain.tasks.vector import VectorTask, vector_task


@dataclass(frozen=True)
class Scoring:
    """One table of scores to make."""

    ensemble: Ensemble
    inference_job: InferenceJob
    blank: Scored
    """All but the scores."""
    trained_on: frozenset[str] = frozenset()
    """The ids of the samples that its weights have seen."""

    def run(self, hardware: Hardware, backend: Backend) -> Scored:
        if self.ensemble.settings.has_masks:
            counts = MaskJob(self.inference_job, hardware).scores(backend)
            if not np.isfinite(counts.values).all():
                raise RunError(f"The scores are not finite in {backend.traits.precision}. Try --precision fp32.")
            return replace(self.blank, scores=counts.values, readable=counts.readable)
        outputs = self.inference_job.outputs(hardware, backend, features=self.ensemble.task.uses_gallery)
        scores = self.ensemble.scores(outputs, self.ensemble.galleries())
        return replace(self.blank, scores=scores, readable=outputs.readable)


def on_validation(address: str, flips: str | None, image_size: ImageSizeLike | None) -> list[Scoring]:
    """Each fold on the samples that it held out."""
    scorings, dataset = [], None
    for fold in begun_runs(address):
        stored, ensemble = stored_fold(fold), Ensemble.open(fold, flips, image_size)
        if stored.final is not None:
            raise UserError(
                f"The validation samples of {fold} chose its weights, by train.final_weights=best, so scoring them "
                "anew would flatter it. Give other data with --input, or leave out --flips and --image-size."
            )
        dataset = dataset or own_data(ensemble.runs[0].folder, "--flips or --image-size without --input")
        scorings.append(
            Scoring(ensemble, replace(ensemble.on(dataset, RawOptions()), samples=stored.cases.samples), stored)
        )
    return scorings


def on_input(
    ensemble: Ensemble, name: str, input: str | Path | Frame, options: RawOptions, label: list[str]
) -> Scoring:
    """`label` names other columns than those of training."""
    inference_job, recipe, task = ensemble.on(input, options), ensemble.runs[0].recipe, ensemble.task
    source, trained = inference_job.source, listed(recipe.data.label)
    if recipe.task.has_masks and not (isinstance(source, Dataset) and source.masks):
        raise UserError("--input has no masks to compare with. Pack it with `dualtrain pack --masks`.")
    if label and len(label) != len(trained):
        raise UserError(f"--label names {len(label)} column(s), and {name} was trained on {', '.join(trained)}.")
    if (
        not (label or recipe.data.labels_only_images)
        and len(trained) == 1
        and not _has(source, trained[0])
        and _has(source, "label")
    ):
        tell([], [f"--input has no column {trained[0]}, so the labels are taken from its column label."])
        label = ["label"]
    maps = _renamed(recipe.data.label_map, dict(zip(trained, label, strict=False)))
    subtasks = task.subtasks.values() if isinstance(task, VectorTask) else ()
    classes = {*task.names, *(name for _, subtask in subtasks for name in subtask.names)}
    of_images = None
    if recipe.data.labels_only_images:
        if not isinstance(source, Dataset):
            raise UserError(f"{name} has a label for each image, and those are read from shards. Pack --input first.")
        of_images = ImageCells(source)
    cells = LabelCells(
        of_images or source, recipe.data.model_copy(update={"label_map": maps}), label or trained, classes, True
    )
    masks = source.masks if isinstance(source, Dataset) else None
    truth = task.read_known(LabelColumns(cells, cells.main, INPUT, recipe.task, (), masks, source.original_sizes))
    truth = cells.masked(truth) if task.has_own_rows else truth
    if of_images:
        truth = ImageLabels(vector_task(task, "data.image_label"), of_images, truth).of_bags()
    samples = np.flatnonzero(~np.isnan(truth).all(1))
    if not len(samples):
        raise UserError(
            f"No sample of --input has a label in {', '.join(label or trained)}. Name the column in --label."
        )
    if blank := len(truth) - len(samples):
        tell([f"{blank:,} of the {len(truth):,} samples have no label, and are left out."])
    if galleries := ensemble.galleries():
        truth = task.held_out_truth(truth, np.concatenate([each.identities for each in galleries]))
    identities = identities_of(source)
    lineages = [lineage_of(run.address, source if isinstance(source, Dataset) else None) for run in ensemble.runs]
    seen = identities.trained_by_any(usage for lineage in lineages for usage in lineage)
    group = next(iter(recipe.data.validation.groups), None) if recipe.data.validation else None
    if group and not _has(source, group):
        tell([f"--input has no column {group}, so the intervals take its samples as unrelated. --group names another."])
        group = None
    cases = cases_of(source, samples, truth[samples], group, recipe.task.pool_by)
    threshold = None
    validated = np.any([identities.validated_by(lineage[0]) for lineage in lineages], 0)
    if len(reused := samples[validated[samples]]):
        _refuse_if_chosen_by(ensemble, name, source.ids.take(reused).to_pylist())
    else:
        with suppress(UserError):  # Without one that other samples chose, it is cross-fitted on the input.
            threshold = ensemble.threshold("saved")
    scored = Scored(name, recipe, task, cases, np.empty(0), np.empty(0), threshold)
    return Scoring(ensemble, replace(inference_job, samples=samples), scored, frozenset(cases.ids[seen[samples]]))


def held_out_only(scorings: list[Scoring]) -> list[Scoring]:
    """Drop the samples that any of the runs was trained on, so that all are scored on the same ones."""
    seen = frozenset().union(*(each.trained_on for each in scorings))
    if not seen:
        return scorings
    ids, name = scorings[0].blank.cases.ids, " or ".join(each.blank.name for each in scorings if each.trained_on)
    fault = (
        f"{name} was trained on {len(seen):,} of the {len(ids):,} samples, such as {min(seen)}, or on their patients "
        "or copies"
    )
    if seen.issuperset(ids):
        raise UserError(f"{fault}. Give other data, or score the training data on purpose with --include-trained.")
    tell([f"{fault}. They are left out; --include-trained counts them."])
    kept = []
    for each in scorings:
        cases = each.blank.cases.take(np.flatnonzero([name not in seen for name in each.blank.cases.ids]))
        inference_job = replace(each.inference_job, samples=cases.samples)
        kept.append(replace(each, inference_job=inference_job, blank=replace(each.blank, cases=cases)))
    return kept


def score_all(scorings: list[list[Scoring]], hardware: Hardware, plugins: tuple[Path, ...]) -> list[list[Scored]]:
    """Score all runs in one launch, with one run's models on the device at a time."""
    return choose_launcher(hardware).launch(partial(with_plugins, plugins, partial(_run_all, scorings, hardware)))


def _run_all(scorings: list[list[Scoring]], hardware: Hardware, backend: Backend) -> list[list[Scored]]:
    return [[scoring.run(hardware, backend) for scoring in each] for each in scorings]


def _refuse_if_chosen_by(ensemble: Ensemble, name: str, ids: list[str]) -> None:
    """A threshold can be cross-fitted on any samples. An epoch or a blend that they have chosen can't."""
    if ensemble.saved or any(run.recipe.train.final_weights == "best" for run in ensemble.runs):
        raise UserError(
            f"{len(ids):,} samples of --input, such as {ids[0]}, are validation samples of {name}. They chose its "
            f"{'blend' if ensemble.saved else 'best epoch'}, and would flatter it. Leave them out, or evaluate the "
            "run's folder without --input, which cross-fits that choice."
        )


def _renamed(label_map: LabelMap, columns: dict[str, str]) -> LabelMap:
    """The map, with each column's own entries under that column's new name."""
    folded = {old.casefold(): new for old, new in columns.items()}
    return {
        columns.get(key, folded.get(key.casefold(), key)) if isinstance(each, dict) else key: each
        for key, each in label_map.items()
    }


def _has(source: Columns, column: str) -> bool:
    try:
        source.column(column)
    except UserError:
        return False
    return True
