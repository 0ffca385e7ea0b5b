"""`dualtrain.batches`."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

import numpy as np
import timm
import torch
import torch.distributed as dist
from torch import Tensor

from dualtrain.backends.protocol import Traits
from dualtrain.commands.inspect.subject import NO_MODEL, inspected_recipe
from dualtrain.console import tell, warn
from dualtrain.errors import RunError, UserError
from dualtrain.loading.batch import Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.loader import Loader, Request
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share
from dualtrain.models.build import build_model, check_model, own_scales
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike
from dualtrain.system.host_budget import plan_loader
from dualtrain.tasks.base import LABEL
from dualtrain.tasks.vector import vector_task
from dualtrain.training.job import Job
from dualtrain.training.phases import training_requests
from dualtrain.transforms.augment import blended, check_augment_plugins
from dualtrain.transforms.preprocessor import Normalisation, Preprocessor, normalisation_of

Split = Literal["train", "validation"]


class Batches:
    """Pairs of images and targets. Each `iter` gives the same ones again."""

    def __init__(
        self,
        job: Job,
        split: Split,
        step: int,
        device: torch.device,
        place: tuple[int, int],
        normalisation: Normalisation,
    ) -> None:
        self._job, self._trains, self._step, self._device = job, split == "train", step, device
        self._rank, self._replicas = place
        self._normalisation, self._task = normalisation, vector_task(job.labels.task, "batches")
        self._soft = bool((np.nan_to_num(job.labels.soft_truth[:, 0]) % 1).any())
        self.classes: list[str] = job.labels.classes
        """What a target's index, or its columns, stand for."""
        self.steps_per_epoch: int = len(job.labels.training) // job.schedule.phases[0].recipe.train.batch_size
        """Of the first stage."""

    def __len__(self) -> int:
        if self._trains:
            return self._job.schedule.total_steps - self._step
        share, count = self._share(-1), len(self._job.labels.validation)
        return sum(share.positions(index)[0] < count for index in range(share.passes(count)))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        job, starts = self._job, self._job.schedule.starts
        truth = job.labels.soft_truth
        if self._trains:
            for index in (index for index, stop in enumerate(starts[1:]) if stop > self._step):
                requests = replace(training_requests(job, index), targets={LABEL: truth})
                first = max(self._step, starts[index])
                yield from self._read(index, requests.between(first, starts[index + 1], self._share(index)))
        else:
            cropping, sizes = Cropping.of(job.schedule.phases[-1].recipe), job.dataset.shapes.sizes
            scored = scoring_requests(job.labels.validation, cropping, sizes, self._share(-1))
            yield from self._read(
                -1, (replace(each, targets={LABEL: truth[each.samples]}) for each in scored if each.wanted.any())
            )

    def _share(self, phase: int) -> Share:
        batch_size = self._job.schedule.phases[phase].recipe.train.batch_size
        return Share(self._rank, self._replicas, batch_size // self._replicas)

    def _read(self, phase: int, requests: Iterator[Request]) -> Iterator[tuple[Tensor, Tensor]]:
        recipe, data, lazy = self._job.schedule.phases[phase].recipe, self._job.dataset, self._device.type == "xla"
        cropping, traits = Cropping.of(recipe), Traits("fp32", lazy=lazy, sparse_resampling=not lazy)
        preprocessor = Preprocessor(cropping, self._normalisation)
        scaling = torch.tensor(preprocessor.scaling, device=self._device)
        plan = plan_loader(
            recipe.hardware,
            replicas=1,
            micro_batch=self._share(phase).micro_batch,
            accumulation=1,
            image_bytes=Canvas.holding(data.shapes, cropping).image_bytes,
            taken_bytes=0,
            distant=data.is_distant,
        )
        workers = max(1, plan.workers // self._replicas) if recipe.hardware.workers == "auto" else plan.workers
        options = {"workers": workers, "prefetch": plan.prefetch, "reads": plan.reads}
        with closing(Loader(data, cropping, allocate=self._staging, warn=warn, **options)) as loader:
            for host in loader.batches(requests):
                batch = host.map(lambda part: part.to(self._device, non_blocking=True))
                with torch.autocast(self._device.type, enabled=False):
                    images = preprocessor(traits, self._trains, scaling, batch)
                images = images.unflatten(0, batch.sizes.shape[:2]) if batch.sizes.shape[1] > 1 else images
                yield _readable(host, images, self._targets(batch, self._trains and recipe.augment.mixes))

    def _targets(self, batch: Batch, mixed: bool) -> Tensor:
        """A blank class is cross-entropy's `ignore_index`, and any other blank is NaN."""
        targets = self._task.for_pytorch(batch.targets[LABEL], mixed or self._soft)
        return blended(targets, batch) if mixed else targets

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        order = (0, 1, 3, 4, 2) if len(shape) == 5 and self._device.type != "xla" else range(len(shape))
        return torch.empty_permuted(shape, tuple(order), dtype=dtype, pin_memory=self._device.type == "cuda")


def _readable(host: Batch, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The loader has named the others, unless they only fill a last batch."""
    rows = np.flatnonzero(host.weights.numpy()).tolist()
    if not rows:
        raise RunError("No image of a batch can be read. `dualtrain inspect` lists the unreadable ones.")
    return (images, targets) if len(rows) == len(images) else (images[rows], targets[rows])


def batches(
    source: RecipeLike,
    overrides: Overrides = (),
    *,
    split: Split = "train",
    step: int = 0,
    device: str | torch.device | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    rank: int | None = None,
    replicas: int | None = None,
    plugins: Plugins = (),
) -> Batches:
    """Give your own loop the images and targets that `train` would see. `source` is a recipe, or shards.

    It starts after `step` steps. Under torch.distributed each rank gets its share of each batch.
    """
    load_plugins(plugins)
    recipe, joined = inspected_recipe(source, overrides), dist.is_available() and dist.is_initialized()
    if (rank is None) != (replicas is None):
        raise UserError("Give both rank and replicas, or neither.")
    if rank is None or replicas is None:
        rank, replicas = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
    if split not in ("train", "validation") or not 0 <= rank < replicas:
        raise UserError('split must be "train" or "validation", and rank from 0 to replicas - 1.')
    job = Job.of_data(recipe)
    recipe = job.recipe
    if not isinstance(step, Integral) or not 0 <= step <= job.schedule.total_steps * (split == "train"):
        raise UserError(
            f"step is {step!r}: give a whole number. "
            f"Training has {job.schedule.total_steps} steps, and validation starts at 0."
        )
    if split == "validation" and not len(job.labels.validation):
        raise UserError(
            'Nothing is held out. Set data.validation, as in {"data.validation": {"column": "split", "value": "val"}}.'
        )
    for size in (stage.train.batch_size for stage in recipe.stage_recipes()):
        if size % (replicas * (1 + recipe.augment.mixes)):
            pairs = ", in the pairs that mixup and CutMix need" * recipe.augment.mixes
            raise UserError(f"train.batch_size {size} can't be shared equally by {replicas} replica(s){pairs}.")
    for stage in recipe.stage_recipes():
        check_augment_plugins(stage.augment)
    if rank == 0:
        job.resolved.announce()
        left_out = [
            key
            for key, given in (
                ("data.inputs", recipe.data.inputs),
                ("data.weight", recipe.data.weight),
                ("data.image_label", recipe.data.image_label),
                ("task.auxiliary", recipe.task.auxiliary),
            )
            if given
        ]
        tell([*job.warnings, *(f"batches gives images and the main target, and leaves {key} out." for key in left_out)])
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Batches(job, split, int(step), device, (rank, replicas), _normalisation(job, mean, std))


def _normalisation(job: Job, mean: Sequence[float] | None, std: Sequence[float] | None) -> Normalisation:
    """By default, what the recipe's model was trained with, and for shards ImageNet's."""
    if job.labels.encoding.scales:
        given = {key: np.ravel(each).tolist() for key, each in (("mean", mean), ("std", std)) if each is not None}
        return own_scales(job.recipe.model.model_copy(update=given), job.labels.encoding)
    settings = job.recipe.model
    mean, std = settings.mean if mean is None else mean, settings.std if std is None else std
    defaults: Any = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    if (mean is None or std is None) and settings.name != NO_MODEL:
        check_model(settings.model_copy(update={"pretrained": False}))
        sizes = [stage.train.image_size for stage in job.recipe.stage_recipes()]
        with torch.device("meta"):  # Only the built model knows a plugin's mean and std.
            model = build_model(settings, job.labels.encoding, sizes)
        defaults = [normalisation_of(model)[key] for key in ("mean", "std")]
    means, stds = (np.ravel(usual if own is None else own) for own, usual in zip((mean, std), defaults, strict=True))
    if not {len(means), len(stds)} <= {1, 3} or not (stds > 0).all():
        raise UserError("mean and std must each be one number or three, and std above 0.")
    return {"mean": np.broadcast_to(means, 3).tolist(), "std": np.broadcast_to(stds, 3).tolist()}
