"""Raw files as samples, packed as they are needed, by a run's own steps. No packed copy is kept."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from dualtrain.console import warn
from dualtrain.data.indexed import find_column
from dualtrain.data.views import ViewTable, group_views
from dualtrain.errors import UserError
from dualtrain.images.codecs import PackedImage, packed_shape, read_pixels
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UNREADABLE_SHAPE, ImageShapes, UnreadableImage, joint_shapes
from dualtrain.inference.activation import ActivationMaps
from dualtrain.loading.batch import Batch
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.framing import Framing
from dualtrain.loading.loader import Loader, Request
from dualtrain.packing.regions.cutting import Cutter, RunFinder
from dualtrain.packing.regions.maps import Place
from dualtrain.packing.samples import Samples
from dualtrain.recipe.schema import Views

_HEADER_THREADS = 8  # Headers cost latency rather than CPU, above all on mounted drives.


class RawSamples:
    """An ImageSource whose sizes are upper bounds until `cut` has made a sample. Each is then read once."""

    def __init__(
        self,
        samples: Samples,
        packing: Packing,
        views: Views | None,
        notes: list[str],
        finder_of: Callable[[str, str | None], RunFinder] = ActivationMaps,
    ) -> None:
        self._samples, self._packing, self._cutter = samples, packing, Cutter(samples, packing, finder_of)
        self.ids, self._files = pa.array(samples.ids, pa.string()), np.arange(len(samples))[:, None]
        self._views: ViewTable | None = None
        if views is not None:
            if not (samples.rows or samples.columns):
                raise UserError(f"This run groups images by {', '.join(views.by)}: give --input a table with those.")
            names = (find_column(name, list(samples.columns), "--input") for name in views.by)
            keys = {name: pa.array(samples.columns[name]) for name in names}
            table = group_views(keys, self.ids, np.array([0, len(samples)]), views.count, 1, notes)
            self.ids, self._files, self._views = table.ids, table.images, table
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            self._bounds = np.array(list(pool.map(self._bound, range(len(samples)))))
        headers = joint_shapes(self._bounds)
        sizes = np.repeat(headers.sizes[self._files], (packing.roi and packing.roi.patches) or 1, axis=1)
        self.shapes = ImageShapes(sizes, headers.channels, headers.bits)
        self._made: dict[int, bytes | Exception] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cutter": None, "_packing": self._cutter.packing}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cutter=Cutter(state["_samples"], state["_packing"], ActivationMaps))

    def column(self, name: str) -> pa.Array:
        if not (self._samples.rows or self._samples.columns):
            raise UserError(f"Column {name} is needed: give a table that names the images and holds it.")
        cells = pa.array(
            self._samples.columns[find_column(name, list(self._samples.columns), "The table")], pa.string()
        )
        return cells if self._views is None else self._views.common(cells, name)

    def canvas(self, framing: Framing) -> Canvas:
        canvas = Canvas.holding(self.shapes, framing)
        if self._packing.roi is None:
            return canvas
        # A region below its bound may be decoded with less reduction than the bound would be.
        height, width = (-(-self.shapes.sizes.max(axis=(0, 1)) // 8) * 8).tolist()
        return replace(canvas, height=height, width=width)

    def cut(self, sample: int) -> None:
        first, sizes = sample * self.shapes.views, self.shapes.sizes[sample]
        images, faults = [], []
        for file in self._files[sample][self._files[sample] >= 0]:
            try:
                images += self._images(file)
            except UnreadableImage as error:
                faults.append(error)
        if not images:
            self._made[first] = faults[0]
            return
        for fault in faults:  # As `pack` would, it keeps the other views.
            warn(f"A view of {self.ids[sample]} is unreadable and left out: {fault}")
        sizes[:] = 0
        for view, image in enumerate(images):
            sizes[view], self._made[first + view] = (image.shape.height, image.shape.width), image.data

    def originals(self, sample: int) -> Iterator[tuple[str, np.ndarray, list[Place]]]:
        """Each of its readable files: the id, the pixels, and the places of its views, in their order."""
        for file in self._files[sample][self._files[sample] >= 0]:
            with suppress(UnreadableImage, OSError):
                pixels = read_pixels(self._samples.path(file))
                yield self._samples.ids[file], pixels, self._cutter.places(file, pixels)[0]

    def read(self, index: int) -> bytes:
        made = self._made.pop(index)
        if isinstance(made, Exception):
            raise made
        return made

    def _images(self, file: int) -> list[PackedImage]:
        try:
            images = self._cutter(file).images
            if np.greater([astuple(image.shape) for image in images], self._bounds[file]).any():
                raise UnreadableImage("it changed since its header was read")
            return images
        except (UnreadableImage, OSError) as error:
            raise UnreadableImage(
                f"{self._samples.describe(file)}: {getattr(error, 'strerror', None) or error}"
            ) from error

    def _bound(self, file: int) -> tuple[int, ...]:
        roi, limit = self._packing.roi, self._packing.size
        try:
            shape = packed_shape(self._samples.path(file), replace(self._packing, size=None if roi else limit))
        except (UnreadableImage, OSError):
            return astuple(UNREADABLE_SHAPE)
        limit = (roi.patch_size, roi.patch_size) if roi and roi.patches else limit or (shape.height, shape.width)
        return min(shape.height, limit[0]), min(shape.width, limit[1]), shape.channels, shape.bits


class RawLoader(Loader):
    """Cuts samples ahead of the loader, which needs their sizes before it decodes them."""

    def __init__(self, source: RawSamples, framing: Framing, *, workers: int, **options: Any) -> None:
        super().__init__(source, framing, workers=workers, **options)
        self.canvas, self._raw = source.canvas(framing), source
        self._cutters = ThreadPoolExecutor(workers, thread_name_prefix="dualtrain-cutter")

    def batches(self, requests: Iterable[Request]) -> Generator[Batch, None, None]:
        return super().batches(self._with_true_sizes(iter(requests)))

    def close(self) -> None:
        self._cutters.shutdown(cancel_futures=True)
        super().close()

    def _with_true_sizes(self, requests: Iterator[Request]) -> Iterator[Request]:
        pending: deque[tuple[Request, list[Future[None]]]] = deque()
        while True:
            for request in islice(requests, self.prefetch + 1 - len(pending)):
                wanted = request.samples[request.wanted].tolist()
                pending.append((request, [self._cutters.submit(self._raw.cut, sample) for sample in wanted]))
            if not pending:
                return
            request, works = pending.popleft()
            for work in works:
                work.result()
            yield replace(request, windows=self.framing.centred(self._raw.shapes.sizes[request.samples]))
