"""Scoring images with several models and test-time augmentation (TTA), while each image is on the device."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend
from dualtrain.console import say, warn
from dualtrain.data.dataset import Dataset
from dualtrain.data.inputs import encode_inputs
from dualtrain.data.views import BagFile
from dualtrain.dataframes import Frame
from dualtrain.errors import RunError, UserError
from dualtrain.evaluation.scoring import equally_wide, score
from dualtrain.inference.inputs import RawOptions, open_input
from dualtrain.inference.raw import RawLoader, RawSamples
from dualtrain.inference.shared_backbone import SharedBackbone
from dualtrain.inference.trained import Member
from dualtrain.loading.batch import Batch, batch_and_rest
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.models.heads import carried_width
from dualtrain.models.network import Network
from dualtrain.recipe.loading import check
from dualtrain.recipe.schema import Hardware
from dualtrain.system.cgroups import usable_cores
from dualtrain.system.host_budget import concurrent_reads
from dualtrain.tasks.image_labels import image_scores
from dualtrain.tasks.objective import Objective, frozen_on
from dualtrain.tasks.vector import VectorTask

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
    """Each member's features, or each team's mean scores, as `Encoding.activate` gives them."""
    readable: np.ndarray
    original_sizes: Callable[[], np.ndarray] | None = None
    images: np.ndarray | None = None
    """The final scores of each image of each bag, [samples, views, names], if the job has an `image_task`."""


@dataclass(frozen=True)
class _FinestCropping(Cropping):
    """Decodes finely enough for all members."""

    others: tuple[Cropping, ...] = ()

    def reductions(self, sizes: np.ndarray) -> np.ndarray:
        return np.minimum.reduce([cropping.reductions(sizes) for cropping in self.others])


@dataclass(frozen=True)
class _Group:
    """Members that were trained on images packed alike. Each file is decoded once for all of them."""

    places: list[int]
    source: Dataset | RawSamples
    inputs: np.ndarray | None


@dataclass(frozen=True)
class InferenceJob:
    members: Sequence[Member]
    groups: list[_Group]
    flips: str
    teams: list[int]
    """For each member, from 0. A team's scores are averaged."""
    samples: np.ndarray
    image_task: VectorTask | None = None
    """With the first member's, each image of a bag is scored too."""

    @classmethod
    def on(
        cls, members: Sequence[Member], input: str | Frame | Dataset, options: RawOptions, flips: str
    ) -> "InferenceJob":
        return cls.of(
            members, lambda each: input if isinstance(input, Dataset) else open_input(each, input, options), flips
        )

    @classmethod
    def of(
        cls, members: Sequence[Member], source_for: Callable[[Member], Dataset | RawSamples], flips: str
    ) -> "InferenceJob":
        if flips not in FLIPS:
            raise UserError(f"--flips is {flips!r}: expected one of {', '.join(FLIPS)}.")
        kinds, groups = [(member.packing, member.recipe.data.views) for member in members], []
        for first in sorted({kinds.index(kind) for kind in kinds}):
            places = [place for place, kind in enumerate(kinds) if kind == kinds[first]]
            source = source_for(members[first])
            inputs = encode_inputs(source, [each for place in places for each in members[place].encoding.inputs])
            groups.append(_Group(places, source, inputs))
            if not source.ids.equals(groups[0].source.ids):
                raise UserError(f"{members[first].address} and {members[0].address} group images into other samples.")
        return cls(members, groups, flips, [0] * len(members), np.arange(len(groups[0].source.ids)))

    @property
    def source(self) -> Dataset | RawSamples:
        return self.groups[0].source

    def unreadable(self, readable: np.ndarray) -> list[str]:
        """The ids of these samples that were not `readable`, and then what is wrong with any that a container lost."""
        sources = self.source.sources if isinstance(self.source, Dataset) else []
        lost = [fault for source in sources for fault in source.faults]
        return [*self.source.ids.take(self.samples[~readable]).to_pylist(), *lost]

    def files(self, backend: Backend) -> list[list[BagFile]]:
        """Each sample's, after `outputs`. Only the replica that has read a raw file knows how many images it gave."""
        if isinstance(self.source, Dataset):
            return list(map(self.source.files_of, self.samples))
        listed = {at: files for each in gather_json(backend, list(self.source.listed.items())) for at, files in each}
        return [list(map(BagFile._make, listed[sample])) for sample in self.samples]

    def outputs(
        self, hardware: Hardware, backend: Backend, features: bool, loaded: Sequence[Network] | None = None
    ) -> Outputs:
        """`loaded` are the members' networks, for a caller that keeps them."""
        if self.members[0].recipe.task.has_masks and not features:
            raise UserError(f"{self.members[0].address} predicts masks, and this command needs scores for each image.")
        count, teams = len(self.samples), list(range(len(self.members))) if features else self.teams
        if backend.rank == 0 and loaded is None:
            where = f"{backend.replicas} x {backend.description} in {backend.traits.precision}"
            say(f"{'Embedding' if features else 'Predicting'} {count} images on {where}.")
        if len(self.groups) > 1 and not (features or self.members[0].encoding.main.has_own_rows):
            raise UserError(
                "These runs were trained on images that were packed in other ways. Predict with each alone."
            )
        sums: dict[int, np.ndarray] = {}
        readable, of_images = np.ones(count, bool), []
        for group in self.groups:
            networks = [loaded[place] if loaded else self.members[place].network(backend) for place in group.places]
            own = [teams[place] for place in group.places]
            part = self._of_group(group, networks, own, hardware, backend, features, caches=loaded is None)
            del networks
            readable &= part.readable
            if self.image_task:
                of_images.append(part.values.pop())
            for team, each in zip(dict.fromkeys(own), part.values, strict=True):
                sums[team] = sums[team] + each if team in sums else each
        values = [sums[team] / teams.count(team) for team in sorted(sums)]
        if not readable.any() and loaded is None:
            raise UserError(f"None of the {count} images is readable, so nothing was written.")
        if len(broken := np.flatnonzero(readable & ~np.all([np.isfinite(each).all(1) for each in values], 0))):
            example = self.source.ids[self.samples[broken[0]]]
            raise RunError(
                f"The scores of {len(broken)} images, such as {example}, are not finite in "
                f"{backend.traits.precision}, so nothing was written. Try --precision fp32."
            )
        images = None
        if self.image_task:
            images = image_scores(self.image_task, np.sum(equally_wide(of_images), 0) / len(self.members))
        return Outputs(values, readable, lambda: self.source.original_sizes()[self.samples], images)

    def _of_group(
        self,
        group: _Group,
        networks: list[Network],
        teams: list[int],
        hardware: Hardware,
        backend: Backend,
        features: bool,
        caches: bool,
    ) -> Outputs:
        """Each team's sum, in the order of their first members, and then with `image_task` the sum for the images."""
        members = [self.members[place] for place in group.places]
        widths: list[int] = []
        scale = self.members[0].encoding.main
        backend.end_step()

        carried_widths = [
            carried_width(each.model, group.source.shapes) for each in networks for _ in FLIPS[self.flips]
        ]

        objectives = [] if features or scale.has_own_rows else [_objective(member, backend) for member in members]
        shared = SharedBackbone.of(members, networks, FLIPS[self.flips], backend) if caches and not objectives else None

        def predicted(batch: Batch) -> Tensor:
            """For a task that declares its targets. Its models are one team, whose sum is what they agree on."""
            rows = [
                objective.scored(network, network.preprocessor.centred(batch)._replace(inputs=inputs), axes)
                for objective, network, inputs in zip(objectives, networks, _own_inputs(batch, members), strict=True)
                for axes in FLIPS[self.flips]
            ]
            widths[:] = [rows[0].shape[1]]
            return scale.merged(torch.stack(rows)) * len(members)

        def forward(batch: Batch, carried: Tensor | None = None, pools: bool = True) -> Tensor:
            results: dict[int, list[Tensor]] = {}
            earlier, left, of_images = iter(() if carried is None else carried.split(carried_widths, 1)), [], []
            computed = shared.features(batch) if shared else None
            for member, network, team, inputs in zip(
                members, networks, teams, _own_inputs(batch, members), strict=True
            ):
                own = network.preprocessor.centred(batch)._replace(inputs=inputs)
                flips = [(own, axes) for axes in FLIPS[self.flips]]
                if computed is not None:
                    flips = [(own._replace(pixels=each), ()) for each in computed]
                outputs = [
                    network(each, next(earlier, None), features=features, flip=axes, pools=pools)
                    for each, axes in flips
                ]
                if carried is not None:
                    width = carried_width(network.model, group.source.shapes)
                    left += [each[:, :width] for each in outputs]
                    outputs = [each[:, width:] for each in outputs]
                if not pools:
                    continue
                if self.image_task:
                    activated = [member.encoding.activate_images(each, self.image_task) for each in outputs]
                    of_images.append(torch.stack(activated).mean(0))
                if not features:
                    outputs = [member.encoding.activate(each, scale) for each in outputs]
                results.setdefault(team, []).append(torch.stack(outputs).mean(0))
            sums = [torch.stack(each).sum(0) for each in (*results.values(), of_images) if each]
            if pools:
                widths[:] = [each.shape[1] for each in sums]
            return torch.cat([*left, *sums], 1)

        samples, micro_batch = self.samples, hardware.micro_batch
        if micro_batch == "auto":
            micro_batch = min(-(-len(samples) // backend.replicas), *(each.recipe.train.norm_group for each in members))
            if group.source.shapes.bag:  # Bags of unlike lengths would wait for the longest.
                micro_batch = max(1, micro_batch // group.source.shapes.views)
        with ExitStack() as held:
            source = group.source
            cached = shared.cached(source, samples, backend, held) if shared and isinstance(source, Dataset) else None
            loader = held.enter_context(closing(cached or loader_for(source, members, hardware, backend, micro_batch)))
            one_pass: Callable[..., Tensor] = predicted if objectives else forward
            replayed = backend.replayed(lambda *parts, **keys: one_pass(*batch_and_rest(parts), **keys), [], "a pass")
            scores = score(
                lambda batch, *carried, **keys: replayed(*batch.tensors(), *carried, **keys),
                backend,
                loader,
                samples,
                group.inputs,
                micro_batch,
                carried_width=sum(carried_widths),
            )
        if scores is None:
            raise RunError("Interrupted: nothing was written.")
        return Outputs(np.split(scores.values, np.cumsum(widths[:-1]).tolist(), 1), scores.readable)


def _own_inputs(batch: Batch, members: list[Member]) -> list[Tensor]:
    edges = np.cumsum([0, *(member.encoding.input_width for member in members)]).tolist()
    return [batch.inputs[:, start:stop] for start, stop in pairwise(edges)]


def _objective(member: Member, backend: Backend) -> Objective:
    """Only a task that is scored by its loss needs its frozen module."""
    task = member.encoding.main
    frozen = None if task.has_labels() else frozen_on(backend, task, member.recipe.run.seed)
    return Objective(member.recipe, member.encoding, backend, frozen)


def loader_for(
    source: Dataset | RawSamples, members: list[Member], hardware: Hardware, backend: Backend, micro_batch: int
) -> Loader:
    croppings = tuple(Cropping.of(member.recipe) for member in members)
    workers = min(16, max(1, usable_cores() // backend.replicas))
    reads = concurrent_reads(hardware, isinstance(source, Dataset) and source.is_distant)
    loading = {"workers": workers, "reads": reads, "prefetch": max(2, max(2 * workers, reads) // micro_batch)}
    kind: Any = RawLoader if isinstance(source, RawSamples) and croppings[0].fit != "tile" else Loader
    return kind(
        source, _FinestCropping(**vars(croppings[0]), others=croppings), allocate=backend.staging, warn=warn, **loading
    )
