"""The feature cache at work: finding it by what the features depend on, filling it on all replicas, and reading it."""

import hashlib
import json
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import DTYPES, Backend, Target
from dualtrain.console import say, warn
from dualtrain.data.dataset import Dataset
from dualtrain.data.source import ImageSource, IndexedSource
from dualtrain.errors import UserError
from dualtrain.evaluation.scoring import score
from dualtrain.loading.batch import batch_and_rest
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.feature_loader import FeatureLoader, oriented
from dualtrain.loading.feature_store import VERSION, FeatureStore, disk_name, reserve_room
from dualtrain.loading.loader import Loader
from dualtrain.models.frozen_backbone import FrozenBackbone, weights_digest
from dualtrain.models.network import Network
from dualtrain.models.origins import as_architecture
from dualtrain.planning.plan_cache import versions
from dualtrain.plugins import code_of
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.schema import Hardware, Recipe
from dualtrain.system.cache import cache_folder
from dualtrain.system.cgroups import usable_cores
from dualtrain.system.host_budget import concurrent_reads
from dualtrain.transforms.preprocessor import normalisation_of
from dualtrain.units import format_seconds

FOLDER = "features"
"""In `hardware.cache_dir`."""
PASSES_A_WRITE = 32
_CPU_PASS_PIXELS, _DEVICE_PASS_PIXELS, _MOST_IMAGES = 2**20, 2**23, 128
_LINE_SECONDS, _WAIT_SECONDS = 30, 0.2
Flags = Callable[[], list[float]]
ShouldStop = Callable[[Sequence[float]], bool]


