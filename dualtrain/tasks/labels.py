"""`read_labels`: a data set's columns as its tasks read them, with the extra inputs and the split."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dualtrain.data.dataset import Dataset
from dualtrain.data.groups import SplitRules
from dualtrain.data.image_cells import IMAGE_LABEL, ImageCells
from dualtrain.data.indexed import find_column
from dualtrain.data.inputs import encode_inputs, fit_input
from dualtrain.data.label_cells import LabelCells
from dualtrain.data.lineage import Usage
from dualtrain.data.splits import split
from dualtrain.data.tables.cells import Columns, groups, refuse_blanks
from dualtrain.data.tables.numbers import numbers
from dualtrain.data.teachers import taught
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Data
from dualtrain.recipe.task import Auxiliary, TaskSection
from dualtrain.recipe.values import listed
from dualtrain.tasks.base import LabelColumns, Task
from dualtrain.tasks.encoding import WEIGHT, Encoding, target_name
from dualtrain.tasks.image_labels import ImageLabels
from dualtrain.tasks.kinds import task_type
from dualtrain.tasks.teacher import Teacher
from dualtrain.tasks.vector import VectorTask, vector_task


@dataclass(frozen=True)
class Labels:
    encoding: Encoding
    truth: np.ndarray
    """The main task's, a row for each sample."""
    soft_truth: np.ndarray
    """The same, or with pseudo-labels of classes a share for each class."""
    targets: dict[str, np.ndarray]
    """The float32 targets of all tasks and samples, in the `Encoding.target_shapes`."""
    inputs: np.ndarray | None
    strata: np.ndarray
    """Each sample's class, or what stands for one in other tasks."""
    training: np.ndarray
    validation: np.ndarray
    pools: np.ndarray | None
    """Each validation sample's group by `task.pool_by`."""
    notes: list[str]
    """What the split left out, and what the label map did not find."""
    teachers: list[Usage]
    """The runs behind its pseudo-labels."""
    images: ImageLabels | None = None
    """Those of `data.image_label`."""

    @property
    def task(self) -> Task:
        return self.encoding.main

    @property
    def classes(self) -> list[str]:
        return self.task.names

    def taught_by(self, teachers: dict[str, Teacher]) -> "Labels":
        digests = [model.sha256 for teacher in teachers.values() for model in teacher.models]
        main = replace(self.task, teachers=teachers, teacher_digests=digests)
        return replace(self, encoding=replace(self.encoding, tasks=[main, *self.encoding.tasks[1:]]))

    @property
    def labelled(self) -> np.ndarray:
        """A mask of the training samples of whose main target anything is known."""
        return ~np.isnan(self.truth[self.training]).all(1)

    @property
    def split_fingerprint(self) -> str:
        return hashlib.sha256(self.validation.astype("<i8").tobytes()).hexdigest()[:16]

    def summary(self) -> str:
        """What is about to be learned, for a look before step 1."""
        text = self.task.summary(self.truth, self.training, self.validation)
        if share := np.isnan(self.truth[np.append(self.training, self.validation)]).mean():
            text += f" {share:.1%} of the labels are unknown, and add no loss and no metric."
        return text

    def warnings(self, settings: TaskSection) -> Iterator[str]:
        """Warnings of labels that can't be learned, or that suit another kind of task."""
        return self.task.warnings(self.truth, self.training, settings)


def split_rules(settings: TaskSection) -> SplitRules:
    return task_type(settings.kind).split_rules(settings)


