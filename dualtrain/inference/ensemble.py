"""Several models, and several mirrorings, on each image while it is on the device."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.console import say, warn
from dualtrain.data.dataset import Dataset
from dualtrain.data.inputs import encode_inputs
from dualtrain.errors import RunError, UserError
from dualtrain.evaluation.scores import to_scores
from dualtrain.evaluation.scoring import score
from dualtrain.host.budget import concurrent_reads
from dualtrain.host.cgroups import usable_cores
from dualtrain.inference.inputs import RawOptions, open_input
from dualtrain.inference.raw import RawLoader, RawSamples
from dualtrain.inference.trained import Member
from dualtrain.loading.batch import Batch
from dualtrain.loading.framing import Framing
from dualtrain.loading.loader import Loader
from dualtrain.loading.resample import centred
from dualtrain.recipe.loading import check
from dualtrain.recipe.schema import Hardware

FLIPS: dict[str, list[tuple[int, ...]]] = {
    "none": [()],
    "horizontal": [(), (3,)],
    "vertical": [(), (2,)],
    "both": [(), (3,), (2,), (2, 3)],
}


def scoring_hardware(backend: str, precision: str, micro_batch: int | None, command: str) -> Hardware:
    options = {
        "backend": backend,
        "precision": precision,
        "micro_batch": "auto" if micro_batch is None else micro_batch,
    }
    return check(Hardware, options, command)


@dataclass(frozen=True)
class Outputs:
    values: list[np.ndarray]
    """Each member's features, or one table of the members' mean scores, as `to_scores` gives them for the first."""
    readable: np.ndarray


@dataclass(frozen=True)
class _FinestFraming(Framing):
    """Decodes finely enough for all members."""

    others: tuple[Framing, ...] = ()

    def reductions(self, sizes: np.ndarray) -> np.ndarray:
        return np.minimum.reduce([framing.reductions(sizes) for framing in self.others])


@dataclass(frozen=True)
class _Group:
    """Members that were trained on images packed alike. Each file is decoded once for all of them."""

    places: list[int]
    source: Dataset | RawSamples
    inputs: np.ndarray | None


@dataclass(frozen=True)
class Ensemble:
    members: Sequence[Member]
    groups: list[_Group]
    flips: str

    @classmethod
    def on(cls, members: Sequence[Member], input: str | Dataset, options: RawOptions, flips: str) -> "Ensemble":
        if flips not in FLIPS:
            raise UserError(f"--flips is {flips!r}: expected one of {', '.join(FLIPS)}.")
        kinds, groups = [(member.packing, member.recipe.data.views) for member in members], []
        for first in sorted({kinds.index(kind) for kind in kinds}):
            places = [place for place, kind in enumerate(kinds) if kind == kinds[first]]
            source = input if isinstance(input, Dataset) else open_input(members[first], input, options)
            inputs = encode_inputs(source, [each for place in places for each in members[place].encoding.inputs])
            groups.append(_Group(places, source, inputs))
            if not source.ids.equals(groups[0].source.ids):
                raise UserError(f"{members[first].address} and {members[0].address} group images into other samples.")
        return cls(members, groups, flips)

    @property
    def source(self) -> Dataset | RawSamples:
        return self.groups[0].source

    def outputs(self, hardware: Hardware, backend: Backend, features: bool) -> Outputs:
        count = len(self.source.ids)
        if backend.rank == 0:
            where = f"{backend.replicas} x {backend.description} in {backend.traits.precision}"
            say(f"{'Embedding' if features else 'Predicting'} {count} images on {where}.")
        parts = [self._of_group(group, hardware, backend, features) for group in self.groups]
        readable = np.logical_and.reduce([part.readable for part in parts])
        if features:
            by_place = {
                p: v
                for group, part in zip(self.groups, parts, strict=True)
                for p, v in zip(group.places, part.values, strict=True)
            }
            values = [by_place[place] for place in range(len(self.members))]
        else:
            values = [np.sum([part.values[0] for part in parts], 0) / len(self.members)]
        if not readable.any():
            raise UserError(f"None of the {count} images is readable, so nothing was written.")
        if len(broken := np.flatnonzero(readable & ~np.all([np.isfinite(each).all(1) for each in values], 0))):
            raise RunError(
                f"The scores of {len(broken)} images, such as {self.source.ids[broken[0]]}, are not finite in "
                f"{backend.traits.precision}, so nothing was written. Try --precision fp32."
            )
        return Outputs(values, readable)

    def _of_group(self, group: _Group, hardware: Hardware, backend: Backend, features: bool) -> Outputs:
        members = [self.members[place] for place in group.places]
        widths: list[int] = []
        scale = self.members[0].encoding.main
        networks = [member.network(backend) for member in members]
        backend.end_step()

        def forward(batch: Batch) -> Tensor:
            results, start = [], 0
            for member, network in zip(members, networks, strict=True):
                stop = start + member.encoding.input_width
                windows = centred(batch.sizes, member.recipe.train.image_size, member.recipe.data.fit)
                own, start = batch._replace(windows=windows, inputs=batch.inputs[:, start:stop]), stop
                outputs = [network(own, features=features, flip=axes) for axes in FLIPS[self.flips]]
                scored = outputs if features else [to_scores(member.encoding.main, logits, scale) for logits in outputs]
                results.append(torch.stack(scored).mean(0))
            widths[:] = [result.shape[1] for result in results]
            return torch.cat(results, 1) if features else torch.stack(results).sum(0)

        samples, micro_batch = np.arange(len(group.source.ids)), hardware.micro_batch
        if micro_batch == "auto":
            micro_batch = min(-(-len(samples) // backend.replicas), *(each.recipe.train.norm_group for each in members))
        with closing(_loader(group.source, members, hardware, backend, micro_batch)) as loader:
            replayed = backend.replayed(lambda *parts: forward(Batch(*parts)), [], "a pass")
            scores = score(lambda batch: replayed(*batch), backend, loader, samples, group.inputs, micro_batch)
        if scores is None:
            raise RunError("Interrupted: nothing was written.")
        return Outputs(
            np.split(scores.values, np.cumsum(widths[:-1]).tolist(), 1) if features else [scores.values],
            scores.readable,
        )


def _loader(
    source: Dataset | RawSamples, members: list[Member], hardware: Hardware, backend: Backend, micro_batch: int
) -> Loader:
    framings = tuple(Framing.of(member.recipe) for member in members)
    workers = min(16, max(1, usable_cores() // backend.replicas))
    reads = concurrent_reads(hardware, isinstance(source, Dataset) and source.is_distant)
    loading = {"workers": workers, "reads": reads, "prefetch": max(2, max(2 * workers, reads) // micro_batch)}
    kind: Any = RawLoader if isinstance(source, RawSamples) else Loader
    return kind(
        source, _FinestFraming(**vars(framings[0]), others=framings), allocate=backend.staging, warn=warn, **loading
    )
