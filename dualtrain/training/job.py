"""A recipe checked against its data and its model, before any device is touched."""

from dataclasses import dataclass
from functools import cached_property

from dualtrain.console import say, speaks_for_all, warn
from dualtrain.data.dataset import Dataset, open_dataset
from dualtrain.data.labels import Labels, read_labels
from dualtrain.data.tables.cells import number
from dualtrain.data.targets import look_alikes
from dualtrain.errors import UserError
from dualtrain.evaluation.metrics import check_metrics
from dualtrain.host.heap import returnable_tables
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.framing import Framing
from dualtrain.memory.phase_model import PhaseModel, examine_phases
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.folder import DataCard
from dualtrain.training.schedule import Schedule


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    dataset: Dataset
    labels: Labels
    phase_models: list[PhaseModel]
    """One for each phase."""

    @classmethod
    @returnable_tables()
    def prepare(cls, recipe: Recipe, dataset: Dataset | None = None) -> "Job":
        check_metrics(recipe.task)
        data = open_dataset(recipe) if dataset is None else dataset
        labels = read_labels(data, recipe.data, recipe.task)
        speaks = speaks_for_all()
        if (alike := look_alikes(labels.classes)) and speaks:
            names = " and ".join(map(repr, alike[0]))
            warn(f"data.label: {names} count as different classes. Mend the table if they are one.")
        if recipe.task.kind == "binary" and recipe.task.positive is None and number(labels.classes[1]) != 1 and speaks:
            say(f"The positive class is {labels.classes[1]!r}. task.positive chooses the other.")
        samples, largest = len(labels.training), max(stage.train.batch_size for stage in recipe.stage_recipes())
        if samples < largest:
            raise UserError(
                f"train.batch_size {largest} exceeds the {samples} training samples that data.validation "
                f"{'and data.fraction leave' if recipe.data.fraction < 1 else 'leaves'} of {len(data)}: lower it."
            )
        phase_models = examine_phases(
            recipe, labels.encoding, lambda stage: Canvas.holding(data.shapes, Framing.of(stage))
        )
        return cls(recipe, data, labels, phase_models)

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
        )
