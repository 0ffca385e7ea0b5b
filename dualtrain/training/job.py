"""A recipe checked against its data and its model, before any device is touched."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from dualtrain.data.dataset import Dataset, open_dataset
from dualtrain.data.label_doubts import label_doubts
from dualtrain.data.labels import Labels, read_labels
from dualtrain.data.presence import read_presence
from dualtrain.data.split_doubts import split_doubts
from dualtrain.errors import UserError
from dualtrain.evaluation.metrics import check_metrics, is_built_in, try_own_metrics
from dualtrain.host.heap import returnable_tables
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.framing import Framing
from dualtrain.memory.phase_model import PhaseModel, examine_phases
from dualtrain.models.losses import BUILT_IN_LOSSES
from dualtrain.plugins import KEYS, code_of, registered, unused_entries
from dualtrain.recipe.effects import idle_keys
from dualtrain.recipe.schema import SCHEDULES, Recipe
from dualtrain.runs.card import DataCard
from dualtrain.runs.continuing import Intent
from dualtrain.training.idle_keys import idle_for_data, idle_for_model, idle_for_schedule
from dualtrain.training.schedule import Schedule


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    dataset: Dataset
    labels: Labels
    phase_models: list[PhaseModel]
    """One for each phase."""
    code: dict[str, str]
    """The text of its plugins."""
    doubts: list[str]
    """What may make its result wrong."""
    shortages: dict[int, int] = field(default_factory=dict)
    """By phase, the tensor bytes of the last plan that ran out of memory."""

    @classmethod
    @returnable_tables()
    def prepare(cls, recipe: Recipe, dataset: Dataset | None = None, plugins: tuple[Path, ...] = ()) -> "Job":
        check_metrics(recipe.task)
        job = cls.of_data(recipe, dataset)
        labels, shapes = job.labels, job.dataset.shapes
        try_own_metrics(recipe.task, labels.encoding.main, labels.truth[labels.validation])
        phase_models = examine_phases(recipe, labels.encoding, lambda stage: Canvas.holding(shapes, Framing.of(stage)))
        job.schedule.try_out()
        doubts = [*job.doubts, *_plugin_doubts(recipe, plugins, phase_models[0])]
        return replace(job, phase_models=phase_models, code=code_of(recipe.plugin_names, plugins), doubts=doubts)

    @classmethod
    def of_data(cls, recipe: Recipe, dataset: Dataset | None = None) -> "Job":
        """Without a model."""
        data = open_dataset(recipe) if dataset is None else dataset
        labels = read_labels(data, recipe.data, recipe.task)
        if (bands := data.packing.bands) and (bands.windows or bands.neighbours or bands.stored not in (1, 3)):
            for key in ("saturation", "hue"):
                if any(getattr(stage.augment, key) for stage in recipe.stage_recipes()):
                    raise UserError(
                        f"augment.{key} mixes red, green and blue, and these channels are not colours. Remove it."
                    )
        samples, largest = len(labels.training), max(stage.train.batch_size for stage in recipe.stage_recipes())
        if samples < largest:
            raise UserError(
                f"train.batch_size {largest} exceeds the {samples} training samples that data.validation "
                f"{'and data.fraction leave' if recipe.data.fraction < 1 else 'leaves'} of {len(data)}: lower it."
            )
        doubts = [*labels.notes, *label_doubts(data, recipe.data, recipe.task, labels)]
        return cls(recipe, data, labels, [], {}, [*doubts, *split_doubts(data, recipe.data, recipe.task, labels)])

    def notes(self) -> Iterator[str]:
        """What was assumed, and the keys that will have no effect."""
        recipe, classes = self.recipe, self.labels.classes
        if recipe.task.kind == "binary" and recipe.task.positive is None and read_presence(classes) != [0, 1]:
            yield f"The positive class is {classes[1]!r}. task.positive chooses the other."
        idle = [*idle_keys(recipe), *idle_for_data(recipe, self.dataset, self.labels)]
        idle += [*idle_for_model(recipe, self.phase_models), *idle_for_schedule(recipe, self.schedule)]
        yield from (f"Note: {note}" for note in idle)

    @cached_property
    def intent(self) -> Intent:
        return Intent(self.recipe, self.card, self.code)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.recipe, len(self.labels.training))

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
        )


def _plugin_doubts(recipe: Recipe, files: tuple[Path, ...], first: PhaseModel) -> Iterator[str]:
    for kind, name in recipe.plugin_names:
        built_in = {"loss": name in BUILT_IN_LOSSES, "metric": is_built_in(name), "schedule": name in SCHEDULES}
        if registered(kind, name) and built_in.get(kind):
            yield f"The {kind} {name} is built in, so your own is not used. Register yours under another name."
    for path in unused_entries(recipe.plugin_names, files):
        *keys, last = KEYS.values()
        yield f"The recipe names nothing that {path.name} registers. Name it in {', '.join(keys)} or {last}."
    if recipe.model.lora and not (recipe.model.pretrained or recipe.model.init_from):
        yield "model.lora freezes a backbone that is not trained. Set model.pretrained=true or model.init_from."
    if names := first.survey.in_eval_mode:
        yield (
            f"{recipe.model.name} leaves {names[0]} in eval mode, and training turns that off. Freeze its weights, or "
            "override its train()."
        )
