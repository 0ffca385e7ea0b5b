"""A recipe checked against its data and its model, before any device is touched."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import timm

from dualtrain.data.dataset import Dataset
from dualtrain.data.indexed import DICOM_COLUMNS
from dualtrain.data.lineage import Usage
from dualtrain.errors import UserError
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.tiles import epoch_rows
from dualtrain.planning.feature_plan import Workload, with_cached_features
from dualtrain.planning.phase_model import PhaseModel, examine_phases
from dualtrain.planning.task_trial import try_task
from dualtrain.plugins import KEYS, Kind, code_of, registered, unused_entries
from dualtrain.recipe.ineffective_keys import ineffective_keys
from dualtrain.recipe.schema import MAX_VIEWS, SCHEDULES, Recipe
from dualtrain.recipe.task import BUILT_IN_LOSSES
from dualtrain.resolving.resolver import Resolved, resolve
from dualtrain.runs.card import DataCard
from dualtrain.runs.continuing import Intent
from dualtrain.runs.lineage_file import usage_of
from dualtrain.runs.teachers import open_teachers
from dualtrain.system.heap import returnable_tables
from dualtrain.tasks.labels import Labels, read_labels
from dualtrain.tasks.metrics import check_metrics, is_built_in, metric_names, try_plugin_metrics
from dualtrain.training.ineffective_keys import ineffective_for_data, ineffective_for_model, ineffective_for_schedule
from dualtrain.training.schedule import Schedule


@dataclass(frozen=True)
class Job:
    resolved: Resolved
    ancestors: list[Usage]
    labels: Labels
    phase_models: list[PhaseModel]
    """One for each phase."""
    code: dict[str, str]
    """The text of its plugins."""
    warnings: list[str]
    """What may make its result wrong."""
    shortages: dict[int, int] = field(default_factory=dict)
    """By phase, the tensor bytes of the last plan that ran out of memory."""

    @classmethod
    @returnable_tables()
    def prepare(cls, given: Recipe | Resolved, plugins: tuple[Path, ...] = (), runs: int = 1) -> "Job":
        """So many `runs` like this one, itself included, share their cached features."""
        job = cls.of_data(given)
        recipe = job.recipe
        if not job.resolved.continues:
            _refuse_shadowing(recipe)
        check_metrics(recipe.task)
        labels, shapes = job.labels, job.dataset.shapes
        try_plugin_metrics(recipe.task, labels.task, labels.truth[labels.validation])
        phase_models = examine_phases(recipe, labels.encoding, lambda stage: Canvas.holding(shapes, Cropping.of(stage)))
        if registered("task", recipe.task.kind):
            try_task(phase_models[-1], labels)
        workload = Workload.of(shapes, labels.training, labels.validation, runs)
        phase_models = with_cached_features(recipe, phase_models, workload)
        job.schedule.try_out()
        if (names := phase_models[0].survey.in_eval_mode) and not job.resolved.continues:
            raise UserError(
                f"{recipe.model.name} leaves {names[0]} in eval mode, and training would turn that off. Freeze its "
                "weights, or override its train()."
            )
        warnings = [*job.warnings, *_plugin_warnings(recipe, plugins)]
        return replace(job, phase_models=phase_models, code=code_of(recipe.plugin_names, plugins), warnings=warnings)

    @classmethod
    def of_data(cls, given: Recipe | Resolved) -> "Job":
        """Check a recipe against its data alone, without a model."""
        resolved = given if isinstance(given, Resolved) else resolve(given)
        recipe, data = resolved.recipe, resolved.dataset
        teachers = open_teachers(recipe, data)
        ancestors = resolved.ancestors([model.address for each in teachers.values() for model in each.models])
        if data.packing.makes_bags and data.shapes.views > MAX_VIEWS:
            raise UserError(
                f"A sample of {data.name} has {data.shapes.views:,} images, too many for one step. Draw some of them, "
                "as with data.views.count=32."
            )
        _refuse_unsorted_slices(recipe, data)
        labels = read_labels(data, recipe.data, recipe.task, ancestors).taught_by(teachers)
        if (bands := data.packing.bands) and (bands.windows or bands.neighbours or bands.stored not in (1, 3)):
            for key in ("saturation", "hue"):
                if any(getattr(stage.augment, key) for stage in recipe.stage_recipes()):
                    raise UserError(
                        f"augment.{key} mixes red, green and blue, and these channels are not colours. Remove it."
                    )
        samples, largest = (
            len(epoch_rows(recipe, data.masks, labels.training)),
            max(stage.train.batch_size for stage in recipe.stage_recipes()),
        )
        if samples < largest:
            raise UserError(
                f"train.batch_size {largest} exceeds the {samples} training samples that data.validation "
                f"{'and data.fraction leave' if recipe.data.fraction < 1 else 'leaves'} of {len(data)}: lower it."
            )
        warnings = [*data.notes, *labels.notes, *labels.warnings(recipe.task)]
        return cls(resolved, ancestors, labels, [], {}, warnings)

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    @property
    def dataset(self) -> Dataset:
        return self.resolved.dataset

    def notes(self) -> Iterator[str]:
        """The keys that will have no effect."""
        recipe = self.recipe
        idle = [*ineffective_keys(recipe), *ineffective_for_data(recipe, self.dataset, self.labels)]
        idle += [*ineffective_for_model(recipe, self.phase_models), *ineffective_for_schedule(recipe, self.schedule)]
        return self.as_notes(idle)

    def as_notes(self, ineffective: Iterable[str]) -> Iterator[str]:
        """Each sentence starts with its key. A key that the resolver chose is no mistake of the user's."""
        return (f"Note: {each}" for each in ineffective if each.split()[0] not in self.resolved.resolution.choices)

    @cached_property
    def intent(self) -> Intent:
        return Intent(self.recipe, self.card, self.code, self.resolved.resolution, self._lineage)

    def _lineage(self) -> list[Usage]:
        return [usage_of(self.recipe, self.dataset, self.labels), *self.ancestors]

    @property
    def epoch(self) -> np.ndarray:
        """The samples of an epoch, as places among the training samples."""
        return epoch_rows(self.recipe, self.dataset.masks, self.labels.training)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.recipe, len(self.epoch))

    @cached_property
    def card(self) -> DataCard:
        return DataCard(
            encoding=self.labels.encoding,
            views=self.dataset.shapes.views,
            packing=self.dataset.packing.to_json(),
            samples=len(self.dataset),
            fingerprint=self.dataset.fingerprint,
            split_fingerprint=self.labels.split_fingerprint,
            bits=self.dataset.shapes.bits,
            normalisation=self.phase_models[0].survey.normalisation if self.phase_models else None,
        )


