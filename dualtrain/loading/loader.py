"""Threads that read and decode images straight into the batch that the device will copy.

Threads rather than processes: no shared memory segment to outgrow, no copy between processes, no second
copy of the index, and nothing left behind when a run dies.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch

from dualtrain.data.masks import Masks, Rasters
from dualtrain.data.source import ImageSource
from dualtrain.errors import RunError, UserError
from dualtrain.images.masks import IGNORE, reduced_mask
from dualtrain.images.rasters import Rectangle
from dualtrain.images.shapes import UnreadableImage
from dualtrain.loading import bags, draws
from dualtrain.loading.batch import MASK, Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas, copy_into, decode_into
from dualtrain.loading.tiles import random_corner, tile_at
from dualtrain.loading.transform_workers import TransformWorkers

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
_SAMPLES_A_TASK = 8


@dataclass(frozen=True)
class Request:
    """A micro-batch before its images are read."""

    samples: np.ndarray
    windows: np.ndarray
    """In the pixels of the stored images."""
    targets: dict[str, np.ndarray]
    wanted: np.ndarray
    """False for the filling of a last batch, which is not read."""
    inputs: np.ndarray | None = None
    draws: np.ndarray | None = None
    place: tuple[int, int, np.ndarray] | None = None
    """In training: the seed, the step, and the samples' positions in the whole batch."""
    views: np.ndarray | None = None
    """Of a bag, as in `bags`. The loader fills it in."""
    last: bool = True
    """False while more chunks of the same samples follow."""
    corners: np.ndarray | None = None
    """With `data.fit: tile`, each tile's top and left. In training the loader draws them."""
    peers: np.ndarray | None = None
    """The samples that all replicas take in this pass."""


def empty_batch(
    canvas: Canvas,
    count: int,
    allocate: Allocate,
    targets: Mapping[str, tuple[int, ...]] | None = None,
    inputs: int = 0,
    masks: bool = False,
) -> Batch:
    """`targets` are the shapes of one sample's. With `masks`, a canvas that has room for them adds `MASK`."""
    planes = (count, canvas.mask_planes, canvas.height, canvas.width)
    mask = {MASK: allocate(planes, torch.uint8).fill_(IGNORE)} if masks and canvas.mask_planes else {}
    shape = (count, canvas.views, canvas.channels, canvas.height, canvas.width)
    return Batch(
        pixels=allocate(shape, torch.uint8 if canvas.bits == 8 else torch.int16),
        sizes=allocate((count, canvas.views, 2), torch.float32).zero_(),
        windows=allocate((count, canvas.views, 4), torch.float32).zero_(),
        targets={name: allocate((count, *each), torch.float32).zero_() for name, each in (targets or {}).items()}
        | mask,
        weights=allocate((count,), torch.float32).zero_(),
        inputs=allocate((count, max(1, inputs)), torch.float32).zero_(),
        draws=allocate((count, canvas.views, draws.WIDTH), torch.float32).zero_(),
        positions=allocate((count, canvas.views, 2), torch.float32).zero_(),
    )


