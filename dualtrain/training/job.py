"""A recipe checked against its data and its model, before any device is touched."""

import os
from dataclasses import dataclass

from dualtrain.data.dataset import Dataset
from dualtrain.data.decoding import Canvas
from dualtrain.data.framing import Framing
from dualtrain.data.labels import Labels, read_labels
from dualtrain.errors import UserError
from dualtrain.memory.workload import Workload
from dualtrain.recipe.schema import Recipe
from dualtrain.reporting.console import warn
from dualtrain.training.folder import DataCard


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    labels: Labels
    workload: Workload

    @classmethod
    def prepare(cls, recipe: Recipe) -> "Job":
        dataset = Dataset(recipe.data, recipe.hardware)
        labels = read_labels(dataset, recipe.data)
        if os.environ.get("RANK", "0") == "0":
            for note in dataset.notes:
                warn(note)
        if len(labels.training) < recipe.train.batch_size:
            raise UserError(
                f"train.batch_size {recipe.train.batch_size} exceeds the {len(labels.training)} training samples "
                f"that data.validation leaves of {len(dataset)}: lower it."
            )
        canvas = Canvas.holding(dataset.shapes, Framing.of(recipe))
        return cls(dataset, labels, Workload.examine(recipe, len(labels.classes), canvas, len(labels.training)))

    @property
    def recipe(self) -> Recipe:
        return self.workload.recipe

    @property
    def card(self) -> DataCard:
        return DataCard(
            classes=self.labels.classes,
            class_counts=self.labels.class_counts,
            packing=self.dataset.packing.to_json(),
            samples=len(self.dataset),
            fingerprint=self.dataset.fingerprint,
            split_fingerprint=self.labels.split_fingerprint,
        )
