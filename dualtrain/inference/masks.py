"""Predicting masks with finished runs: the mean of their probabilities and of flips, to files or to arrays."""

import math
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.data.dataset import Dataset
from dualtrain.errors import RunError, UserError
from dualtrain.evaluation.scoring import Scores
from dualtrain.images.masks import Masking, resized_mask
from dualtrain.images.shapes import UnreadableImage
from dualtrain.inference import mask_files
from dualtrain.inference.destination import PREDICTIONS
from dualtrain.inference.job import FLIPS, InferenceJob, loader_for
from dualtrain.inference.raw import RawSamples
from dualtrain.loading.batch import Batch, batch_and_rest
from dualtrain.loading.loader import Loader
from dualtrain.models.network import Network
from dualtrain.packing.masks.source import stem_of
from dualtrain.recipe.schema import Hardware
from dualtrain.runs.predictions import write_table
from dualtrain.system.outputs import Written, check_output
from dualtrain.tasks.segmentation.task import Segmentation
from dualtrain.tasks.segmentation.validation import score_masks
from dualtrain.tasks.segmentation.windows import MaskPredictor, NotFinite, Stopped, Strips

_MASK = "a predicted mask"
_CPU_PASS_PIXELS = 2**18
"""A CPU gains nothing from larger passes, and their feature maps would fill the RAM."""
_FILE_SUFFIXES = (".parquet", ".tsv", ".json", ".jsonl", ".geojson", ".npy", ".png", ".jpg", ".tif", ".tiff")


