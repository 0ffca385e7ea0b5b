"""What a task can declare as a target or a prediction: `Values`, `Points`, `Boxes` and `Masks`.

Each class says how one sample's answer becomes an array of a fixed shape, and how it moves with its image.
Coordinates are x and then y. On the host they are in the original image's pixels, and for the model in the input's.
Between the two they travel as shares of the image's width and height, which no resizing changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal
from unicodedata import normalize

import numpy as np

from dualtrain.errors import quoted

if TYPE_CHECKING:
    from PIL.ImageDraw import ImageDraw
    from torch import Tensor

    from dualtrain.transforms.geometry import Geometry

Shape = tuple[int, ...]
_FEWEST_PREDICTED_BOXES = 100
_SAME_OBJECT_IOU = 0.55
_LEAST_DRAWN_CONFIDENCE = 0.3
_MOST_NUMBERED_POINTS = 30
_FEWEST_TELLING_BOXES = 10


@dataclass(frozen=True)
class Target:
    """A kind of target. Its methods for the host raise ValueError for an answer that it can't be."""

    coordinates: ClassVar[int] = 0
    """How many numbers at the start of each row are x and y in turn."""
    padding: ClassVar[tuple[float, ...]] = ()
    """Of a list of any length, the row that fills it up."""

    def array(self, given: Any, names: Sequence[str]) -> np.ndarray:
        """One sample's answer, from the lists that `Task.parse` gave."""
        raise NotImplementedError

    def classes(self, given: Any) -> set[str]:
        """The names of classes in that answer."""
        return set()

    def check(self, answers: list[np.ndarray], sizes: np.ndarray) -> None:
        """Refuse coordinates that are misread, where only all samples together show it. `sizes` are [samples, 2]."""

    def listed(self, array: np.ndarray, names: Sequence[str]) -> Any:
        """One sample's answer or prediction as JSON holds it."""
        return array.tolist()

    def unlisted(self, listed: Any, shape: Shape, names: Sequence[str]) -> np.ndarray:
        """Undo `listed` for a prediction."""
        return np.array(listed, float).reshape(shape)

    def usual_shape(self, classes: int) -> Shape:
        """For planning memory without data."""
        raise NotImplementedError

    def predicted_shape(self, of_target: Shape) -> Shape:
        return of_target

    def moved(self, target: Tensor, geometry: Geometry) -> Tensor:
        """A batch's target, from shares of each image to the pixels of its augmented input."""
        return target

    def restored(self, predicted: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
        """A batch's prediction, from the input's pixels to shares of each image, as [N, *shape]."""
        sides = [[side for side in each if side != 1] for each in (predicted.shape[1:], shape)]
        is_reordered = sides[0] != sides[1] and min(map(len, sides)) > 1
        if predicted.shape[1:].numel() != np.prod(shape) or is_reordered:
            raise ValueError(f"it must be {_batched(shape)}")
        return predicted.reshape(-1, *shape)

    def merged(self, several: Tensor) -> Tensor:
        """One prediction from those of several models or flips, which lie along the first axis."""
        return several.mean(0)

    def draw(self, canvas: ImageDraw, array: np.ndarray, names: Sequence[str], colour: str) -> None:
        """Mark one sample's answer or prediction on its picture."""


@dataclass(frozen=True)
class Values(Target):
    """Numbers that no augmentation changes. By default their shape is that of the data's."""

    shape: int | Shape | None = None

    def array(self, given: Any, names: Sequence[str]) -> np.ndarray:
        values = _numbers(given, "numbers, in lists of one length")
        if np.isnan(values).any():
            raise ValueError("a number is missing")
        if self.shape is not None and values.size != np.prod(self.shape):
            raise ValueError(f"expected {np.prod(self.shape)} number(s), and found {values.size}")
        return values if self.shape is None else values.reshape(self.shape)

    def usual_shape(self, classes: int) -> Shape:
        return (self.shape,) if isinstance(self.shape, int) else tuple(self.shape or ())

    def predicted_shape(self, of_target: Shape) -> Shape:
        return of_target if self.shape is None else self.usual_shape(0)


@dataclass(frozen=True)
class Points(Target):
    """Points, as [N, points, 3]: x, y, and 1 for a point that is known and in view. A prediction has only x and y."""

    coordinates = 2
    padding = (0, 0, 0)

    count: int | None = None
    """By default, the most that an image has."""
    mirrored: Sequence[int] | None = None
    """The place that each point takes in a mirror image. With [1, 0, 2], the first two are a left and a right one."""

    def array(self, given: Any, names: Sequence[str]) -> np.ndarray:
        form = "points as [[x, y], ...] or [[x, y, visible], ...]"
        if isinstance(given, list | tuple) and any(isinstance(each, list | tuple) for each in given):
            width = max(len(each) for each in given if isinstance(each, list | tuple))
            given = [[None] * width if each is None else each for each in given]
        values = _numbers([] if given is None else given, form)
        values = values.reshape(-1, 2) if values.ndim == 1 and len(values) % 2 == 0 else values
        if values.ndim != 2 or values.shape[1] not in (2, 3):
            raise ValueError(f"expected {form}")
        if self.count is not None and len(values) not in (0, self.count):
            raise ValueError(f"expected {self.count} points, and found {len(values)}")
        known = ~np.isnan(values).any(1) & (values[:, 2:] > 0).all(1) & (values[:, :2] != -1).any(1)
        return np.where(known[:, None], np.column_stack([values[:, :2], known]), 0)

    def check(self, answers: list[np.ndarray], sizes: np.ndarray) -> None:
        if all(len(each) % 3 == 0 for each in answers):
            thirds = np.concatenate([each[:, :2].ravel()[2::3] for each in answers])
            if thirds.any() and np.isin(thirds, (0, 1, 2)).all():
                raise ValueError(
                    "every third number is 0, 1 or 2, as in COCO's flat lists. Write [[x, y, visible], ...], or "
                    "group the numbers so in the task's parse()"
                )
        count = max(map(len, answers))
        if self.mirrored is not None and sorted(self.mirrored) != list(range(count)):
            raise ValueError(f"there are {count} points, so `mirrored` must list each of 0 to {count - 1} once")

    def listed(self, array: np.ndarray, names: Sequence[str]) -> Any:
        return [row[:2] if row[2:] != [0] else None for row in array.tolist()]

    def usual_shape(self, classes: int) -> Shape:
        return self.count or 1, 3

    def predicted_shape(self, of_target: Shape) -> Shape:
        return self.count or of_target[0], 2

    def moved(self, target: Tensor, geometry: Geometry) -> Tensor:
        import torch

        places = geometry.points(target[..., :2])
        in_view = geometry.in_view(places) & geometry.in_window(target[..., :2])
        return self._reordered(torch.cat([places, target[..., 2:] * in_view[..., None]], 2), geometry)

    def restored(self, predicted: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
        if predicted.shape[1:] != shape:
            raise ValueError(f"it must be {_batched(shape)}: x and y for each point")
        return self._reordered(geometry.restored(predicted), geometry)

    def _reordered(self, points: Tensor, geometry: Geometry) -> Tensor:
        import torch

        if self.mirrored is None:
            return points
        if sorted(self.mirrored) != list(range(points.shape[1])):
            raise ValueError(f"`mirrored` must list each of the places 0 to {points.shape[1] - 1} once")
        swapped = torch.stack([points[:, place] for place in self.mirrored], 1)
        return torch.where(geometry.is_mirrored[:, None, None], swapped, points)

    def draw(self, canvas: ImageDraw, array: np.ndarray, names: Sequence[str], colour: str) -> None:
        for place, point in enumerate(self.listed(array, names)):
            if point is not None:
                x, y = point
                canvas.ellipse((x - 3, y - 3, x + 3, y + 3), colour, "black")
                if 1 < len(array) <= _MOST_NUMBERED_POINTS:  # Or a left point would look like a right one.
                    canvas.text((x - 3, y + 4), str(place), colour, stroke_width=1, stroke_fill="black")


@dataclass(frozen=True)
class Boxes(Target):
    """Boxes, as [N, boxes, 5]: x0, y0, x1, y1 and the class's place in `names`, which is -1 in a row without a box.

    A prediction has its confidence as a sixth number. Of those above 0, the most confident are kept.
    """

    coordinates = 4
    padding = (0, 0, 0, 0, -1)

    most: int | None = None
    """Predicted boxes that are kept for an image. By default 100, or as many as the fullest image has."""
    least_visible: float = 0.25
    """A box is dropped if augmentation leaves less than this share of it in view."""
    format: Literal["xyxy", "xywh"] | None = None
    """Of the labels alone: two corners or, as in COCO, the top left one, the width and the height.

    By default they are two corners, and labels that look like the other format are refused.
    """

    def array(self, given: Any, names: Sequence[str]) -> np.ndarray:
        places, boxes = {name: place for place, name in enumerate(names)}, _box_lists(given)
        if unknown := sorted(self.classes(given) - places.keys()):
            raise ValueError(f"the class {unknown[0]!r} is not one of {quoted(list(names))}")
        corners = _numbers([box[:4] for box in boxes], "a box's corners as numbers").reshape(-1, 4)
        if self.format == "xywh":
            corners[:, 2:] += corners[:, :2]
        if len(wrong := np.flatnonzero(~(corners[:, 2:] >= corners[:, :2]).all(1))):
            advice = '. Give two corners, not a width and a height, or declare Boxes(format="xywh")'
            raise ValueError(f"{boxes[wrong[0]]} ends before it starts{'' if self.format == 'xywh' else advice}")
        rows = np.column_stack([corners, [places[_class_of(box)] for box in boxes]])
        return rows[(corners[:, 2:] > corners[:, :2]).all(1)]  # A stray click leaves a box without an area.

    def classes(self, given: Any) -> set[str]:
        return set(map(_class_of, _box_lists(given)))

    def check(self, answers: list[np.ndarray], sizes: np.ndarray) -> None:
        """The width and height of a large object exceed its x and y, and so pass for a second corner."""
        pairs = zip(answers, sizes, strict=True)
        ends = np.concatenate([(each[:, :2] + each[:, 2:4]) / size for each, size in pairs if (size > 1).any()] or [[]])
        if self.format is not None or len(ends) < _FEWEST_TELLING_BOXES:
            return
        # Read as sizes, the boxes come near their images' far edges and never cross them. Centred ones would end at 1.
        if ends.max() <= 1.01 and np.quantile(ends, 0.9, axis=0).min() > 0.6 and ends.mean(0).min() < 0.95:
            raise ValueError(
                "read as two corners, every box has its centre in the top left quarter of its image. If they are x, y, "
                'width and height, declare Boxes(format="xywh"), and otherwise Boxes(format="xyxy")'
            )

    def listed(self, array: np.ndarray, names: Sequence[str]) -> Any:
        return [[*row[:4], names[int(row[4])], *row[5:]] for row in array.tolist() if row[4] >= 0]

    def unlisted(self, listed: Any, shape: Shape, names: Sequence[str]) -> np.ndarray:
        rows = [[*box[:4], names.index(box[4]), box[5]] for box in listed]
        return np.array(rows + [[*self.padding, 0]] * (shape[0] - len(rows)), float).reshape(shape)

    def usual_shape(self, classes: int) -> Shape:
        return _FEWEST_PREDICTED_BOXES, 5

    def predicted_shape(self, of_target: Shape) -> Shape:
        return self.most or max(_FEWEST_PREDICTED_BOXES, of_target[0]), 6

    def moved(self, target: Tensor, geometry: Geometry) -> Tensor:
        import torch

        boxes, visible = geometry.boxes(target[..., :4])
        kept = (target[..., 4:] >= 0) & (visible[..., None] >= self.least_visible)
        return torch.cat([torch.where(kept, boxes, 0), torch.where(kept, target[..., 4:], -1)], 2)

    def restored(self, predicted: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
        import torch

        if predicted.dim() != 3 or predicted.shape[2] != 6:
            raise ValueError("it must be [N, boxes, 6]: x0, y0, x1, y1, the class's place and the confidence")
        boxes = _most_confident(predicted, shape[0])
        first, second = (geometry.restored(each).clamp(0, 1) for each in boxes[..., :4].chunk(2, 2))
        low, high = torch.minimum(first, second), torch.maximum(first, second)
        in_image = (high > low).all(2, keepdim=True)
        return _most_confident(torch.cat([low, high, boxes[..., 4:5], boxes[..., 5:] * in_image], 2), shape[0])

    def merged(self, several: Tensor) -> Tensor:
        """Weighted boxes fusion: the boxes of one object become their mean, weighted by confidence."""
        import torch

        if len(several) == 1:
            return several[0]
        own, boxes = several.unbind(), torch.cat(several.unbind(), 1)
        fused = torch.zeros_like(boxes[..., :4])
        total, is_first = torch.zeros_like(boxes[..., 5]), boxes[..., 5] > 0
        owners = torch.arange(boxes.shape[1], device=boxes.device) // several.shape[2]
        for number, others in enumerate(own):  # Each model gives a box the one of its own that overlaps it most.
            same_class = boxes[:, :, None, 4] == others[:, None, :, 4]
            overlap, place = (_overlaps(boxes, others) * same_class).max(2)
            match = others.gather(1, place[..., None].expand(-1, -1, 6))
            weight = match[..., 5] * (overlap > _SAME_OBJECT_IOU)
            fused, total = fused + match[..., :4] * weight[..., None], total + weight
            is_ahead = (weight > boxes[..., 5]) | ((weight == boxes[..., 5]) & (owners > number))
            is_first = is_first & ~(is_ahead & (owners != number))
        corners, confidence = fused / total[..., None].clamp(min=1e-12), total * is_first / len(own)
        return _most_confident(torch.cat([corners, boxes[..., 4:5], confidence[..., None]], 2), several.shape[2])

    def draw(self, canvas: ImageDraw, array: np.ndarray, names: Sequence[str], colour: str) -> None:
        for x0, y0, x1, y1, name, *confidence in self.listed(array, names):
            if min(confidence, default=1) >= _LEAST_DRAWN_CONFIDENCE:
                canvas.rectangle((x0, y0, x1, y1), outline=colour, width=2)
                canvas.text((x0 + 3, y1 - 13 if confidence else y0 + 1), name if len(names) > 1 else "", colour)


@dataclass(frozen=True)
class Masks(Target):
    """The masks of `pack --masks`, as [N, classes, height, width]: each pixel's share of each class.

    Padding and pixels without a label have no share of any.
    """

    def usual_shape(self, classes: int) -> Shape:
        """Its planes, and the values in each."""
        return 1, classes


def _batched(shape: Shape) -> str:
    return f"[{', '.join(['N', *map(str, shape)])}]"


def _numbers(given: Any, form: str) -> np.ndarray:
    try:
        values = np.array(given, float)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"expected {form}") from None
    if np.isinf(values).any():
        raise ValueError("a number is infinite")
    return values


def _box_lists(given: Any) -> list[Any]:
    boxes = given.tolist() if isinstance(given, np.ndarray) else [] if given is None else given
    if isinstance(boxes, list | tuple) and boxes and not isinstance(boxes[0], list | tuple | dict):
        boxes = [] if all(each is None for each in boxes) else [boxes]  # A lone box, as from four or five columns.
    if not (isinstance(boxes, list | tuple) and all(isinstance(box, list | tuple) for box in boxes)) or any(
        len(box) not in (4, 5) for box in boxes
    ):
        raise ValueError('expected boxes as [[x0, y0, x1, y1, "class"], ...]')
    return list(boxes)


def _class_of(box: Sequence[Any]) -> str:
    name = box[4] if len(box) > 4 else "object"
    return str(int(name)) if isinstance(name, float) and name.is_integer() else normalize("NFC", str(name).strip())


def _most_confident(boxes: Tensor, count: int) -> Tensor:
    """[N, count, 6], in which rows without confidence are padding."""
    import torch
    import torch.nn.functional as F

    boxes = F.pad(boxes, (0, 0, 0, max(0, count - boxes.shape[1])))
    boxes = boxes.gather(1, boxes[..., 5].topk(count).indices[..., None].expand(-1, -1, 6))
    kept = (boxes[..., 5:] > 0) & (boxes[..., 4:5] >= 0)
    return torch.cat([boxes[..., :4] * kept, torch.where(kept, boxes[..., 4:5], -1), boxes[..., 5:] * kept], 2)


def _overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """[N, boxes, others]: the intersection over the union."""
    one, other = boxes[:, :, None], others[:, None]
    sides = (one[..., 2:4].minimum(other[..., 2:4]) - one[..., :2].maximum(other[..., :2])).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    areas = [(each[..., 2] - each[..., 0]) * (each[..., 3] - each[..., 1]) for each in (one, other)]
    return shared / (areas[0] + areas[1] - shared).clamp(min=1e-12)