class Loader:
    splits_bags = True
    """Whether all of a bag comes in several chunks."""

    def __init__(
        self,
        source: ImageSource,
        cropping: Cropping,
        *,
        workers: int,
        prefetch: int,
        allocate: Allocate,
        warn: Callable[[str], None],
        reads: int = 0,
    ) -> None:
        """`workers` threads decode at a time. Up to `reads` wait for their bytes."""
        self.source, self.cropping = source, cropping
        self.canvas = Canvas.holding(source.shapes, cropping)
        self.prefetch = prefetch
        """Micro-batches decoded ahead. It may be lowered at any time."""
        self._allocate, self._warn = allocate, warn
        self._threads = max(workers, reads)
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="dualtrain-loader")
        self._decoding = threading.Semaphore(workers)
        self._reported: set[int] = set()
        self._workers, self._most_views = workers, source.shapes.most_views
        self._transform_workers: TransformWorkers | None = None
        self.rasters: Rasters | None = cast(Any, source).rasters if cropping.fit == "tile" else None

    @property
    def masks(self) -> Masks:
        masks = getattr(self.source, "masks", None)
        if masks is None:
            raise UserError("Segmentation needs shards with masks. Pack them with `dualtrain pack --masks`.")
        return masks

    def batches(self, requests: Iterable[Request]) -> Generator[Batch, None, None]:
        with closing(self.chunks(requests, whole=False)) as chunks:
            yield from map(itemgetter(0), chunks)

    def chunks(self, requests: Iterable[Request], whole: bool) -> Generator[tuple[Batch, Request], None, None]:
        """Yield each batch with its request. With `whole`, a request gives as many as it takes to hold all of a bag."""
        remaining = (each for request in requests for each in self._of_bag(request, whole))
        pending: deque[tuple[Batch, list[Future[None]], Request]] = deque()
        try:
            while True:
                ahead = islice(remaining, max(0, self.prefetch + 1 - len(pending)))
                pending.extend((*self._start(request), request) for request in ahead)
                if not pending:
                    return
                for work in pending[0][1]:
                    work.result()
                yield pending.popleft()[::2]
        finally:
            for _, works, _ in pending:
                for work in works:
                    work.cancel()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._transform_workers:
            self._transform_workers.close()
            self._transform_workers = None

    def _of_bag(self, request: Request, whole: bool) -> Iterator[Request]:
        bag, count = self.source.shapes.bag, self.canvas.views
        if bag is None:
            yield request
            return
        lengths = bag.lengths[request.samples] * request.wanted
        chunks = max(1, -(-int(lengths.max()) // count)) if whole else 1
        for number in range(chunks):
            views = (
                bags.chunk(lengths, count, number) if whole else bags.picked(lengths, count, bag.pick, request.place)
            )
            sizes = self._sizes(request.samples, views)
            windows = self.cropping.augmented(sizes, *request.place) if request.place else self.cropping.centred(sizes)
            targets = bags.targets_of(request.targets, views)
            yield replace(request, windows=windows, views=views, targets=targets, last=number == chunks - 1)

    def _sizes(self, samples: np.ndarray, views: np.ndarray | None) -> np.ndarray:
        shapes = self.source.shapes
        if self.rasters is not None:
            return self.cropping.held(self.rasters.sizes[samples])[:, None]
        if views is None or shapes.bag is None:
            return shapes.sizes[samples].reshape(len(samples), -1, 2)
        return shapes.bag.sizes[samples[:, None], views] * (views >= 0)[..., None]

    def _start(self, request: Request) -> tuple[Batch, list[Future[None]]]:
        sizes = self._sizes(request.samples, request.views)
        reductions = self.cropping.reductions(sizes)
        shapes = {name: values.shape[1:] for name, values in request.targets.items()}
        inputs = 0 if request.inputs is None else request.inputs.shape[1]
        batch = empty_batch(self.canvas, len(sizes), self._allocate, shapes, inputs, request.place is not None)
        batch.windows.numpy()[:] = request.windows.reshape(len(sizes), -1, 4) / reductions[..., None]
        batch.positions.numpy()[:] = bags.positions(self.source.shapes, request.samples, request.views)
        targets = [(batch.targets[name], values) for name, values in request.targets.items()]
        for tensor, values in (*targets, (batch.inputs, request.inputs), (batch.draws, request.draws)):
            if values is not None:
                tensor.numpy()[:] = values
        pixels = batch.pixels.numpy().view(f"u{self.canvas.bits // 8}").transpose(0, 1, 3, 4, 2)
        filled, weights = batch.sizes.numpy(), batch.weights.numpy()
        slots = np.flatnonzero(request.wanted)
        filled[slots], weights[slots] = sizes[slots] / reductions[slots, :, None], 1

        transforms = request.place is not None and self.cropping.augment.transforms
        if transforms and not self._transform_workers:
            self._transform_workers = TransformWorkers(transforms, self.canvas, self._workers)

        factors, present = reductions.tolist(), (sizes[..., 0] > 0).tolist()

        def decode(slot: int, view: int, encoded: bytes) -> None:
            size, reduction = sizes[slot, view], factors[slot][view]
            if not transforms:
                return decode_into(pixels[slot, view], encoded, size, reduction)
            assert request.place and self._transform_workers
            (seed, step, positions), before = request.place, tuple((-(-size // reduction)).tolist())
            position = int(positions[slot]) * sizes.shape[1] + view
            with self._transform_workers.one() as transform_worker:
                decode_into(transform_worker.pixels, encoded, size, reduction)
                (height, width), unsteady = transform_worker(before, (seed, step, position))
                pixels[slot, view, :height, :width] = transform_worker.pixels[:height, :width]
            if unsteady:
                self._transform_workers.warn_unrepeatable(unsteady)
            if (height, width) != before:
                filled[slot, view] = height, width
                window = self.cropping.augmented(np.array([[height, width]]), seed, step, np.array([position]))
                batch.windows.numpy()[slot, view] = window[0]

        masks = batch.targets[MASK].numpy() if MASK in batch.targets else None

        def fill(slot: int, sample: int) -> None:
            if self.rasters is not None:
                tile = self._tile(self.rasters, request, slot)
                copy_into(pixels[slot, 0], self.rasters.pixels(sample, tile))
                if masks is not None:
                    masks[slot, :, : tile.height, : tile.width] = self.masks.mask(sample, tile)
                return
            views = range(sizes.shape[1]) if request.views is None else request.views[slot].tolist()
            for view in (view for view, exists in enumerate(present[slot]) if exists):
                encoded = self.source.read(sample * self._most_views + views[view])
                with self._decoding:
                    decode(slot, view, encoded)
            if masks is not None:
                mask = reduced_mask(self.masks.whole_mask(sample), factors[slot][0])
                masks[slot, :, : mask.shape[1], : mask.shape[2]] = mask

        def load(some: list[int]) -> None:
            for slot in some:
                sample = int(request.samples[slot])
                if not self._load(sample, partial(fill, slot, sample)):
                    filled[slot], weights[slot] = 0, 0  # The device reads a size of 0 as black.

        # For a small image, handing it to a thread costs half as much as decoding it.
        tasks = min(len(slots), max(2 * self._threads, len(slots) // _SAMPLES_A_TASK))
        return batch, [self._pool.submit(load, slots[first::tasks].tolist()) for first in range(tasks)]

    def _tile(self, rasters: Rasters, request: Request, slot: int) -> Rectangle:
        sample, size = int(request.samples[slot]), self.cropping.size
        if request.corners is not None:
            return tile_at(request.corners[slot], size, rasters.sizes[sample])
        if request.place is None:
            raise UserError("With data.fit=tile an image has many tiles, and this command needs one input for each.")
        seed, step, positions = request.place
        corner = random_corner(self.masks, sample, size, seed, step, int(positions[slot]))
        return tile_at(corner, size, rasters.sizes[sample])

    def _load(self, sample: int, fill: Callable[[], None]) -> bool:
        try:
            fill()
        except UnreadableImage as error:
            if sample not in self._reported:
                self._reported.add(sample)
                self._warn(f"{self.source.ids[sample]} is unreadable: {error}")
            return False
        except UserError as error:
            raise UserError(f"{error} The image was {self.source.ids[sample]}.") from None
        except Exception as error:
            raise RunError(
                f"A loader worker failed on {self.source.ids[sample]}: {type(error).__name__}: {error}"
            ) from error
        return True
