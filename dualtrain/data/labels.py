"""A data set's columns as a task: targets, extra inputs and the split."""

import hashlib
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.inputs import Input, encode_inputs, fit_input
from dualtrain.data.splits import split
from dualtrain.data.tables.cells import groups, refuse_blanks
from dualtrain.data.targets import LabelSpace, read_target, strata
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Data, Recipe
from dualtrain.recipe.task import Task
from dualtrain.recipe.values import listed


@dataclass(frozen=True)
class Encoding:
    """What the model's outputs and extra inputs stand for."""

    targets: list[LabelSpace]
    """The main one, then the auxiliary ones."""
    inputs: list[Input] = field(default_factory=list)

    @property
    def main(self) -> LabelSpace:
        return self.targets[0]

    @property
    def outputs(self) -> int:
        return sum(target.outputs for target in self.targets)

    @property
    def target_width(self) -> int:
        return sum(target.width for target in self.targets)

    @property
    def input_width(self) -> int:
        return sum(each.width for each in self.inputs)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Encoding":
        return cls([LabelSpace(**each) for each in content["targets"]], [Input(**each) for each in content["inputs"]])

    @classmethod
    def assumed(cls, recipe: Recipe, classes: int) -> "Encoding":
        """Of about the right shapes, for data that is not at hand."""
        task, named = recipe.task, recipe.task.class_weights
        names = list(dict.fromkeys([*(named if isinstance(named, dict) else ()), *map(str, range(classes))]))
        targets: list[LabelSpace] = []
        for kind in (task.kind, *(each.kind for each in task.auxiliary)):
            count = 2 if kind == "binary" or targets else classes
            indexed = kind in ("multiclass", "retrieval")
            targets.append(LabelSpace(kind, names[:count], indexed, [1] * count, count, [1] * count))
        return cls(targets, [Input(name) for name in recipe.data.inputs])


@dataclass(frozen=True)
class Labels:
    encoding: Encoding
    truth: np.ndarray
    """The main target as the table has it: [samples, width]."""
    targets: np.ndarray
    """float32 [samples, target_width]: all targets as they are learned, with NaN for blank ones."""
    inputs: np.ndarray | None
    strata: np.ndarray
    """Each sample's class, or what stands for one in other tasks."""
    training: np.ndarray
    validation: np.ndarray
    pools: np.ndarray | None
    """Each validation sample's group by `task.pool_by`."""
    notes: list[str]
    """What the split left out."""

    @property
    def classes(self) -> list[str]:
        return self.encoding.main.names

    @property
    def split_fingerprint(self) -> str:
        return hashlib.sha256(self.validation.astype("<i8").tobytes()).hexdigest()[:16]


def read_labels(dataset: Dataset, data: Data, task: Task | None = None) -> Labels:
    task, columns, rules = task or Task(), listed(data.label), dataset.rules
    main, truth = read_target(dataset, columns, task.kind, "data.label", task, rules)
    for name, values in zip(columns, truth.T, strict=False):
        refuse_blanks(dataset, np.isnan(values), name, "data.label")
    if task.kind == "retrieval" and task.new_label in main.names:
        raise UserError(f"task.new_label {task.new_label!r} is an identity in data.label. Choose another word.")
    if leaked := {name.casefold() for name in columns} & {name.casefold() for name in data.inputs}:
        raise UserError(f"data.inputs holds {leaked.pop()}, which is the label. Remove it.")
    classes = strata(main, truth)
    notes: list[str] = []
    training, validation = split(dataset, data, task, classes, notes)
    read = [(main, truth)]
    read += [
        read_target(dataset, listed(each.label), each.kind, "task.auxiliary", task, rules) for each in task.auxiliary
    ]
    fitted = [target.fitted(values[training], rules) for target, values in read]
    learned = np.hstack([target.learned(values) for target, (_, values) in zip(fitted, read, strict=True)])
    if len(read) == 1 and main.indexed:
        learned = truth  # One array, not two.
    inputs = [fit_input(dataset, name, name in data.categorical, training, rules) for name in data.inputs]
    pools = groups(dataset, task.pool_by, "task.pool_by", validation)[1] if task.pool_by else None
    encoded = encode_inputs(dataset, inputs)
    return Labels(
        Encoding(fitted, inputs),
        truth,
        learned.astype(np.float32, copy=False),
        encoded,
        classes,
        training,
        validation,
        pools,
        notes,
    )