def backbone_key(model: nn.Module, recipe: Recipe, backbone: FrozenBackbone, precision: str) -> str:
    """A digest of all that an image's features depend on, other than the image."""
    settings = as_architecture(recipe.model)
    architecture = [settings.name.partition(".")[0], settings.args, code_of([("model", settings.name)])]
    preprocessing = [recipe.train.image_size, recipe.data.fit, normalisation_of(model), precision]
    parts = [VERSION, versions(), architecture, backbone.operators, weights_digest(model), preprocessing]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def images_a_pass(backbone: FrozenBackbone, size: tuple[int, int], target: Target, spare_bytes: int) -> int:
    """How many images go through the backbone at a time while the cache is filled."""
    pixels = _CPU_PASS_PIXELS if target.shares_host_memory else _DEVICE_PASS_PIXELS
    most = min(_MOST_IMAGES, pixels // (size[0] * size[1]), spare_bytes // backbone.working_bytes)
    return 2 ** (max(1, most).bit_length() - 1)


class _Block(NamedTuple):
    source: int
    orientation: int
    number: int


class FeatureCache:
    """The features of some samples of a data set. All replicas call `reserve` and `fill` alike.

    Any replica may later need any image, so each machine's disk gets all of them.
    """

    def __init__(
        self,
        key: str,
        shape: tuple[int, ...],
        dataset: Dataset,
        samples: Mapping[int, np.ndarray],
        hardware: Hardware,
        backend: Backend,
    ) -> None:
        """`samples` are those that are needed in each orientation."""
        self._shape, self._dataset, self._hardware, self._backend = shape, dataset, hardware, backend
        self._root, dtype = Path(hardware.cache_dir).expanduser().absolute() / FOLDER, backend.traits.precision
        self._stores = [FeatureStore(self._root / _name(key, each), shape, DTYPES[dtype]) for each in dataset.sources]
        self._wanted = {orientation: dataset.stored_images(each) for orientation, each in samples.items()}
        self._unreadable = [set[int]() for _ in self._stores]
        """They are not stored, so that a repaired shard is read again."""
        self._black = np.zeros(shape, np.float32)
        self._held, self._writes, self._neighbours = ExitStack(), False, 1
        self.is_filled = False

    def reserve(self) -> str | None:
        """Make room on each machine's disk, or say why there is none."""
        growth, disk, reason = dict.fromkeys([store.folder for store in self._stores], 0), "", None
        for block in self._blocks():
            if missing := len(self._missing(block)):
                store = self._stores[block.source]
                growth[store.folder] += store.header_bytes + missing * store.image_bytes
        try:
            disk = socket.gethostname() + disk_name(cache_folder(self._hardware.cache_dir, FOLDER))
            reason = reserve_room(self._root, growth, self._hardware.feature_cache, self._held)
        except (UserError, OSError):
            reason = f"hardware.cache_dir {self._root.parent} can't be written to, or has no file locks"
        disks, reasons = zip(*gather_json(self._backend, [disk, reason]), strict=True)
        self._writes, self._neighbours = disks.index(disk) == self._backend.rank, disks.count(disk)
        if reason := next(filter(None, reasons), None):
            self.close()
        return reason

    def fill(
        self, model: nn.Module, recipe: Recipe, images_at_once: int, flags: Flags, should_stop: ShouldStop
    ) -> None:
        """Compute the features that are missing, unless the replicas' `flags` stop that, as they do in `score`.

        Other processes may be filling the same cache, as folds do side by side. Each takes the blocks that are free.
        """
        network = Network(model, recipe, self._backend).eval()
        state = [*model.parameters(), *model.buffers()]
        passes = {
            each: self._backend.replayed(partial(_features, network, each), state, "the backbone")
            for each in self._wanted
        }
        with ExitStack() as resources:
            loaders: dict[int, Loader] = {}
            while blocks := self._agreed([block for block in self._blocks() if len(self._missing(block))]):
                computed = False
                for block in self._with_progress([_Block(*each) for each in blocks]):
                    if block.source not in loaders:
                        loader = self._image_loader(self._dataset.view_sources[block.source], recipe, images_at_once)
                        loaders[block.source] = resources.enter_context(closing(loader))
                    claim = self._stores[block.source].claim(block.orientation, block.number)
                    with claim if self._backend.rank == 0 else nullcontext(True) as is_free:
                        if not all(gather_json(self._backend, is_free)):
                            continue
                        computed = True
                        work = passes[block.orientation], loaders[block.source], images_at_once
                        if not self._fill_block(block, *work, flags, should_stop):
                            return
                if not computed:
                    sleep(_WAIT_SECONDS)
                    if self._stops(flags, should_stop):
                        return
        self.is_filled = True

    def loader(self, cropping: Cropping, orientations: tuple[int, ...] = (0,)) -> FeatureLoader:
        return FeatureLoader(self._dataset, cropping, self._read, self._shape, self._backend.staging, orientations)

    def close(self) -> None:
        """From now on, other runs may take its room."""
        self._held.close()

    def _blocks(self) -> Iterator[_Block]:
        for orientation in self._wanted:
            for at, (store, source) in enumerate(zip(self._stores, self._dataset.view_sources, strict=True)):
                count = -(-len(source) // store.block_images)
                yield from (_Block(at, orientation, number) for number in range(count))

    def _missing(self, block: _Block) -> list[int]:
        """The block's views that are needed and are not on this disk, by their positions in the source."""
        store, source = self._stores[block.source], self._dataset.sources[block.source]
        first = block.number * store.block_images
        views = np.arange(first, min(first + store.block_images, len(self._dataset.view_sources[block.source])))
        wanted = self._wanted[block.orientation][block.source][source.tiles.slides_of(views) if source.tiles else views]
        if not wanted.any():
            return []
        missing = views[wanted & ~store.held(block.orientation, block.number)[: len(wanted)]]
        return [view for view in missing.tolist() if view not in self._unreadable[block.source]]

    def _agreed(self, items: list[Any]) -> list[Any]:
        """What any disk's writer lists, in order. All replicas wait here until each writer has written."""
        listed = gather_json(self._backend, items if self._writes else [])
        return sorted({tuple(item) if isinstance(item, list) else item for each in listed for item in each})

    def _fill_block(
        self,
        block: _Block,
        features: Callable[..., Tensor],
        loader: Loader,
        images_at_once: int,
        flags: Flags,
        should_stop: ShouldStop,
    ) -> bool:
        """False if the run is to stop instead."""
        backend, missing = self._backend, np.array(self._agreed(self._missing(block)), np.int64)
        step = PASSES_A_WRITE * images_at_once * backend.replicas
        for images in (missing[start : start + step] for start in range(0, len(missing), step)):
            scores = score(
                lambda batch: features(*batch.tensors()),
                backend,
                loader,
                images,
                None,
                images_at_once,
                flags,
                should_stop,
            )
            if scores is None:
                return False
            if not scores.readable.all():
                self._unreadable[block.source].update(images[~scores.readable].tolist())
                self._black = scores.values[~scores.readable][0].reshape(self._shape)
            if self._writes and scores.readable.any():
                self._stores[block.source].add(
                    block.orientation, images[scores.readable], scores.values[scores.readable]
                )
            if self._stops(flags, should_stop):
                return False
        return True

    def _stops(self, flags: Flags, should_stop: ShouldStop) -> bool:
        return should_stop(np.sum(gather_json(self._backend, flags()), 0).tolist())

    def _image_loader(self, source: ImageSource, recipe: Recipe, images_at_once: int) -> Loader:
        hardware = self._hardware
        workers = (
            min(16, max(1, usable_cores() // self._neighbours)) if hardware.workers == "auto" else hardware.workers
        )
        reads = concurrent_reads(hardware, self._dataset.is_distant)
        return Loader(
            source,
            Cropping(recipe.train.image_size, recipe.data.fit, Augment()),
            workers=workers,
            prefetch=max(2, max(2 * workers, reads) // images_at_once),
            allocate=self._backend.staging,
            warn=warn,
            reads=reads,
        )

    def _with_progress(self, blocks: list[_Block]) -> Iterator[_Block]:
        started = spoken = monotonic()
        for done, block in enumerate(blocks):
            if self._backend.rank == 0 and (now := monotonic()) > spoken + _LINE_SECONDS:
                left, spoken = (now - started) * (len(blocks) / done - 1), now
                say(f"Caching features: {done / len(blocks):.0%}, {format_seconds(left)} left")
            yield block

    def _read(
        self, orientations: np.ndarray, views: tuple[np.ndarray, np.ndarray], into: np.ndarray, places: np.ndarray
    ) -> np.ndarray:
        sources, positions = views
        unreadable = np.zeros(len(sources), bool)
        for source in np.unique(sources).tolist():
            own = sources == source
            if self._unreadable[source]:
                unreadable |= own & np.isin(positions, list(self._unreadable[source]))
                own &= ~unreadable
            self._stores[source].read(orientations[own], positions[own], into, places[own])
        into[places[unreadable]] = self._black
        return unreadable


def _name(key: str, source: IndexedSource) -> str:
    """The packing is part of it, since it says how the files of a tar are converted."""
    parts = [key, source.file_versions, source.packing.to_json()]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@torch.no_grad()
def _features(network: Network, orientation: int, *parts: Tensor) -> Tensor:
    images = oriented(network.images(batch_and_rest(parts)[0]), orientation)
    return network.backbone_features(images).float()
