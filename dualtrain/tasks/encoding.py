"""`Encoding`: what a model's inputs and outputs stand for. A run stores it, so that predicting needs no data."""

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dualtrain.data.inputs import Input
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.values import listed
from dualtrain.tasks.base import Task
from dualtrain.tasks.kinds import stored_task, task_type
from dualtrain.tasks.vector import VectorTask, vector_task

if TYPE_CHECKING:
    from torch import Tensor, nn

    from dualtrain.models.heads import FeatureInfo

Rows = TypeVar("Rows", np.ndarray, "Tensor")
WEIGHT = "data.weight"
"""The name under which `data.weight` travels with the targets."""
_OF_IMAGES = "data.image_label"
_ALWAYS_STORED: dict[str, Any] = {"indexed": False, "spreads": [], "columns": [], "sizes": [], "ranges": []}
"""run.json has these keys for every task."""


@dataclass(frozen=True)
class Encoding:
    tasks: list[Task]
    """The main one, then the auxiliary ones."""
    inputs: list[Input] = field(default_factory=list)
    weighted: bool = False
    """Whether each sample has a weight."""
    scales: dict[str, list[float]] | None = None
    """Of channels that are data, as `Levels.scales` gives them."""
    image_task: VectorTask | None = None
    """That of `data.image_label`."""

    @property
    def channels(self) -> int:
        """The number of channels in the model's input."""
        return len(self.scales["mean"]) if self.scales else 3

    @property
    def main(self) -> Task:
        return self.tasks[0]

    @property
    def outputs(self) -> int:
        return sum(task.outputs for task in self.tasks if task is self.main or not task.overrides("head"))

    @property
    def main_outputs(self) -> int:
        return self.main.outputs

    @property
    def image_outputs(self) -> int:
        """The logits of each image of a bag, which follow the bag's own `outputs`."""
        return self.image_task.outputs if self.image_task else 0

    def activate_images(self, outputs: "Tensor", first: VectorTask) -> "Tensor":
        """As `activate` for each view, as [N, views * names]."""
        assert self.image_task is not None
        own = outputs[:, self.outputs :].reshape(-1, self.image_outputs)
        return self.image_task.activate_like(own, first).reshape(len(outputs), -1)

    def main_part(self, outputs: Rows) -> Rows:
        """The main task's columns of a model's outputs."""
        return outputs[:, : self.main.outputs] if self.tasks[1:] or self.image_task else outputs

    def activate(self, outputs: "Tensor", first: Task | None = None) -> "Tensor":
        """`Task.activate` of the main task's outputs, on the scale of an ensemble's `first` task."""
        own = self.main_part(outputs.flatten(1))
        if isinstance(self.main, VectorTask) and isinstance(first, VectorTask):
            return self.main.activate_like(own, first)
        return self.main.activate(own)

    @property
    def has_decoder(self) -> bool:
        """Whether the main task has a head of its own, in place of the classifier."""
        return self.main.overrides("head")

    @property
    def has_auxiliary_decoder(self) -> bool:
        return any(task.overrides("head") for task in self.tasks[1:])

    def decoder(self, features: "FeatureInfo") -> "nn.Module | None":
        return next(task for task in self.tasks if task.overrides("head")).head(features)

    @property
    def target_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of one sample's `Batch.targets`."""
        shapes = {
            target_name(number, name): shape
            for number, task in enumerate(self.tasks)
            for name, shape in task.target_shapes.items()
        }
        return shapes | ({WEIGHT: ()} if self.weighted else {})

    @property
    def input_width(self) -> int:
        return sum(each.width for each in self.inputs)

    def to_json(self) -> dict[str, Any]:
        content = asdict(replace(self, tasks=[], image_task=None))
        del content["tasks"], content["image_task"]
        if self.image_task:
            content["image_target"] = {"kind": self.image_task.kind} | self.image_task.to_json()
        return {"targets": [{"kind": task.kind} | _ALWAYS_STORED | task.to_json() for task in self.tasks], **content}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Encoding":
        tasks, inputs = list(map(stored_task, content["targets"])), [Input(**each) for each in content["inputs"]]
        of_images = vector_task(stored_task(content["image_target"]), _OF_IMAGES) if "image_target" in content else None
        return cls(tasks, inputs, content.get("weighted", False), content.get("scales"), of_images)

    @classmethod
    def assumed(cls, recipe: Recipe, classes: int) -> "Encoding":
        """An encoding of about the right shapes, for data that is not at hand."""
        settings, weights = recipe.task, recipe.task.class_weights
        given = [*settings.classes, *(weights if isinstance(weights, dict) else ())]
        names = list(dict.fromkeys([*given, *map(str, range(max(2, classes)))]))
        tasks = [task_type(settings.kind).placeholder(names, classes, listed(recipe.data.label))]
        tasks = [replace(tasks[0], args=settings.args)]
        tasks += [task_type(each.kind).placeholder(names, 2, listed(each.label)) for each in settings.auxiliary]
        data, of_images = recipe.data, None
        if data.image_label:
            beside = task_type(settings.image_kind).placeholder(names, 2, listed(data.image_label))
            of_images = vector_task(tasks[0] if data.labels_only_images else beside, _OF_IMAGES)
        return cls(tasks, [Input(name) for name in data.inputs], data.weight is not None, image_task=of_images)


def target_name(task: int, name: str) -> str:
    """The name in a batch of a target of the task at this place."""
    return f"auxiliary {task} {name}" if task else name