@dataclass(frozen=True)
class MaskJob:
    job: InferenceJob
    hardware: Hardware

    def __post_init__(self) -> None:
        kinds = {(each.recipe.train.image_size, each.recipe.data.fit) for each in self.job.members}
        if len(kinds) > 1 or len(self.job.groups) > 1:
            raise UserError("Masks are averaged only over runs with the same packing, train.image_size and data.fit.")

    @property
    def task(self) -> Segmentation:
        task = self.job.members[0].encoding.main
        assert isinstance(task, Segmentation)
        return task

    @property
    def masking(self) -> Masking:
        """With the values that the run's own masks were drawn in."""
        return self.job.members[0].packing.masking or self.task.masking

    def masks(self, backend: Backend, loaded: Sequence[Network] | None = None) -> Iterator[tuple[int, Strips]]:
        """Each sample with its mask, at its image's own size. Only the first replica is given any."""
        samples = self.job.samples
        with self._prepared(backend, loaded) as (probabilities, loader, micro_batch):
            predictor = MaskPredictor(
                self.masking,
                probabilities,
                backend,
                loader,
                micro_batch,
                flags=lambda: [float(backend.interrupted())],
                should_stop=any,
                fills_up=backend.traits.lazy or backend.replicas > 1,
            )
            wanted = self.sizes[samples]
            sizes = loader.rasters.sizes[samples] if loader.rasters else wanted
            try:
                for place, strips in predictor.masks(samples, sizes):
                    yield int(samples[place]), _at_size(strips, sizes[place], wanted[place])
            except Stopped:
                raise RunError("Interrupted.") from None

    @cached_property
    def sizes(self) -> np.ndarray:
        source = self.job.source
        return source.rasters.sizes if isinstance(source, Dataset) else source.rasters.original_sizes

    def scores(self, backend: Backend) -> Scores:
        """Compare the masks with those of the source."""
        with self._prepared(backend, None) as (probabilities, loader, micro_batch):
            task, samples = self.task, self.job.samples
            scores = score_masks(
                task.masking, lambda each: each, task.scored, probabilities, backend, loader, samples, None, micro_batch
            )
        if scores is None:
            raise RunError("Interrupted.")
        return scores

    @contextmanager
    def _prepared(
        self, backend: Backend, loaded: Sequence[Network] | None
    ) -> Iterator[tuple[Callable[[Batch], Tensor], Loader, int]]:
        members, micro_batch = list(self.job.members), self.hardware.micro_batch
        networks = loaded or [member.network(backend) for member in members]
        backend.end_step()

        def forward(*tensors: Tensor) -> Tensor:
            (batch,), flips = batch_and_rest(tensors), FLIPS[self.job.flips]
            outputs = (
                self.task.probabilities(network(batch, flip=axes)).flip(axes) for network in networks for axes in flips
            )
            return torch.as_tensor(sum(outputs)) / (len(networks) * len(flips))

        if micro_batch == "auto":
            micro_batch = min(each.recipe.train.norm_group for each in members)
            if backend.target().shares_host_memory:
                micro_batch = min(
                    micro_batch, max(1, _CPU_PASS_PIXELS // math.prod(members[0].recipe.train.image_size))
                )
        replayed = backend.replayed(forward, [], "a pass")
        with closing(loader_for(self.job.source, members, self.hardware, backend, micro_batch)) as loader:
            yield lambda batch: replayed(*batch.tensors()), loader, micro_batch


def check_destination(out: str | Path, ids: list[str], inputs: list[object]) -> Path:
    """A CSV file, or a folder in which each image gets a file of its own."""
    path = Path(out).expanduser()
    if path.suffix.lower() == ".csv":
        return check_output(out, PREDICTIONS, inputs=inputs)
    if path.is_file() or (path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir()):
        raise UserError(f"--out {out} names a file. Name a folder for masks, or a .csv file for run-length codes.")
    for source in (Path(each).expanduser().resolve() for each in inputs if isinstance(each, str | Path)):
        if path.resolve().is_relative_to(source):
            raise UserError(f"--out {out} lies within {source}, where the masks would count as images: name another.")
    names, written = Counter(map(_file_stem, ids)), Written(path)
    for name, count in names.items():
        if count > 1:
            raise UserError(f"{count} images would all get the mask {name}.png. Give them different names.")
        for file in (path / f"{name}{extension}" for extension in (".png", ".tif")):
            if not written.is_free(file, _MASK):
                raise UserError(f"{file} exists, and dualtrain did not write it as it is. Name another --out.")
    return path


def write_masks(work: MaskJob, out: Path | None, backend: Backend) -> tuple[pa.Table, list[str]]:
    """Write a file for each image into a folder, or else give run-length codes. Returns the rows and the unreadable."""
    source, masking, readable = work.job.source, work.masking, np.ones(len(work.job.samples), bool)
    folder = Written(out) if out is not None and out.suffix.lower() != ".csv" else None
    marked = masking.marked
    rows: list[dict[str, str | None]] = []
    for sample, strips in work.masks(backend):
        name, size = source.ids[sample].as_py(), tuple(work.sizes[sample].tolist())
        try:
            if folder is not None and out is not None:
                tags = mask_files.georeference(source.rasters.file(sample) if isinstance(source, RawSamples) else None)
                extension = mask_files.extension_for(size, tags, masking)
                (path := out / f"{_file_stem(name)}{extension}").parent.mkdir(parents=True, exist_ok=True)
                with folder.replacing(path, _MASK) as partial:
                    mask_files.write_mask(partial, extension, strips, size, masking, tags)
                rows.append({"id": name, "file": path.relative_to(out).as_posix()})
                continue
            codes: Sequence[str | None] = mask_files.run_length_codes(strips, size, masking)
        except NotFinite:
            raise RunError(f"The scores of {name} are not finite. Try --precision fp32.") from None
        except UnreadableImage:
            readable[sample], codes = False, [None] * len(masking.classes)
        if folder is None:
            rows += [
                {"id": name} | ({"class": masking.classes[at]} if marked[1:] else {}) | {"rle": codes[at]}
                for at in marked
            ]
    table = pa.Table.from_pylist(rows)
    if backend.rank == 0 and out is not None and folder is None:
        write_table(out, table, PREDICTIONS, keeps_ids=True)
    return table, on_writer(backend, lambda: work.job.unreadable(readable))


def _file_stem(name: str) -> str:
    """An image's name without its extension, and without what would lead out of the folder."""
    path = posixpath.normpath(stem_of(name).replace("\\", "/"))
    return posixpath.basename(path) if path.startswith(("/", "..")) else path


def _at_size(strips: Strips, size: np.ndarray, wanted: np.ndarray) -> Strips:
    """Where `pack --size` shrank the run's images, the windows slide over the shrunk image."""
    if (size == wanted).all():
        yield from strips
    else:
        yield resized_mask(np.concatenate(list(strips), 1), tuple(wanted.tolist()))
