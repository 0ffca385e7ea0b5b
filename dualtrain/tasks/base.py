"""The `Task` protocol.

Three forms of a sample's answer pass through a task:

- its *truth*, a row of numbers read from the label columns, with NaN where a label is blank;
- its *targets*, named tensors of fixed shapes, which the loss is given;
- its *scores*, a row of numbers made from the model's outputs, which metrics and predictions are computed from.

`inspect`, `init` and `evaluate` start without torch. So a task imports it only within the methods that need it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import numpy as np

from dualtrain.data.groups import SplitRules
from dualtrain.data.masks import Masks
from dualtrain.data.tables.cells import Columns
from dualtrain.errors import UserError
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.evaluation.metric import Metric
from dualtrain.recipe.schema import ArcFace, Model, Recipe
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.predictions import Predictions, check_score_names

if TYPE_CHECKING:
    from torch import Tensor, nn

    from dualtrain.evaluation.scoring import Scorer
    from dualtrain.models.heads import FeatureMap
    from dualtrain.transforms.geometry import Geometry

Self = TypeVar("Self", bound="Task")
Targets = dict[str, "Tensor"]
Loss = Callable[["Tensor", Targets], "Tensor"]
"""From the model's outputs and a batch's targets to a loss for each sample, [N]. No sample may affect another's."""
INPUT = "--input"
"""The `LabelColumns.key` of labelled data that a finished run is evaluated on."""
LABEL = "label"
"""The name of the target of a task that has only one."""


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
class Task(ABC):
    """A kind of task, as a class, and what it has learned of one data set's labels, as an instance.

    Its fields are stored in run.json, so they must be what JSON holds: text, numbers and lists of those.
    """

    kind: ClassVar[str]
    """Its name in `task.kind`."""
    metrics: ClassVar[dict[str, Metric]]
    """The metrics that `task.metrics` can name."""
    default_metrics: ClassVar[list[str]]
    averages_scores: ClassVar[bool] = False
    """Whether it has one score for each name, so that samples can be pooled and runs blended."""
    uses_gallery: ClassVar[bool] = False
    """Whether its scores come from comparing a sample's features with a `Gallery`, and not from the model's outputs."""
    survives_cropping: ClassVar[bool] = True
    """Whether a mild crop leaves its labels true. It may change a count or a size."""
    threshold_range: ClassVar[tuple[int, int] | None] = None
    """The least and the greatest `--threshold`. None if its predictions take no threshold."""
    default_threshold: ClassVar[float | None] = 0.5
    """None stands for the one that validation has tuned."""
    score_dtype: ClassVar[type[np.floating]] = np.float32

    names: list[str]
    """Its classes, labels or columns."""

    def predicts_as(self, other: Task) -> bool:
        """Whether their scores mean the same, so that they can be compared or averaged."""
        return (self.kind, self.names) == (other.kind, other.names)

    def outline(self) -> object:
        """What must be the same when a run resumes. It does not depend on rounding."""
        return self.names

    # Reading the labels.

    @classmethod
    @abstractmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        """Find the task in the label columns, and return it with each sample's truth. Refuse what is unclear."""

    def read_known(self, columns: LabelColumns) -> np.ndarray:
        """Read the truth of other data in terms of this task's names."""
        return self.read(columns)[1]

    @classmethod
    def placeholder(cls, names: list[str], count: int, columns: list[str]) -> Task:
        """A task with `count` of these names, for planning memory without data."""
        return cls(names[:count])

    @classmethod
    def defaults(cls, recipe: Recipe, counts: dict[str, int], parent: Callable[[], Task | None]) -> Iterator[Choice]:
        """Choose keys from how often each label occurs. `parent` gives the task of the run in `model.init_from`."""
        return iter(())

    def check(self, truth: np.ndarray, settings: TaskSection) -> None:  # noqa: B027
        """Refuse labels that leave nothing to learn."""

    def check_metrics(self, settings: TaskSection, key: str) -> None:  # noqa: B027
        """Refuse a metric that suits this kind of task, but not these names.

        `settings.metrics` is empty where the recipe leaves them to `default_metrics`.
        """

    @classmethod
    def split_rules(cls, settings: TaskSection) -> SplitRules:
        return SplitRules(settings.pool_by)

    def strata(self, truth: np.ndarray) -> np.ndarray:
        """A class for each sample, by which folds, subsets and `train.balance` are balanced."""
        return np.zeros(len(truth), np.int32)

    def fitted(self: Self, training: np.ndarray) -> Self:
        """A copy that holds the statistics of the training samples' truth."""
        return self

    def held_out_truth(self, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The truth that held-out samples are scored against, when the model knows only the classes in `known`."""
        return truth

    def summary(self, truth: np.ndarray, training: np.ndarray, validation: np.ndarray) -> str:
        """A sentence on the labels, which `train` prints before step 1."""
        return f"Labels: {', '.join(self.names)}."

    def warnings(self, truth: np.ndarray, training: np.ndarray, settings: TaskSection) -> Iterator[str]:
        """What about the labels deserves a look, although training on them is sound."""
        return iter(())

    # Training.

    @property
    @abstractmethod
    def target_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of a sample's targets."""

    def targets(self, truth: np.ndarray) -> dict[str, np.ndarray]:
        """The targets of all samples. By default the truth's columns fill the `target_shapes` in turn."""
        edges = np.cumsum([int(np.prod(shape)) for shape in self.target_shapes.values()])[:-1]
        shapes = zip(self.target_shapes.items(), np.split(truth, edges, 1), strict=True)
        return {name: values.reshape(-1, *shape) for (name, shape), values in shapes}

    def transform(self, targets: Targets, geometry: Geometry) -> Targets:
        """Move a batch's targets as its images were cropped, flipped and turned. A label of a whole image stays."""
        return targets

    @property
    def outputs(self) -> int:
        """The number of logits. It may differ from that of the names, as a binary task's one logit does."""
        return len(self.names)

    def decoder(self, feature_maps: list[FeatureMap], channels: int, settings: Model) -> nn.Module | None:
        """A head of the task's own, from the backbone's feature maps to outputs of any shape.

        Its attribute `wanted` lists the places of the maps that it needs. It is called with those and the images,
        which have so many `channels`.
        With None, the features are pooled and a linear layer gives `outputs` logits.
        """
        return None

    @abstractmethod
    def loss(self, options: LossOptions) -> Loss:
        """Build the loss. It runs in fp32 on the device, with no branch on a value.

        Nothing else applies the `options`, or refuses a `task.loss` that this ignores. `VectorLoss` does the latter.
        """

    # Scoring.

    def scorer(self) -> Scorer:
        """What runs the model on held-out samples. By default it gives the outputs for each."""
        from dualtrain.evaluation.scoring import score

        return score

    def activate(self, outputs: Tensor) -> Tensor:
        """From the model's outputs, flattened to [N, outputs], to what is averaged over flips and models."""
        return outputs

    def unflipped(self, activations: Tensor, axes: tuple[int, ...]) -> Tensor:
        """Undo the mirroring of the images' `axes`, 2 or 3, for test-time augmentation."""
        return activations

    def scores(self, averaged: list[np.ndarray], galleries: Sequence[Gallery]) -> np.ndarray:
        """From those averages to scores. With `uses_gallery`, from each model's features and its gallery."""
        return averaged[0]

    @property
    def prior(self) -> np.ndarray:
        """The scores of a sample of which nothing is known, for `--fill-unreadable`."""
        raise UserError(f"--fill-unreadable does not apply to a {self.kind} task.")

    @abstractmethod
    def evaluator(self, settings: TaskSection, cases: Cases) -> Evaluator:
        """What computes the metrics of these samples, and finds what the report shows of them."""

    @abstractmethod
    def describe(self, truth: np.ndarray) -> list[str]:
        """Each sample's truth as text."""

    # Predictions.

    @abstractmethod
    def predictions(
        self, settings: TaskSection, ids: Sequence[str], scores: np.ndarray, threshold: float
    ) -> Predictions:
        """The rows of predictions.csv. A sample whose scores are all NaN could not be read, and gets no prediction."""

    def scores_in(self, settings: TaskSection, predictions: Predictions) -> np.ndarray:
        """Read the scores back from predictions.csv. Raises ValueError unless it has this task's columns."""
        check_score_names(predictions, self.names)
        return predictions.scores
