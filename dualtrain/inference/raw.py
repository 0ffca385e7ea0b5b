"""Raw files as samples, packed as they are needed, by a run's own steps. No packed copy is kept."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import astuple, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from dualtrain.console import warn
from dualtrain.data.indexed import DICOM_COLUMNS, find_column
from dualtrain.data.lineage import Identities
from dualtrain.data.views import BagFile, ViewTable, group_views
from dualtrain.errors import UserError
from dualtrain.images.codecs import PackedImage, fitted_shape, packed_shape
from dualtrain.images.provenance import Provenance, provenance_of
from dualtrain.images.rasters import huge_raster
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UNREADABLE_SHAPE, Bag, ImageShapes, Shape, UnreadableImage, grid_of, joint_shapes
from dualtrain.inference.activation import ActivationMaps
from dualtrain.inference.given import SAMPLE
from dualtrain.inference.originals import PICTURE_SIDE, Original
from dualtrain.inference.rasters import RawRasters
from dualtrain.loading.batch import Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.loader import Loader, Request
from dualtrain.packing.masks.storing import overview_shape
from dualtrain.packing.regions.cutting import Cutter, RunFinder
from dualtrain.packing.regions.tissue import overview, slide_of
from dualtrain.packing.samples import Samples
from dualtrain.packing.series import in_series
from dualtrain.recipe.schema import Views
from dualtrain.system.cgroups import usable_cores

_HEADER_THREADS = 8  # Headers cost latency rather than CPU, above all on mounted drives.


class RawSamples:
    """An ImageSource whose sizes are upper bounds until `cut` has made a sample. It is held until it is released."""

    def __init__(
        self,
        samples: Samples,
        packing: Packing,
        views: Views | None,
        notes: list[str],
        finder_of: Callable[[str, str | None], RunFinder] = ActivationMaps,
        skips_views: bool = False,
    ) -> None:
        """A sample with an unreadable view is unreadable, unless `skips_views` lets its other views stand for it."""
        self._skips_views = skips_views
        keys = views.by if views else []
        if packing.series:
            samples = in_series(
                samples, reorder=bool(keys), needs_order=bool(packing.bands and packing.bands.neighbours), apart=SAMPLE
            )
        notes += samples.notes
        self._samples, self._packing = samples, packing
        self._cutter = Cutter(samples, packing, finder_of, usable_cores())
        self.ids, self._files = pa.array(samples.ids, pa.string()), np.arange(len(samples))[:, None]
        self._views: ViewTable | None = None
        if views and keys:
            if not (samples.rows or samples.columns):
                raise UserError(f"This run groups images by {', '.join(keys)}: give --input a table with those.")
            names = (find_column(name, list(samples.columns), "--input") for name in keys)
            cells = {name: pa.array(samples.columns[name]) for name in names}
            table = group_views(cells, self.ids, np.array([0, len(samples)]), views.count, 1, notes, views.keeps_all)
            self.ids, self._files, self._views = table.ids, table.images, table
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            bounds = np.array(list(pool.map(self._bound, range(len(samples)))))
        self._bounds, headers, width = bounds[:, :4], joint_shapes(bounds), int(bounds[:, 4].max())
        width = max(width, -(-views.count // self._files.shape[1]) if views else 1)
        sizes = np.repeat(headers.sizes[self._files], width, axis=1)
        channels = packing.bands.stored if packing.bands else headers.channels
        self._sizes, self._grid = sizes, np.zeros(sizes.shape, np.float32) if packing.tiling else None
        self.shapes = ImageShapes(sizes, channels, headers.bits, tile_grid=self._grid)
        if views and views.keeps_all:
            bag = Bag(sizes, np.full(len(sizes), sizes.shape[1]), views.pick, views.scores_all)
            self.shapes = replace(self.shapes, sizes=sizes[:, : views.count], bag=bag, listed_sizes=headers.sizes)
        self._made: dict[int, list[Sequence[PackedImage]] | Exception] = {}
        """By sample, the images of each of its files."""
        self.listed: dict[int, list[BagFile]] = {}
        """The files of each sample that this process has cut."""

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "rasters"}
        return state | {"_cutter": None, "_packing": self._cutter.packing}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cutter=Cutter(state["_samples"], state["_packing"], ActivationMaps, usable_cores()))

    def column(self, name: str) -> pa.Array:
        if not (self._samples.rows or self._samples.columns):
            raise UserError(f"Column {name} is needed: give a table that names the images and holds it.")
        cells = pa.array(
            self._samples.columns[find_column(name, list(self._samples.columns), "The table")], pa.string()
        )
        return cells if self._views is None else self._views.common(cells, name)

    @cached_property
    def rasters(self) -> RawRasters:
        return RawRasters(self._samples, self._cutter, self.shapes.sizes.reshape(-1, 2))

    def original_sizes(self) -> np.ndarray:
        """Each sample's height and width in its file. The first call reads every header again."""
        return self.rasters.original_sizes

    def identities(self) -> Identities:
        """This reads every file once."""
        samples = self._samples

        def provenance(file: int) -> Provenance:
            with suppress(UnreadableImage, OSError):
                return provenance_of(samples.paths(file))
            return Provenance(0)

        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            checksums, *hashes = zip(*pool.map(provenance, range(len(samples))), strict=True)
        columns = {**dict(zip(DICOM_COLUMNS, hashes, strict=True)), **samples.columns}
        return Identities(
            len(self.ids),
            ViewTable(self.ids, self._files).owners(len(samples)),
            pa.array(samples.ids, pa.string()),
            np.array(checksums, np.int64),
            {name: pa.array(cells, pa.string()) for name, cells in columns.items()},
            self._packing,
            lambda file: self._images(file)[0].data,
            np.ones(len(samples), bool),
        )

    def canvas(self, cropping: Cropping) -> Canvas:
        canvas = Canvas.holding(self.shapes, cropping)
        if self._packing.roi is None:
            return canvas
        # A region below its bound may be decoded with less reduction than the bound would be.
        height, width = (-(-self._sizes.max(axis=(0, 1)) // 8) * 8).tolist()
        return replace(canvas, height=height, width=width)

    def cut(self, sample: int) -> None:
        if sample in self._made:
            return
        sizes, files, faults = self._sizes[sample], list[Sequence[PackedImage]](), []
        for file in self._files[sample][self._files[sample] >= 0]:
            try:
                files.append(self._images(file))
            except UnreadableImage as error:
                files.append([])
                faults.append(error)
        by_file = [[(image.shape, image.place) for image in images] for images in files]
        self.listed[sample] = [
            BagFile(self._samples.ids[file], len(own), [list(place[1::-1]) for _, place in own if place])
            for file, own in zip(self._files[sample].tolist(), by_file, strict=False)
        ]
        described = [each for own in by_file for each in own]
        shapes = [(shape.height, shape.width) for shape, _ in described]
        if described and self._grid is not None:
            self._grid[sample, : len(described)] = grid_of(np.array([place for _, place in described]))
        if faults and not self._skips_views:
            shapes = []
        for fault in faults if shapes else ():
            warn(f"A view of {self.ids[sample]} is unreadable and left out: {fault}")
        kept = shapes or [(1, 1)]
        sizes[len(kept) :], sizes[: len(kept)] = 0, kept
        if self.shapes.bag:
            self.shapes.bag.lengths[sample] = len(kept)
        self._made[sample] = files if shapes else faults[0]

    def files_of(self, sample: int) -> list[BagFile]:
        return self.listed[sample]

    def release(self, sample: int) -> None:
        self._made.pop(sample, None)

    def originals(self, sample: int) -> Iterator[Original]:
        """The readable files of a sample that was cut, or their frames. Their places follow the order of its views."""
        made = self._made[sample]
        for file, images in zip(
            self._files[sample].tolist(), [] if isinstance(made, Exception) else made, strict=False
        ):
            name = self._samples.ids[file]
            if images and self._packing.tiling:
                with slide_of(self._samples.path(file)) as slide:
                    yield Original.of_tiles(
                        name, overview(slide, PICTURE_SIDE), np.array([each.place for each in images])
                    )
            elif images:
                frames = self._cutter.frames(file, set())
                places = self._cutter.places(file, frames)[0]
                for number, frame in enumerate(frames, 1):
                    yield Original(f"{name}#{number}" if self._packing.frames else name, frame, frame.shape[:2], places)

    def read(self, index: int) -> bytes:
        sample, view = divmod(index, self._sizes.shape[1])
        if isinstance(made := self._made[sample], Exception):
            raise made
        for images in made:
            if view < len(images):
                break
            view -= len(images)
        return images[view].data

    def _images(self, file: int) -> Sequence[PackedImage]:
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
        """As a `Shape`, and then the most images that it gives."""
        packing, roi = self._packing, self._packing.roi
        count = (roi and roi.patches) or 1
        if packing.tiling:
            return packing.tiling.size, packing.tiling.size, 3, 8, packing.tiling.most
        packing = replace(packing, size=None) if roi else packing
        try:
            if packing.masking and not packing.bands and (huge := huge_raster(self._samples.path(file))):
                shape = overview_shape(huge, packing)
            elif packing.bands or packing.frames:
                frames = self._cutter.frames(file, set())
                height, width, channels = np.atleast_3d(frames[0]).shape
                shape = fitted_shape(Shape(height, width, channels, 8 * frames.itemsize), packing)
                count *= len(frames)
            else:
                shape = packed_shape(self._samples.path(file), packing)
        except (UnreadableImage, OSError):
            return *astuple(UNREADABLE_SHAPE), count
        limit = (roi.patch_size,) * 2 if roi and roi.patches else self._packing.size or (shape.height, shape.width)
        return min(shape.height, limit[0]), min(shape.width, limit[1]), shape.channels, shape.bits, count


class RawLoader(Loader):
    """Cuts samples ahead of the loader, which needs their sizes before it decodes them."""

    def __init__(self, source: RawSamples, cropping: Cropping, *, workers: int, **options: Any) -> None:
        super().__init__(source, cropping, workers=workers, **options)
        self.canvas, self._raw = source.canvas(cropping), source
        self._cutters = ThreadPoolExecutor(workers, thread_name_prefix="dualtrain-cutter")
        self._held: set[int] = set()

    def chunks(self, requests: Iterable[Request], whole: bool) -> Generator[tuple[Batch, Request], None, None]:
        """The last samples stay cut, for a caller that asks for them again."""
        with closing(super().chunks(self._with_true_sizes(iter(requests)), whole)) as chunks:
            for batch, request in chunks:
                self._hold(set(request.samples[request.wanted].tolist()))
                yield batch, request

    def _hold(self, samples: set[int]) -> None:
        for sample in self._held - samples:
            self._raw.release(sample)
        self._held = samples

    def close(self) -> None:
        self._cutters.shutdown(cancel_futures=True)
        super().close()
        self._hold(set())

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
            yield replace(request, windows=self.cropping.centred(self._raw.shapes.sizes[request.samples]))
