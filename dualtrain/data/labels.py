"""A data set's columns as a task: targets, extra inputs and the split."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.indexed import find_column
from dualtrain.data.inputs import Input, encode_inputs, fit_input
from dualtrain.data.known_labels import read_stated
from dualtrain.data.label_cells import LabelCells
from dualtrain.data.label_checks import check_classes, check_learnable, check_order
from dualtrain.data.lineage import Usage
from dualtrain.data.splits import split
from dualtrain.data.tables.cells import Columns, groups, refuse_blanks
from dualtrain.data.tables.numbers import numbers
from dualtrain.data.targets import LabelSpace, read_target, strata
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Data, Recipe
from dualtrain.recipe.task import Auxiliary, Task
from dualtrain.recipe.values import listed


@dataclass(frozen=True)
class Encoding:
    """What the model's outputs and inputs stand for."""

    targets: list[LabelSpace]
    """The main one, then the auxiliary ones."""
    inputs: list[Input] = field(default_factory=list)
    weighted: bool = False
    """Whether each sample's weight follows its targets."""
    scales: dict[str, list[float]] | None = None
    """Of channels that are data, as `Levels.scales` gives them."""

    @property
    def channels(self) -> int:
        """The number of channels in the model's input."""
        return len(self.scales["mean"]) if self.scales else 3

    @property
    def main(self) -> LabelSpace:
        return self.targets[0]

    @property
    def outputs(self) -> int:
        return sum(target.outputs for target in self.targets)

    @property
    def target_width(self) -> int:
        return sum(target.width for target in self.targets) + self.weighted

    @property
    def input_width(self) -> int:
        return sum(each.width for each in self.inputs)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Encoding":
        targets, inputs = (
            [LabelSpace(**each) for each in content["targets"]],
            [Input(**each) for each in content["inputs"]],
        )
        return cls(targets, inputs, content.get("weighted", False), content.get("scales"))

    @classmethod
    def assumed(cls, recipe: Recipe, classes: int) -> "Encoding":
        """An encoding of about the right shapes, for data that is not at hand."""
        task, named = recipe.task, recipe.task.class_weights
        given = [*task.classes, *(named if isinstance(named, dict) else ())]
        names = list(dict.fromkeys([*given, *map(str, range(classes))]))
        targets: list[LabelSpace] = []
        for kind in (task.kind, *(each.kind for each in task.auxiliary)):
            count = 2 if kind == "binary" or targets else classes
            indexed = kind in ("multiclass", "retrieval")
            targets.append(LabelSpace(kind, names[:count], indexed, [1] * count, count, [1] * count))
        if task.kind == "multitarget":
            several = LabelSpace.of_columns(dict.fromkeys(listed(recipe.data.label), names[:classes]))
            targets[0] = replace(
                several, names=[*names, *several.names][: several.outputs], counts=[1] * several.outputs
            )
        return cls(targets, [Input(name) for name in recipe.data.inputs], recipe.data.weight is not None)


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
    """What the split left out, and what the label map did not find."""

    @property
    def classes(self) -> list[str]:
        return self.encoding.main.names

    @property
    def labelled(self) -> np.ndarray:
        """A mask of the training samples of whose main target anything is known."""
        return ~np.isnan(self.truth[self.training]).all(1)

    @property
    def split_fingerprint(self) -> str:
        return hashlib.sha256(self.validation.astype("<i8").tobytes()).hexdigest()[:16]


def read_labels(dataset: Dataset, data: Data, task: Task | None = None, ancestors: Sequence[Usage] = ()) -> Labels:
    """`ancestors` are the runs that the first weights come from, whose training samples are not held out."""
    task, columns = task or Task(), listed(data.label)
    others = [name for each in task.auxiliary for name in listed(each.label)]
    stated = {*task.classes, *(name for each in task.auxiliary for name in each.classes)}
    cells = LabelCells(dataset, data, columns, stated)
    notes = list(cells.idle_entries([*columns, *others]))
    main, truth = _read_checked(cells, columns, task, "data.label", task)
    truth = cells.masked(truth)
    _check_blanks(cells, main, truth)
    check_learnable(main, truth)
    check_order(task, main)
    if task.kind == "retrieval" and task.new_label in main.names:
        raise UserError(f"task.new_label {task.new_label!r} is an identity in data.label. Choose another word.")
    found = partial(find_column, columns=dataset.columns, where=dataset.name)
    if leaked := set(map(found, columns)) & set(map(found, data.inputs)):
        raise UserError(f"data.inputs holds {leaked.pop()}, which is the label. Remove it.")
    classes = strata(main, truth)
    training, validation = split(dataset, data, task, classes, notes, ancestors)
    read = [(main, truth)]
    read += [_read_checked(cells, listed(each.label), each, "task.auxiliary", task) for each in task.auxiliary]
    fitted = [target.fitted(values[training]) for target, values in read]
    learned = np.hstack([target.learned(values) for target, (_, values) in zip(fitted, read, strict=True)])
    if len(read) == 1 and main.indexed:
        learned = truth  # One array, not two.
    if data.weight is not None:
        learned = np.hstack([learned, _weights(dataset, data.weight, training)[:, None]])
    inputs = [fit_input(dataset, name, name in data.categorical, training, validation) for name in data.inputs]
    pools = groups(dataset, task.pool_by, "task.pool_by", validation)[1] if task.pool_by else None
    encoded = encode_inputs(dataset, inputs)
    return Labels(
        Encoding(fitted, inputs, data.weight is not None, dataset.shapes.scales),
        truth,
        learned.astype(np.float32, copy=False),
        encoded,
        classes,
        training,
        validation,
        pools,
        notes,
    )


def _read_checked(
    cells: LabelCells, columns: list[str], section: Task | Auxiliary, key: str, task: Task
) -> tuple[LabelSpace, np.ndarray]:
    """One target, with the classes that its section of the recipe lists, or else with those in its cells."""
    if section.classes:
        return read_stated(cells, columns, section.kind, section.classes, key, task)
    target, values = read_target(cells, columns, section.kind, key, task)
    check_classes(cells, columns, target, values, key, task)
    return target, values


def _check_blanks(cells: LabelCells, target: LabelSpace, truth: np.ndarray) -> None:
    firsts = truth[:, [place.start for place, _ in target.parts]] if target.sizes else truth
    remedy = " data.blank_labels=ignore trains on what is known." * (target.kind != "retrieval")
    for name, blank in zip(cells.main, np.isnan(firsts).T, strict=False):
        if blank.all():
            refuse_blanks(cells, blank, name, "data.label")
        if cells.data.blank_labels == "refuse" and blank.any():
            # Soft labels are blank together.
            causes = cells.main if target.kind == "multiclass" else [name]
            refuse_blanks(cells, blank & ~np.any(list(map(cells.unknown, causes)), 0), name, "data.label", remedy)


def _weights(table: Columns, name: str, training: np.ndarray) -> np.ndarray:
    values, trained = numbers(table, name, "data.weight"), np.isin(np.arange(len(table.ids)), training)
    refuse_blanks(table, np.isnan(values) & trained, name, "data.weight")
    if len(wrong := np.flatnonzero((values < 0) & trained)):
        raise UserError(
            f"data.weight: {name} is {values[wrong[0]]:g} for {table.ids[wrong[0]]}, and must be 0 or more."
        )
    if not values[trained].any():
        raise UserError(f"data.weight: {name} is 0 for every training sample.")
    return np.nan_to_num(values)
