"""`Task`: what is learned from an image. Users' tasks and ours derive from it.

The first methods of the class are those that a task's author writes, and docs/own-task.md explains. The rest of
dualtrain calls the later ones, whose defaults follow from the first. They deal in two kinds of row for each sample:

- its *truth*, read from the label columns, with NaN where a label is blank;
- its *scores*, made from the model's outputs, which metrics and predictions are computed from.

`inspect`, `init` and `evaluate` start without torch. So a task of ours imports it only within the methods that need it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from dualtrain.data.groups import SplitRules
from dualtrain.data.masks import Masks
from dualtrain.data.tables.cells import Columns
from dualtrain.errors import UserError, quoted
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.evaluation.metric import LOSS, Metric
from dualtrain.plugins import pickled
from dualtrain.recipe.loading import check
from dualtrain.recipe.schema import ArcFace, Recipe
from dualtrain.recipe.section import Section
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks import targets as kinds
from dualtrain.tasks.declared import Declared, literal
from dualtrain.tasks.predictions import Predictions, check_score_names, where_scored
from dualtrain.tasks.row_evaluator import RowEvaluator
from dualtrain.tasks.rows import Arrays

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor, nn

    from dualtrain.evaluation.scoring import Scorer
    from dualtrain.models.heads import FeatureInfo
    from dualtrain.tasks.micro_batch import MicroBatch
    from dualtrain.transforms.geometry import Geometry

Self = TypeVar("Self", bound="Task")
Targets = dict[str, "Tensor"]
Loss = Callable[["Tensor", Targets], "Tensor"]
"""From the model's outputs and a batch's targets to a loss for each sample, [N]. No sample may affect another's."""
INPUT = "--input"
"""The `LabelColumns.key` of labelled data that a finished run is evaluated on."""
LABEL = "label"
"""The name of the target of a task that has only one."""


_NOT_STORED = {"stored": False}


class Options(Section):
    """The base of a task's options, which the recipe gives in `task.args`. It is a pydantic model."""


@dataclass(frozen=True)
class LabelColumns:
    """Where a task's labels stand, and what the recipe says of them."""

    table: Columns
    names: list[str]
    key: str
    """What messages call them: `data.label`, `task.auxiliary` or `--input`."""
    settings: TaskSection
    classes: Sequence[str] = ()
    """Those that the recipe lists for these columns."""
    masks: Masks | None = None
    """Those that the images were packed with."""
    original_sizes: Callable[[], np.ndarray] | None = None
    """Gives each image's height and width before `pack` shrank it."""


@dataclass(frozen=True)
class LossOptions:
    """How the recipe shapes a loss. The defaults give the plain loss, which validation and auxiliary tasks use."""

    constant: Callable[[Sequence[float]], Tensor]
    """Makes a tensor on the device."""
    settings: TaskSection = TaskSection()  # noqa: RUF009, since it is frozen.
    label_smoothing: float = 0
    arcface: ArcFace | None = None
    has_blanks: bool = True
    """Whether a target may hold NaN, which must add no loss."""


class Gallery(NamedTuple):
    """The training samples' features and classes."""

    features: np.ndarray
    identities: np.ndarray


class Choice(NamedTuple):
    """A default for a recipe key, with the reason that `init` prints."""

    key: str
    value: object
    reason: str


