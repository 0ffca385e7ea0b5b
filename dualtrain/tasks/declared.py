"""`Declared`: all that follows from the targets that a task declares, from its label cells to its pictures.

A row of truth holds the original image's width and height, if there are coordinates, and then the targets. A task
without labels has a truth of one 0, and its loss as its score.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

from dualtrain.data.splits import rarest_labels
from dualtrain.data.tables.cells import categories
from dualtrain.data.tables.numbers import number
from dualtrain.errors import UserError, quoted, shortened
from dualtrain.tasks.rows import Arrays, RowFormat
from dualtrain.tasks.targets import Boxes, Masks, Target, Values

if TYPE_CHECKING:
    from torch import Tensor

    from dualtrain.transforms.geometry import Geometry

_TRUE_COLOUR, _PREDICTED_COLOUR = "#00e040", "#ff2060"
_MOST_OUTSIDE = 0.05
"""The share of the coordinates that may lie far outside their images."""


class Declared:
    def __init__(
        self,
        targets: Mapping[str, Target],
        predicted: Mapping[str, Target],
        shapes: Mapping[str, Sequence[int]],
        names: Sequence[str],
    ) -> None:
        """`shapes` is empty until the labels have been read."""
        self._names, self._shapes = names, {name: tuple(shape) for name, shape in shapes.items()}
        self._masks = [name for name, kind in targets.items() if isinstance(kind, Masks)]
        listed = {name: kind for name, kind in targets.items() if name not in self._masks}
        self.truth = RowFormat(listed, {name: each for name, each in self._shapes.items() if name in listed}, names)
        kinds = (predicted or listed) if targets else {"loss": Values(())}
        own = {
            name: kind.predicted_shape(self._shapes.get(name) or kind.usual_shape(0)) for name, kind in kinds.items()
        }
        self.scores = RowFormat(kinds, own, names)
        self._has_sizes = self.truth.has_coordinates or self.scores.has_coordinates

    # From label cells to the truth. `columns` is a `LabelColumns`.

    def parsed(self, parse: Callable[..., dict[str, Any]], columns: Any) -> list[dict[str, Any]]:
        samples = []
        for sample, cells in enumerate(_cells(columns) if self.truth.kinds else ()):
            with _naming(columns, sample):
                samples.append(given := parse(*cells))
                if not isinstance(given, dict) or given.keys() != self.truth.kinds.keys():
                    raise ValueError(f"parse() must return a dict with the keys {quoted(list(self.truth.kinds))}")
        return samples

    def names_in(self, parsed: list[dict[str, Any]], columns: Any) -> list[str]:
        """The classes of the boxes, or else of the masks, or else the label columns."""
        found: set[str] = set()
        for sample, given in enumerate(parsed):
            with _naming(columns, sample):
                found.update(*(kind.classes(given[name]) for name, kind in self.truth.kinds.items()))
        spellings = {name.casefold(): name for name in found}
        if twin := next((name for name in sorted(found) if spellings[name.casefold()] != name), None):
            raise UserError(
                f"{columns.key} has the classes {twin!r} and {spellings[twin.casefold()]!r}. Spell them alike or, if "
                "they are two, list all classes in task.classes."
            )
        of_masks = list(columns.masks.masking.classes) if columns.masks and self._masks else []
        return categories(pa.array(sorted(found), pa.string()))[0] or of_masks or list(columns.names)

    def truth_of(self, parsed: list[dict[str, Any]], columns: Any) -> tuple[dict[str, list[int]], np.ndarray]:
        """The targets' shapes, which are found in these samples if they are not known yet, and the samples' truth."""
        if self._masks and columns.masks is None and not self._shapes:
            raise UserError("This task needs shards with masks. Pack them with `dualtrain pack --masks`.")
        if not parsed:
            return {}, np.zeros((len(columns.table.ids), 1))
        samples, shapes = list[Arrays](), dict(self.truth.shapes)
        for sample, given in enumerate(parsed):
            with _naming(columns, sample):
                samples.append({name: kind.array(given[name], self._names) for name, kind in self.truth.kinds.items()})
                for name, array in samples[-1].items():
                    if shapes.setdefault(name, array.shape) != array.shape and not self.truth.kinds[name].padding:
                        raise ValueError(f"{name} has the shape {list(array.shape)}, and others {list(shapes[name])}")
        for name in (name for name, kind in self.truth.kinds.items() if kind.padding and not self._shapes):
            if not (longest := max(len(each[name]) for each in samples)):
                raise UserError(f"{columns.key}: no image has any {name}, so there is nothing to learn.")
            shapes[name] = longest, shapes[name][1]
        truth = RowFormat(self.truth.kinds, shapes, self._names).padded(samples, columns.key)
        if self._has_sizes:
            sizes = columns.original_sizes()[:, ::-1]
            self._check_coordinates(samples, sizes, columns)
            truth = np.hstack([sizes, truth])
        if self._masks and columns.masks:
            shapes |= dict.fromkeys(self._masks, (columns.masks.masking.planes, columns.masks.masking.values_per_plane))
        return {name: list(shape) for name, shape in shapes.items()}, truth

    def _check_coordinates(self, samples: list[Arrays], sizes: np.ndarray, columns: Any) -> None:
        for name, kind in ((name, kind) for name, kind in self.truth.kinds.items() if kind.coordinates):
            places = [each[name][:, : kind.coordinates].reshape(-1, 2) for each in samples]
            owners, pixels = np.repeat(np.arange(len(places)), list(map(len, places))), np.concatenate(places)
            if 0 < pixels.max(initial=0) <= 1.01:
                raise UserError(f"{columns.key}: all {name} lie within 0 to 1, as shares do. Give them in pixels.")
            is_readable = (sizes[owners] > 1).any(1)
            outside = (np.abs(pixels / sizes[owners] - 0.5) > 0.6).any(1) & is_readable
            if outside.sum() > _MOST_OUTSIDE * len(outside):
                (x, y), sample = pixels[outside.argmax()], int(owners[outside.argmax()])
                raise UserError(
                    f"{columns.key}: {outside.mean():.0%} of the coordinates in {name} lie outside their images, such "
                    f"as x={x:g}, y={y:g} in {columns.table.ids[sample]}, which is {sizes[sample, 0]:g} px wide and "
                    f"{sizes[sample, 1]:g} px high. Give x first, in the pixels of the upright file that was packed."
                )
            try:
                if not self._shapes:  # Later data are read as the run's own were.
                    kind.check([each[name] for each in samples], sizes)
            except ValueError as error:
                raise UserError(f"{columns.key}: in {name}, {error}.") from None

    # The truth.

    def split(self, truth: np.ndarray) -> Arrays:
        """In the original images' pixels, with their width and height under `size` if there are coordinates."""
        if not self._has_sizes:
            return self.truth.split(truth) if self.truth.kinds else {}
        return {"size": truth[:, :2]} | self.truth.split(truth[:, 2:])

    def targets_of(self, truth: np.ndarray) -> Arrays:
        arrays = self.split(truth)
        shares = self.truth.scaled(arrays, 1 / truth[:, :2]) if self._has_sizes else arrays
        return {name: shares[name] for name in self.truth.kinds}

    def describe(self, truth: np.ndarray) -> list[str]:
        return self.truth.texts(truth[:, 2 * self._has_sizes :]) if self.truth.kinds else [""] * len(truth)

    def strata(self, truth: np.ndarray) -> np.ndarray:
        """Each image's rarest class of box."""
        return rarest_labels(self._box_counts(truth)) if self._names else np.zeros(len(truth), np.int32)

    def summary(self, truth: np.ndarray, training: np.ndarray, validation: np.ndarray) -> str:
        if not (counts := self._box_counts(truth)).any():
            shapes = [f"{name} {list(shape)}" for name, shape in self.truth.shapes.items()]
            return f"Targets: {', '.join([*shapes, *self._masks]) or 'none, so no label is read'}."
        sums = list(zip(self._names, counts[training].sum(0), counts[validation].sum(0), strict=True))
        texts = [f"{shortened(name, 40)!r} {trained:,}/{held_out:,}" for name, trained, held_out in sums[:30]]
        return (
            f"{len(sums)} class(es), with their training/validation boxes: {', '.join(texts)}. "
            f"{(~counts.any(1)).sum():,} image(s) have none."
        )

    def _box_counts(self, truth: np.ndarray) -> np.ndarray:
        """[samples, names]"""
        counts, arrays = np.zeros((len(truth), len(self._names)), int), self.split(truth)
        for name in (name for name, kind in self.truth.kinds.items() if isinstance(kind, Boxes)):
            samples, rows = np.nonzero(arrays[name][..., 4] >= 0)
            np.add.at(counts, (samples, arrays[name][samples, rows, 4].astype(int)), 1)
        return counts

    # On the device.

    def moved(self, targets: dict[str, Tensor], geometry: Geometry) -> dict[str, Tensor]:
        moved = targets | {name: kind.moved(targets[name], geometry) for name, kind in self.truth.kinds.items()}
        for name in self._masks:
            planes, values = self._shapes[name]
            shares = geometry.mask_shares(values)
            moved[name] = shares[:, 0] if planes == 1 else shares[:, :, 1]
        return moved

    def restored(self, predicted: Any, geometry: Geometry) -> Tensor:
        import torch

        if not isinstance(predicted, dict) or predicted.keys() != self.scores.kinds.keys():
            raise ValueError(f"predict() must return a dict with the keys {quoted(list(self.scores.kinds))}")
        parts = []
        for name, kind in self.scores.kinds.items():
            try:
                parts.append(kind.restored(predicted[name].float(), self.scores.shapes[name], geometry))
            except ValueError as error:
                raise ValueError(f"predict() returns {name} as {list(predicted[name].shape)}: {error}") from None
        return torch.cat([each.reshape(len(each), -1) for each in parts], 1)

    def merged(self, several: Tensor) -> Tensor:
        import torch

        parts = self.scores.split(several.flatten(0, 1))
        merged = [kind.merged(parts[at].unflatten(0, several.shape[:2])) for at, kind in self.scores.kinds.items()]
        is_finite = several.isfinite().all(2).all(0)[:, None]
        return torch.where(is_finite, torch.cat([each.reshape(len(each), -1) for each in merged], 1), torch.nan)

    # Predictions.

    def in_pixels(self, scores: np.ndarray, original_sizes: Callable[[], np.ndarray]) -> np.ndarray:
        arrays = self.scores.split(scores.astype(np.float64))
        arrays = self.scores.scaled(arrays, original_sizes()[:, ::-1]) if self.scores.has_coordinates else arrays
        return self.scores.joined(self.scores.rounded(arrays))

    def perfect_scores(self, truth: np.ndarray) -> np.ndarray | None:
        kinds, arrays = self.scores.kinds, self.split(truth)
        if any(isinstance(kind, Boxes) or kind != self.truth.kinds.get(name) for name, kind in kinds.items()):
            return None
        return self.scores.joined({name: arrays[name][..., : kind.coordinates or None] for name, kind in kinds.items()})

    def on_picture(self, size: tuple[int, int], truth: np.ndarray, scores: np.ndarray) -> tuple[Arrays, Arrays]:
        """One sample's truth and prediction, in the pixels of a picture of this width and height."""
        factors = size / truth[None, :2] if self._has_sizes else np.ones((1, 2))
        true = self.truth.scaled(self.split(truth[None]), factors)
        found = self.scores.scaled(self.scores.split(scores[None]), factors)
        return {name: true[name][0] for name in self.truth.kinds}, {name: each[0] for name, each in found.items()}

    def drawn(self, image: Image.Image, truth: Arrays, predicted: Arrays) -> Image.Image:
        canvas = ImageDraw.Draw(image := image.convert("RGB"))
        for own, arrays, colour in ((self.truth, truth, _TRUE_COLOUR), (self.scores, predicted, _PREDICTED_COLOUR)):
            for name, array in arrays.items():
                own.kinds[name].draw(canvas, array, self._names, colour)
        return image


def literal(cell: str) -> Any:
    """A cell's number or lists, or else its text. pandas writes lists as Python does, and not as JSON."""
    if not (text := cell.replace("\xa0", " ").strip()):
        return None
    if text[0] not in "[({":
        return text if (value := number(text)) is None else value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError("it is not JSON") from None


def _cells(columns: Any) -> Iterator[tuple[str, ...]]:
    return zip(*(columns.table.column(name).fill_null("").to_pylist() for name in columns.names), strict=True)


@contextmanager
def _naming(columns: Any, sample: int) -> Iterator[None]:
    """An error about one sample's label becomes a message that shows the label."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        cells = [columns.table.column(name)[sample].as_py() or "blank" for name in columns.names]
        label = f"the label of {columns.table.ids[sample]} is {shortened(' | '.join(cells), 120)}"
        raise UserError(f"{columns.key}: {label}: {error}.") from error