def read_labels(
    dataset: Dataset, data: Data, settings: TaskSection | None = None, ancestors: Sequence[Usage] = ()
) -> Labels:
    """`ancestors` are the runs that the first weights come from, whose training samples are not held out."""
    settings = settings or TaskSection()
    columns = listed(data.label) if task_type(settings.kind).has_labels() else []
    others = [name for each in settings.auxiliary for name in listed(each.label)] + listed(data.image_label or [])
    stated = {*settings.classes, *(name for each in settings.auxiliary for name in each.classes)}
    cells = LabelCells(dataset.label_columns, data, columns, stated)
    of_images = ImageCells(dataset) if data.image_label else None
    # The cells of the main target may be those of the images.
    own = replace(cells, table=of_images) if of_images and data.labels_only_images else cells
    notes = list(own.idle_entries([*columns, *others], of_images))
    main, truth = _read(dataset, own, columns, settings, "data.label", settings)
    main = replace(main, args=settings.args)
    pseudo = dataset.pseudo_labelled if own is cells else np.zeros(len(truth), bool)
    truth = _blanked(own.masked(truth) if main.has_own_rows else truth, pseudo)
    _check_blanks(own, main, truth, pseudo)
    main.check(truth, settings)
    images = _image_labels(dataset, of_images, data, settings, main, truth) if of_images else None
    if images and data.labels_only_images:
        truth, pseudo = images.of_bags(), dataset.pseudo_labelled
    main.check_metrics(settings, "task.metrics")
    found = partial(find_column, columns=dataset.columns, where=dataset.name)
    if leaked := set(map(found, columns)) & set(map(found, data.inputs)):
        raise UserError(f"data.inputs holds {leaked.pop()}, which is the label. Remove it.")
    strata = main.strata(truth)
    training, validation = split(dataset, data, main.split_rules(settings), strata, notes, ancestors)
    learned, teachers = truth, list[Usage]()
    if dataset.pseudo_labels:
        main = vector_task(main, "pseudo_labels")
        samples, scores, teachers = taught(dataset, data, main.names, validation, notes)
        training = training[~pseudo[training] | np.isin(training, samples)]
        main, truth, learned = main.with_pseudo_labels(truth, samples, scores)
        strata[samples] = main.strata(truth)[samples]
    if settings.auxiliary:
        vector_task(main, "task.auxiliary")
    auxiliary = [
        _read(dataset, cells, listed(each.label), each, "task.auxiliary", settings) for each in settings.auxiliary
    ]
    auxiliary = [(task, _blanked(values, pseudo)) for task, values in auxiliary]
    tasks = [task.fitted(values[training]) for task, values in [(main, truth), *auxiliary]]
    targets = {
        target_name(number, name): target.astype(np.float32, copy=False)
        for number, (task, values) in enumerate(zip(tasks, [learned, *(each for _, each in auxiliary)], strict=True))
        for name, target in task.encode(values).items()
    }
    if data.weight is not None:
        targets[WEIGHT] = _weights(dataset, data.weight, training, pseudo).astype(np.float32)
    inputs = [fit_input(dataset, name, name in data.categorical, training, validation) for name in data.inputs]
    pools = groups(dataset, settings.pool_by, "task.pool_by", validation)[1] if settings.pool_by else None
    if images:
        images = images.fitted(training)
        targets[IMAGE_LABEL] = images.targets()
    encoding = Encoding(tasks, inputs, data.weight is not None, dataset.shapes.scales, images.task if images else None)
    encoded = encode_inputs(dataset, inputs)
    return Labels(
        encoding, truth, learned, targets, encoded, strata, training, validation, pools, notes, teachers, images
    )


def _image_labels(
    dataset: Dataset, table: ImageCells, data: Data, settings: TaskSection, main: Task, truth: np.ndarray
) -> ImageLabels:
    """`main` and its `truth` are the images' own if the bags have no label."""
    key, columns = "data.image_label", listed(data.image_label or [])
    if data.labels_only_images:
        return ImageLabels(vector_task(main, key), table, truth)
    cells = LabelCells(table, data, [], settings.image_classes)
    section = Auxiliary(label=columns, kind=settings.image_kind, classes=settings.image_classes)
    for name in columns:
        if (blank := cells.column(name).to_numpy(zero_copy_only=False) == "").all():
            refuse_blanks(cells, blank, name, key)
    task, truth = _read(dataset, cells, columns, section, key, settings)
    return ImageLabels(vector_task(task, key), table, truth)


def _blanked(truth: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The truth with these rows unknown, even in a task that reads a blank cell as no."""
    return np.where(rows[:, None], np.nan, truth) if rows.any() else truth


def _read(
    dataset: Dataset,
    cells: LabelCells,
    columns: list[str],
    section: TaskSection | Auxiliary,
    key: str,
    settings: TaskSection,
) -> tuple[Task, np.ndarray]:
    if len(set(columns)) < len(columns):
        raise UserError(f"{key} names a column twice. Remove one.")
    kind = task_type(section.kind)
    masks = dataset.masks if kind.takes_masks() else None
    return kind.read(LabelColumns(cells, columns, key, settings, section.classes, masks, dataset.original_sizes))


def _check_blanks(cells: LabelCells, task: Task, truth: np.ndarray, pseudo: np.ndarray) -> None:
    """Refuse a column with no label at all, and blank cells that the recipe does not allow."""
    subtasks = task.subtasks if isinstance(task, VectorTask) else {}
    firsts = truth[:, [place.start for place, _ in subtasks.values()]] if subtasks else truth
    remedy = "" if task.uses_gallery else " data.blank_labels=ignore trains on what is known."
    # The columns of one soft label are blank together.
    together = isinstance(task, VectorTask) and not (task.independent_outputs or subtasks)
    for name, blank in zip(cells.main, np.isnan(firsts).T & ~pseudo, strict=False):
        if (blank | pseudo).all():
            refuse_blanks(cells, blank, name, "data.label")
        if cells.data.blank_labels == "refuse" and blank.any():
            causes = cells.main if together else [name]
            refuse_blanks(cells, blank & ~np.any(list(map(cells.unknown, causes)), 0), name, "data.label", remedy)


def _weights(table: Columns, name: str, training: np.ndarray, pseudo: np.ndarray) -> np.ndarray:
    """A sample with a pseudo-label and no weight gets 1."""
    values, trained = numbers(table, name, "data.weight"), np.isin(np.arange(len(table.ids)), training)
    values = np.where(pseudo & np.isnan(values), 1, values)
    refuse_blanks(table, np.isnan(values) & trained, name, "data.weight")
    if len(wrong := np.flatnonzero((values < 0) & trained)):
        raise UserError(
            f"data.weight: {name} is {values[wrong[0]]:g} for {table.ids[wrong[0]]}, and must be 0 or more."
        )
    if not values[trained].any():
        raise UserError(f"data.weight: {name} is 0 for every training sample.")
    return np.nan_to_num(values)
