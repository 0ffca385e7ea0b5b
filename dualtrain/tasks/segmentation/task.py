"""`task.kind: segmentation`.

A sample's truth is the count of each class's pixels. Its scores are two more such counts: of the pixels that were
rightly predicted as each class, and of all that were. The mask itself travels with the image, as the target `mask`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dualtrain.data.masks import Masks
from dualtrain.data.splits import rarest_labels
from dualtrain.errors import UserError, quoted, shortened
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.images.masks import BACKGROUND, Masking
from dualtrain.loading.tiles import tile_counts
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks import targets
from dualtrain.tasks.base import Choice, LabelColumns, Loss, LossOptions, Targets, Task
from dualtrain.tasks.predictions import Predictions, check_score_names, where_scored
from dualtrain.tasks.segmentation.evaluator import METRICS, MaskEvaluator

if TYPE_CHECKING:
    from torch import Tensor, nn

    from dualtrain.evaluation.scoring import Scorer
    from dualtrain.models.heads import FeatureInfo
    from dualtrain.transforms.geometry import Geometry

_LARGEST_WHOLE_SIDE, _TILE_SIDES, _FEWEST_SAMPLES = 1024, (512, 256, 128), 256
_TILES_OF_THIN_OBJECTS = 1000
"""Tiles shrink until there are so many, if their objects are thin. That gives more steps for the same arithmetic."""
_SIDE_BY_THICKNESS = 8
"""A tile stays this many times as wide as the objects, which keeps enough of their context."""


@dataclass(frozen=True)
class Segmentation(Task):
    """A class for each pixel, or several. Its target `mask` is as `Geometry.mask_shares` gives it."""

    kind = "segmentation"
    metrics = METRICS
    default_metrics = ["dice", "iou"]
    targets = {"mask": targets.Masks()}
    predicts_masks = True
    has_own_rows = True

    overlapping: bool = False
    """Whether a pixel may have several classes. Each then has a sigmoid of its own, and there is no softmax."""

    @property
    def masking(self) -> Masking:
        return Masking(tuple(self.names), self.overlapping)

    @property
    def scored(self) -> list[int]:
        """The classes that the metrics and the Dice loss average over: all but the background."""
        return self.masking.marked

    @classmethod
    def read(cls, columns: LabelColumns) -> tuple[Task, np.ndarray]:
        if columns.masks is None:
            raise UserError("Segmentation needs shards with masks. Pack them with `dualtrain pack --masks`.")
        masking = columns.masks.masking
        return cls(list(masking.classes), masking.overlapping), columns.masks.counts.astype(np.float64)

    def read_known(self, columns: LabelColumns) -> np.ndarray:
        task, truth = self.read(columns)
        assert isinstance(task, Segmentation)
        if not task.masking.fits_into(self.masking):
            kinds = [f"{quoted(each.names)}{', which overlap' if each.overlapping else ''}" for each in (task, self)]
            raise UserError(
                f"{columns.key} has masks of {kinds[0]}, and the run of {kinds[1]}. Pack them with the run's names for "
                "the classes, which --mask-classes gives to mask pictures."
            )
        return task.masking.translated_counts(truth, self.masking)

    @classmethod
    def placeholder(cls, names: list[str], count: int, columns: list[str]) -> Task:
        return cls([BACKGROUND, *names[1:count]])

    @classmethod
    def tile_defaults(cls, recipe: Recipe, masks: Masks, step: int) -> Iterator[Choice]:
        """Tiles, where whole images would lose detail or be too few. The model takes multiples of `step` pixels."""
        sizes, given = masks.sizes, recipe.model_dump(exclude_unset=True)
        usual, shorter = int(np.median(sizes.max(1))), np.median(sizes.min(1))
        sides = [max(1, side // step) * step for side in _TILE_SIDES if side <= shorter / 2]
        suits = usual > _LARGEST_WHOLE_SIDE or (sides and len(sizes) < _FEWEST_SAMPLES)
        if given["data"].get("fit", "tile" if suits else None) != "tile":
            return
        yield Choice("data.fit", "tile", f"Tiles keep the detail of these {len(sizes):,} images of about {usual:,} px.")
        size = recipe.train.image_size
        if "image_size" not in given.get("train", {}):
            side, why = _tile_side(masks, sides or [step * max(1, min(usual, _TILE_SIDES[-1]) // step)])
            size = side, side
            count = tile_counts(sizes, size).sum()
            yield Choice("train.image_size", side, f"The images hold {count:,} such tiles.{why}")
        if len(masks.masking.marked) == 1 and given.get("augment", {}).get("flip", "both") == "both":
            yield Choice("augment.flip", "both", "With one class, mirroring can't turn a left one into a right one.")
            shapes = [size, *(stage.image_size for stage in recipe.stages if stage.image_size)]
            flips_throughout = all(stage.augment.get("flip", "both") == "both" for stage in recipe.stages)
            if flips_throughout and all(height == width for height, width in shapes):
                yield Choice("augment.quarter_turns", True, "With the flips, a square tile has eight orientations.")

    def check(self, truth: np.ndarray, settings: TaskSection) -> None:
        if not truth[:, self.scored].any():
            raise UserError("Every mask is empty, so there is nothing to learn.")

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return rarest_labels(truth)

    def summary(self, truth: np.ndarray, training: np.ndarray, validation: np.ndarray) -> str:
        images = [(truth[rows] > 0).sum(0) for rows in (training, validation)]
        texts = [f"{shortened(self.names[at], 40)!r} {images[0][at]:,}/{images[1][at]:,}" for at in self.scored[:30]]
        return f"{len(self.scored)} class(es) in the masks, with their training/validation images: {', '.join(texts)}."

    def warnings(self, truth: np.ndarray, training: np.ndarray, settings: TaskSection) -> Iterator[str]:
        if unseen := [self.names[at] for at in self.scored if not truth[training, at].any()]:
            yield f"No training mask has {quoted(unseen)}, so it can't be learned. Check the masks and the split."

    def transform(self, targets: Targets, geometry: Geometry) -> Targets:
        return {"mask": geometry.mask_shares(self.masking.values_per_plane)}

    def head(self, features: FeatureInfo) -> nn.Module:
        from dualtrain.tasks.segmentation.decoder import MaskDecoder

        return MaskDecoder(features, len(self.names))

    def build_loss(self, options: LossOptions) -> Loss:
        from dualtrain.tasks.segmentation.loss import MaskLoss

        return MaskLoss(self.overlapping, self.scored, len(self.names), options)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.overlapping else logits.softmax(1)

    def scorer(self) -> Scorer:
        from dualtrain.tasks.segmentation.validation import score_masks

        return partial(score_masks, self.masking, self.probabilities, self.scored)

    def evaluator(self, settings: TaskSection, cases: Cases) -> Evaluator:
        return MaskEvaluator(settings, cases, self, self.names, self.scored, self.describe)

    def describe(self, truth: np.ndarray) -> list[str]:
        return [" ".join(self.names[at] for at in self.scored if row[at] > 0) or "empty" for row in truth]

    @property
    def _score_names(self) -> list[str]:
        return [f"{count}_{name}" for count in ("right_pixels", "pixels") for name in self.names]

    def predictions(
        self, settings: TaskSection, ids: Sequence[str], scores: np.ndarray, threshold: float
    ) -> Predictions:
        found = self.describe(scores[:, len(self.names) :])
        return Predictions(ids, where_scored(scores, found), self._score_names, scores)

    def scores_in(self, settings: TaskSection, predictions: Predictions) -> np.ndarray:
        check_score_names(predictions, self._score_names)
        return predictions.scores


def _tile_side(masks: Masks, sides: list[int]) -> tuple[int, str]:
    """The largest of these falling sides that gives enough tiles, and a reason if thin objects made it smaller."""
    counts = {side: tile_counts(masks.sizes, (side, side)).sum() for side in sides}
    side, why = next((side for side in sides if counts[side] >= _FEWEST_SAMPLES), sides[-1]), ""
    for smaller in sides[sides.index(side) + 1 :]:
        if counts[side] < _TILES_OF_THIN_OBJECTS and smaller >= _SIDE_BY_THICKNESS * masks.thickness:
            side, why = smaller, f" Objects of {masks.thickness:.0f} px in width need no larger ones."
    return side, why