def _refuse_unsorted_slices(recipe: Recipe, data: Dataset) -> None:
    """The names of DICOM files say nothing of their order."""
    pool, views = recipe.model.view_pool, recipe.data.views
    if not recipe.model.reads_order or not (views and views.by):
        return
    for source in data.sources:
        if set(DICOM_COLUMNS) & set(source.columns) and not (source.packing.series or source.packing.makes_bags):
            raise UserError(
                f"model.view_pool={pool} reads a sample's images in their order, and the DICOM files of {data.name} "
                "are not sorted by position. Pack them with --series."
            )


def _refuse_shadowing(recipe: Recipe) -> None:
    """A later command that is not given the plugin would run other code under the same name."""
    defaults: list[tuple[Kind, str]] = [("metric", name) for name in metric_names(recipe.task)]
    for kind, name in [*recipe.plugin_names, *defaults]:
        built_in = {
            "loss": name in BUILT_IN_LOSSES or (recipe.task.has_masks and name == "dice"),
            "metric": is_built_in(name, recipe.task),
            "schedule": name in SCHEDULES,
        }
        if registered(kind, name) and (built_in.get(kind) or (kind == "model" and timm.is_model(name))):
            raise UserError(f"{KEYS[kind]}: the {kind} {name} is built in. Register your own under another name.")


def _plugin_warnings(recipe: Recipe, files: tuple[Path, ...]) -> Iterator[str]:
    for path in unused_entries(recipe.plugin_names, files):
        *keys, last = KEYS.values()
        yield f"The recipe names nothing that {path.name} registers. Name it in {', '.join(keys)} or {last}."
    if recipe.model.lora and not (recipe.model.pretrained or recipe.model.init_from):
        yield "model.lora freezes a backbone that is not trained. Set model.pretrained=true or model.init_from."