@dataclass(frozen=True)
class Task:
    """A kind of task, as a class, and what it has learned of one data set's labels, as an instance.

    Its fields are stored in run.json, so they must be what JSON holds: text, numbers and lists of those.
    """

    kind: ClassVar[str]
    """Its name in `task.kind`, which `register` sets."""
    targets: ClassVar[dict[str, kinds.Target]] = {}
    """What its labels are. A task without any needs no labels, and is validated by its loss."""
    predicted: ClassVar[dict[str, kinds.Target]] = {}
    """What `predict` returns. By default, the same as the targets."""
    metrics: ClassVar[dict[str, Metric]] = {"loss": LOSS}
    """The metrics that `task.metrics` can name."""
    default_metrics: ClassVar[list[str]] = ["loss"]
    """By default, all of them. The first decides what is best."""
    Options: ClassVar[type[Options]] = Options
    survives_cropping: ClassVar[bool] = True
    """Whether a mild crop leaves its labels true. It may change a count or a size, so with `Values` this is False."""

    averages_scores: ClassVar[bool] = False
    """Whether it has one score for each name, so that samples can be pooled and runs blended."""
    uses_gallery: ClassVar[bool] = False
    """Whether its scores come from comparing a sample's features with a `Gallery`, and not from the model's outputs."""
    predicts_masks: ClassVar[bool] = False
    """Whether it is validated, and predicts, by sliding windows."""
    has_own_rows: ClassVar[bool] = False
    """Whether it lays out its truth and scores itself. Otherwise they hold what it declares."""
    threshold_range: ClassVar[tuple[int, int] | None] = None
    """The least and the greatest `--threshold`. None if its predictions take no threshold."""
    default_threshold: ClassVar[float | None] = 0.5
    """None stands for the one that validation has tuned."""
    score_dtype: ClassVar[type[np.floating]] = np.float64

    names: list[str]
    """Its classes, labels or columns."""
    args: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """The recipe's `task.args`."""
    shapes: dict[str, list[int]] = field(default_factory=dict, kw_only=True)
    """Of one sample's declared targets."""
    teacher_digests: list[str] = field(default_factory=list, kw_only=True)
    teachers: dict[str, Any] = field(default_factory=dict, kw_only=True, compare=False, metadata=_NOT_STORED)
    """Its `Teacher` options, opened."""
    standard_loss: Loss | None = field(default=None, kw_only=True, compare=False, metadata=_NOT_STORED)
    """During training, what `build_loss` gave."""

    def __init_subclass__(cls) -> None:
        if not set(cls.default_metrics) <= cls.metrics.keys():
            cls.default_metrics = list(cls.metrics)
        is_stated = any("survives_cropping" in vars(each) for each in cls.__mro__ if each is not Task)
        has_values = any(isinstance(each, kinds.Values) for each in cls.targets.values())
        if has_values and not (is_stated or cls.has_own_rows):
            cls.survives_cropping = False

    @cached_property
    def options(self) -> Any:
        """`task.args`, as an instance of the class's `Options`."""
        return check(self.Options, self.args | self.teachers, f"task.args of {self.kind}")

    # What a task's author writes.

    def parse(self, *cells: str) -> dict[str, Any]:
        """One sample's targets as numbers and lists, from its cell in each column of `data.label`.

        By default each target has a column of JSON. A lone target may instead have a column for each number.
        """
        names, values = list(self._declared.truth.kinds), list(map(literal, cells))
        if len(names) > 1 and len(cells) != len(names):
            raise UserError(f"data.label must name a column for each of {quoted(names)}, in that order.")
        return dict(zip(names, values if len(values) == len(names) else [values], strict=False))

    @property
    def outputs(self) -> int:
        """Without a `head`, the number of logits. A binary task has one, for its two names."""
        return len(self.names)

    def head(self, features: FeatureInfo) -> nn.Module | None:
        """A module that is called with the backbone's feature maps and the images, and returns one tensor.

        If it has an attribute `wanted`, it gets only the maps at those places. With None, the features are pooled and
        a linear layer gives `outputs` logits.
        """
        return None

    def frozen(self, pretrained: bool) -> nn.Module | None:
        """A module for `prepare` that is neither trained nor saved. Unless `pretrained`, its weights don't matter."""
        return None

    def prepare(self, batch: MicroBatch) -> tuple[Tensor, Targets]:
        """The model's input for training, and further targets for the loss. It runs without gradients."""
        return batch.images, {}

    def loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        """One loss for each sample, [N], from that sample alone. It runs in fp32 on the device."""
        if self.standard_loss is None:
            raise UserError(f"The task {self.kind} has no loss. Give its class a method loss(outputs, targets).")
        return self.standard_loss(outputs, targets)

    def predict(self, outputs: Tensor) -> Targets:
        """A tensor for each name in `predicted`, with coordinates in the input's pixels. It runs on the device."""
        raise UserError(f"The task {self.kind} can't be validated. Give its class a method predict(outputs).")

    def picture(self, image: Image, truth: Arrays, predicted: Arrays) -> Image:
        """One of the worst samples, for the report. Coordinates are in this small image's pixels."""
        return self._declared.drawn(image, truth, predicted)

    # What the run stores.

    @classmethod
    def has_labels(cls) -> bool:
        return bool(cls.targets)

    @classmethod
    def takes_masks(cls) -> bool:
        return any(isinstance(each, kinds.Masks) for each in cls.targets.values())

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Task, method)

    def predicts_as(self, other: Task) -> bool:
        """Whether their scores mean the same, so that they can be compared or averaged."""
        shapes = [each._declared.scores.shapes for each in (self, other) if each.shapes]
        return (self.kind, self.names, shapes[:1]) == (other.kind, other.names, shapes[-1:])

    def outline(self) -> object:
        """What must be the same when a run resumes. It does not depend on rounding."""
        return self.names, self.shapes

    def to_json(self) -> dict[str, Any]:
        stored = {each.name: getattr(self, each.name) for each in fields(self) if each.metadata.get("stored", True)}
        optional = ("args", "shapes", "teacher_digests")
        own = {name: value for name, value in stored.items() if value or name not in optional}
        return {"kind": self.kind} | own | ({} if self.has_labels() else {"labelled": False})

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled("task", self.kind, type(self), {each.name: getattr(self, each.name) for each in fields(self)})

    # Reading the labels.

    @cached_property
    def _declared(self) -> Declared:
        return Declared(self.targets, self.predicted, self.shapes, self.names)

    @classmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        """Find the task in the label columns, and return it with each sample's truth. Refuse what is unclear."""
        draft = cls(list(columns.classes), args=columns.settings.args)
        parsed = draft._declared.parsed(draft.parse, columns)
        task = replace(draft, names=draft.names or draft._declared.names_in(parsed, columns))
        shapes, truth = task._declared.truth_of(parsed, columns)
        return replace(task, shapes=shapes), truth

    def read_known(self, columns: LabelColumns) -> np.ndarray:
        """Read the truth of other data in terms of this task's names."""
        if self.has_own_rows:
            return self.read(columns)[1]
        return self._declared.truth_of(self._declared.parsed(self.parse, columns), columns)[1]

    @classmethod
    def placeholder(cls, names: list[str], count: int, columns: list[str]) -> Task:
        """A task with `count` of these names, for planning memory without data."""
        return cls(names[:count], shapes={name: list(each.usual_shape(count)) for name, each in cls.targets.items()})

    @classmethod
    def defaults(cls, recipe: Recipe, counts: dict[str, int], parent: Callable[[], Task | None]) -> Iterator[Choice]:
        """Choose keys from how often each label occurs. `parent` gives the task of the run in `model.init_from`."""
        return iter(())

    def check(self, truth: np.ndarray, settings: TaskSection) -> None:
        """Refuse labels that leave nothing to learn."""

    def check_metrics(self, settings: TaskSection, key: str) -> None:
        """Refuse a metric that suits this kind of task, but not these names.

        `settings.metrics` is empty where the recipe leaves them to `default_metrics`.
        """

    @classmethod
    def split_rules(cls, settings: TaskSection) -> SplitRules:
        return SplitRules(settings.pool_by)

    def strata(self, truth: np.ndarray) -> np.ndarray:
        """A class for each sample, by which folds, subsets and `train.balance` are balanced."""
        return self._declared.strata(truth)

    def fitted(self: Self, training: np.ndarray) -> Self:
        """A copy that holds the statistics of the training samples' truth."""
        return self

    def held_out_truth(self, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The truth that held-out samples are scored against, when the model knows only the classes in `known`."""
        return truth

    def summary(self, truth: np.ndarray, training: np.ndarray, validation: np.ndarray) -> str:
        """A sentence on the labels, which `train` prints before step 1."""
        return self._declared.summary(truth, training, validation)

    def warnings(self, truth: np.ndarray, training: np.ndarray, settings: TaskSection) -> Iterator[str]:
        """What about the labels deserves a look, although training on them is sound."""
        return iter(())

    # Training.

    @property
    def target_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of a sample's targets. Masks are not among them, since they travel with their image."""
        return dict(self._declared.truth.shapes)

    def encode(self, truth: np.ndarray) -> Arrays:
        """The targets of all samples, in the `target_shapes`."""
        return self._declared.targets_of(truth)

    def transform(self, targets: Targets, geometry: Geometry) -> Targets:
        """Move a batch's targets as its images were cropped, flipped and turned."""
        return targets if self.has_own_rows else self._declared.moved(targets, geometry)

    def build_loss(self, options: LossOptions) -> Loss | None:
        """The loss that the recipe's keys describe, for a task that has one. `loss` calls it."""
        settings = options.settings
        keys: dict[str, object] = {
            "task.loss": settings.loss != "auto",
            "train.label_smoothing": options.label_smoothing,
        }
        keys |= {"task.class_weights": settings.class_weights, "task.pool_by": settings.pool_by}
        if key := next((key for key, value in keys.items() if value), None):
            raise UserError(f"{key} does not apply to the task {self.kind}, whose own code decides that. Remove it.")
        return None

    # Scoring.

    def scorer(self) -> Scorer:
        """What runs the model on held-out samples. By default it gives a row for each."""
        from dualtrain.evaluation.scoring import score

        return score

    def restored(self, outputs: Tensor, geometry: Geometry) -> Tensor:
        """What `predict` gives, as rows whose coordinates are shares of each image."""
        return self._declared.restored(self.predict(outputs), geometry)

    def activate(self, outputs: Tensor) -> Tensor:
        """From a row for each sample, such as its logits, to what is merged over flips and models."""
        return outputs

    def merged(self, several: Tensor) -> Tensor:
        """One row for each sample, from those of several flips or models, which lie along the first axis."""
        return several.mean(0) if self.has_own_rows else self._declared.merged(several)

    def scores(self, averaged: list[np.ndarray], galleries: Sequence[Gallery]) -> np.ndarray:
        """From those merged rows to scores. With `uses_gallery`, from each model's features and its gallery."""
        return averaged[0]

    def in_pixels(self, scores: np.ndarray, original_sizes: Callable[[], np.ndarray]) -> np.ndarray:
        """The scores, with any coordinates in the pixels of the original images."""
        return scores if self.has_own_rows else self._declared.in_pixels(scores, original_sizes)

    def original_sizes(self, truth: np.ndarray) -> np.ndarray:
        """Each image's height and width, which the truth holds where there are coordinates."""
        return self._declared.split(truth)["size"][:, ::-1]

    @property
    def prior(self) -> np.ndarray:
        """The scores of a sample of which nothing is known, for `--fill-unreadable`."""
        raise UserError(f"--fill-unreadable does not apply to a {self.kind} task.")

    def evaluator(self, settings: TaskSection, cases: Cases) -> Evaluator:
        """What computes the metrics of these samples, and finds what the report shows of them."""
        return RowEvaluator(settings, cases, self, self._declared)

    def perfect_scores(self, truth: np.ndarray) -> np.ndarray | None:
        """Those that equal the truth. None if the task predicts other things than its declared values and points."""
        return self._declared.perfect_scores(truth)

    def describe(self, truth: np.ndarray) -> list[str]:
        """Each sample's truth as text."""
        return self._declared.describe(truth)

    def illustrated(self, image: Image, truth: np.ndarray, scores: np.ndarray) -> Image:
        """`picture`, from one sample's rows."""
        return self.picture(image, *self._declared.on_picture(image.size, truth, scores))

    def with_targets(self, image: Image, targets: Arrays, scale: float) -> Image:
        """For `inspect`: a training image with one sample's targets, whose coordinates are multiplied by `scale`."""
        scaled = self._declared.truth.scaled(
            {name: each[None] for name, each in targets.items()}, np.full((1, 2), scale)
        )
        return self._declared.drawn(image, {name: each[0] for name, each in scaled.items()}, {})

    # Predictions.

    def predictions(
        self, settings: TaskSection, ids: Sequence[str], scores: np.ndarray, threshold: float
    ) -> Predictions:
        """The rows of predictions.csv. A sample whose scores are all NaN could not be read, and gets no prediction."""
        texts = where_scored(scores, self._declared.scores.texts(np.nan_to_num(scores)))
        return Predictions(ids, texts, [], scores[:, :0])

    def scores_in(self, settings: TaskSection, predictions: Predictions) -> np.ndarray:
        """Read the scores back from predictions.csv. Raises ValueError unless it has this task's columns."""
        check_score_names(predictions, [])
        return self._declared.scores.of_texts(predictions.predictions)
