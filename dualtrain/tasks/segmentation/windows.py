"""Predicting the mask of an image of any size, in strips.

With `data.fit: tile`, overlapping windows slide over the image, and their probabilities are blended with more weight in
each window's middle. Otherwise one window holds the whole image. All replicas predict windows, and the first joins
them.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.evaluation.scoring import gathered, passes_of
from dualtrain.images.masks import Masking
from dualtrain.images.shapes import UnreadableImage
from dualtrain.loading.batch import Batch
from dualtrain.loading.loader import Loader, Request
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share

OVERLAP = 0.25
_SPREAD, _LEAST_WEIGHT = 0.125, 1e-3
"""Of the Gaussian that weighs a window's pixels, as a share of its side."""
_STRIP_PIXELS = 2**22
Strips = Iterator[np.ndarray]
"""A mask from top to bottom, as uint8 [planes, rows, width]. It raises UnreadableImage."""


class Stopped(Exception):
    """The replicas have agreed to stop."""


class NotFinite(UnreadableImage):
    """The model's output for an image is not finite."""


@dataclass(frozen=True)
class MaskPredictor:
    masking: Masking
    probabilities: Callable[[Batch], Tensor]
    """[N, classes, *size] of a batch on the device."""
    backend: Backend
    loader: Loader
    micro_batch: int
    flags: Callable[[], list[float]]
    should_stop: Callable[[Sequence[float]], bool]
    """As `score` takes these two."""
    fills_up: bool = True
    """Whether the last pass repeats a window to keep its shape, as compiled passes and several replicas need."""

    def masks(self, samples: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[int, Strips]]:
        """Each sample's place among `samples`, with its mask. A whole image's is resized to its row of `sizes`.

        Only the first replica is given any, and all must exhaust the result.
        """
        cropping, tiles = self.loader.cropping, self.loader.cropping.fit == "tile"
        grids = [window_corners(size, cropping.size) if tiles else np.zeros((1, 2), int) for size in sizes]
        owners, corners = np.repeat(np.arange(len(samples)), list(map(len, grids))), np.vstack(grids)
        outputs = zip(owners.tolist(), corners, self._outputs(samples[owners], corners if tiles else None), strict=True)
        for owner, own in groupby(outputs, lambda each: each[0]):
            windows, size = ((corner, output) for _, corner, output in own), sizes[owner].tolist()
            if self.backend.rank == 0:
                yield owner, self._blended(windows, size) if tiles else self._resized(windows, samples[owner], size)

    def _outputs(self, samples: np.ndarray, corners: np.ndarray | None) -> Iterator[Tensor | None]:
        """Each window's probabilities, or None if it is unreadable."""
        loader, share = self.loader, Share(self.backend.rank, self.backend.replicas, self.micro_batch)

        def requests() -> Iterator[Request]:
            sizes = loader.source.shapes.sizes
            plain = scoring_requests(samples, loader.cropping, sizes, share, fills_up=self.fills_up)
            for index, request in enumerate(plain):
                mine = share.positions(index)[: len(request.samples)].clip(max=len(samples) - 1)
                yield request if corners is None else replace(request, corners=corners[mine])

        def rows() -> Generator[Tensor | None, None, None]:
            first = 2 + len(self.flags())
            with closing(loader.chunks(requests(), whole=False)) as chunks:
                for downloaded in gathered(
                    passes_of(self.probabilities, self.backend, chunks), self.backend, self.flags
                ):
                    table = downloaded()
                    if self.should_stop(table[:, 2:first].sum(0).tolist()):
                        raise Stopped
                    yield from (row[first:].view(-1, *loader.cropping.size) if row[1] else None for row in table)

        with closing(all_rows := rows()):
            yield from islice(all_rows, len(samples))

    def _blended(self, windows: Iterator[tuple[np.ndarray, Tensor | None]], size: list[int]) -> Strips:
        """Only one row of windows is held. The weights need not add up to 1, since they change no decision."""
        (height, width), (rows, columns) = size, np.minimum(self.loader.cropping.size, size).tolist()
        weights = window_weights(self.loader.cropping.size)[:rows, :columns]
        sums, first = torch.zeros(len(self.masking.classes), rows, width), 0
        for (top, left), output in windows:
            if done := int(top) - first:
                yield self._decided(sums[:, :done])
                sums, first = sums.roll(-done, 1), int(top)
                sums[:, -done:] = 0
            sums[:, :, left : left + columns].addcmul_(self._centred(output)[:, :rows, :columns], weights)
        yield self._decided(sums[:, : height - first])

    def _resized(self, windows: Iterator[tuple[np.ndarray, Tensor | None]], sample: int, size: list[int]) -> Strips:
        output, stored = self._centred(next(windows)[1])[None], self.loader.source.shapes.sizes[sample].reshape(2)
        window = self.loader.cropping.centred(stored) / np.tile(stored, 2)
        y, x = (
            2 * ((torch.arange(side) + 0.5) / side - start) / extent - 1
            for side, start, extent in zip(size, window[:2].tolist(), window[2:].tolist(), strict=True)
        )
        for rows in y.split(max(1, _STRIP_PIXELS // (size[1] * output.shape[1]))):
            grid = torch.stack(torch.meshgrid(x, rows, indexing="xy"), 2)[None]
            yield self._decided(F.grid_sample(output, grid, padding_mode="border", align_corners=False)[0])

    def _centred(self, output: Tensor | None) -> Tensor:
        """A class that may overlap others is present where this is above 0."""
        if output is None:
            raise UnreadableImage("a window of it can't be read")
        if not output.sum().isfinite():
            raise NotFinite
        return output - 0.5 if self.masking.overlapping else output

    def _decided(self, sums: Tensor) -> np.ndarray:
        if self.masking.overlapping:
            return (sums > 0).numpy().view(np.uint8)
        best, mask = sums[0], torch.zeros(sums.shape[1:], dtype=torch.uint8)
        for number, own in enumerate(sums[1:], 1):  # argmax over so short an axis is many times slower.
            mask.masked_fill_(own > best, number)
            best = torch.maximum(best, own)
        return mask.numpy()[None]


def window_stride(window: int) -> int:
    return max(1, int(window * (1 - OVERLAP)))


def window_starts(side: int, window: int) -> np.ndarray:
    """The last window ends at the image's edge."""
    last = max(side - window, 0)
    return np.append(np.arange(0, last, window_stride(window)), last)


def window_corners(size: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    """[windows, 2] of top and left, row by row."""
    starts = [window_starts(side, own) for side, own in zip(size.tolist(), window, strict=True)]
    return np.stack(np.meshgrid(*starts, indexing="ij"), 2).reshape(-1, 2)


def window_weights(size: tuple[int, int]) -> Tensor:
    down, across = ((-(((torch.arange(side) - (side - 1) / 2) / (_SPREAD * side)) ** 2) / 2).exp() for side in size)
    return torch.outer(down, across).clamp(min=_LEAST_WEIGHT)
