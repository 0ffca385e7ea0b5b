"""Batches of cached features in place of pixels. A bag comes whole, padded to one of a few lengths.

Flips and quarter turns give an image up to eight orientations. Each is a number whose bits say what is done to the
model's input: first `TRANSPOSED`, and then `UPSIDE_DOWN` and `MIRRORED`.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualtrain.data.dataset import Dataset
from dualtrain.loading import bags, draws
from dualtrain.loading.batch import Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.loader import Allocate, Loader, Request, empty_batch
from dualtrain.recipe.augment import Augment

TRANSPOSED, UPSIDE_DOWN, MIRRORED = 4, 2, 1
_MOST_LENGTHS, _SHORTEST_LENGTH = 6, 32
Read = Callable[[np.ndarray, tuple[np.ndarray, np.ndarray], np.ndarray, np.ndarray], np.ndarray]
"""As `FeatureStore.read`, for views as `Dataset.locate_views` gives them. It returns a mask of the unreadable ones."""


def oriented(images: Tensor, orientation: int) -> Tensor:
    images = images.transpose(2, 3) if orientation & TRANSPOSED else images
    axes = [axis for axis, bit in ((2, UPSIDE_DOWN), (3, MIRRORED)) if orientation & bit]
    return images.flip(axes) if axes else images


def orientation_of(upside_down: np.ndarray, mirrored: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The orientation of an image that is flipped so, and then turned as `transforms.augment.moved` turns it."""
    odd, half = turns % 2 == 1, turns >= 2
    upside_down, mirrored = np.where(odd, ~mirrored, upside_down), np.where(odd, upside_down, mirrored)
    return TRANSPOSED * odd + UPSIDE_DOWN * (upside_down ^ half) + MIRRORED * (mirrored ^ half)


def orientations_of(augment: Augment) -> tuple[int, ...]:
    """All that training can draw."""
    flips = [{False, augment.flip in (axis, "both")} for axis in ("vertical", "horizontal")]
    ways = np.array(list(product(*flips, range(4 if augment.quarter_turns else 1))))
    return tuple(np.unique(orientation_of(ways[:, 0] > 0, ways[:, 1] > 0, ways[:, 2])).tolist())


def padded_lengths(longest: int) -> list[int]:
    """The lengths to which whole bags are padded, in ascending order. Each is about half of the next."""
    lengths = [-(-longest // 2**halvings) for halvings in reversed(range(_MOST_LENGTHS))]
    return [length for length in lengths if length >= min(longest, _SHORTEST_LENGTH)]


def empty_feature_batch(
    shape: tuple[int, ...], count: int, views: int, allocate: Allocate, targets: dict[str, tuple[int, ...]], inputs: int
) -> Batch:
    """As `empty_batch`, for features of this `shape`. Only the first view has `draws`."""
    batch = empty_batch(Canvas(0, 0, 0), count, allocate, targets, inputs)
    shapes = {"pixels": shape, "sizes": (2,), "windows": (4,), "positions": (2,)}
    parts: Any = {name: allocate((count, views, *each), torch.float32).zero_() for name, each in shapes.items()}
    return batch._replace(**parts)


class FeatureLoader(Loader):
    """It gives each request the samples, views and orientations that `Loader` and the preprocessor would."""

    splits_bags = False

    def __init__(
        self,
        source: Dataset,
        cropping: Cropping,
        read: Read,
        shape: tuple[int, ...],
        allocate: Allocate,
        scored: tuple[int, ...] = (0,),
    ) -> None:
        """Outside training, an image's features in each of the `scored` orientations lie end to end."""
        super().__init__(source, cropping, workers=2, prefetch=2, allocate=allocate, warn=lambda _: None)
        self._locate, self._read, self._shape, self._scored = source.locate_views, read, shape, scored

    def _of_bag(self, request: Request, whole: bool) -> Iterator[Request]:
        if (bag := self.source.shapes.bag) is None:
            yield request
            return
        lengths = bag.lengths[request.samples] * request.wanted
        if whole or (bag.pick == "all" and request.place is not None):
            # XLA needs the same shapes on all replicas, so the length follows from all their samples.
            longest = bag.lengths[request.samples if request.peers is None else request.peers].max()
            views = bags.chunk(lengths, next(each for each in padded_lengths(self._most_views) if each >= longest), 0)
        else:
            views = bags.picked(lengths, self.canvas.views, bag.pick, request.place)
        yield replace(request, views=views, targets=bags.targets_of(request.targets, views))

    def _start(self, request: Request) -> tuple[Batch, list[Future[None]]]:
        sizes = self._sizes(request.samples, request.views) * request.wanted[:, None, None]
        shapes = {name: values.shape[1:] for name, values in request.targets.items()}
        inputs = 0 if request.inputs is None else request.inputs.shape[1]
        shape = (len(self._scored) * self._shape[0], *self._shape[1:])
        batch = empty_feature_batch(shape, len(sizes), sizes.shape[1], self._allocate, shapes, inputs)
        filled: list[tuple[Tensor, np.ndarray | None]] = [
            (batch.targets[name], values) for name, values in request.targets.items()
        ]
        filled += [(batch.inputs, request.inputs), (batch.sizes, sizes), (batch.weights, request.wanted)]
        filled += [(batch.positions, bags.positions(self.source.shapes, request.samples, request.views))]
        for tensor, values in filled:
            if values is not None:
                tensor.numpy()[:] = values
        return batch, [self._pool.submit(self._fill, batch, request)]

    def _fill(self, batch: Batch, request: Request) -> None:
        sizes, features = batch.sizes.numpy(), batch.pixels.numpy()
        rows, columns = np.nonzero(sizes[..., 0])
        stored = self._locate(request.samples[rows], columns if request.views is None else request.views[rows, columns])
        drawn, into = self._drawn_orientations(request, rows, columns), features.reshape(-1, *self._shape)
        places = (rows * sizes.shape[1] + columns) * len(self._scored)
        for number, orientation in enumerate(self._scored):
            unreadable = self._read(drawn + orientation, stored, into, places + number)
        for row, first in zip(*np.unique(rows[unreadable], return_index=True), strict=True):
            # The model sees such a sample as black, and a BatchNorm in the head counts it.
            features[row, 0] = features[row, columns[unreadable][first]]
            sizes[row], batch.weights.numpy()[row] = 0, 0

    def _drawn_orientations(self, request: Request, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        augment, bag = self.cropping.augment, self.source.shapes.bag
        if request.place is None or not (augment.quarter_turns or augment.flip != "none"):
            return np.zeros(len(rows), np.int64)
        seed, step, positions = request.place
        # The padded length depends on the micro-batch, and so has no part in an image's random numbers.
        slots = positions[rows] * (self._most_views if bag and bag.pick == "all" else self.canvas.views) + columns
        flips = self.cropping.flips(seed, step, slots)
        return orientation_of(flips[:, 0], flips[:, 1], draws.turns(seed, step, slots) * augment.quarter_turns)
