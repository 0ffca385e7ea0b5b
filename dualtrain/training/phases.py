"""What is built anew for each phase: the step under its plan, the loader and the feed. All are planned at the start."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dualtrain.backends.exchange import gather_json, on_writer, on_writer_at_length
from dualtrain.backends.protocol import Backend
from dualtrain.console import say, warn
from dualtrain.errors import RunError, Shortage, UserError, one_line
from dualtrain.loading.batch import Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import TrainingRequests
from dualtrain.loading.sampler import SampleOrder, Share, balanced_frequencies
from dualtrain.planning.feature_cache import FeatureCache, backbone_key
from dualtrain.planning.feature_plan import describe_cache, without_cache
from dualtrain.planning.plan import PhasePlan, saved_phases
from dualtrain.planning.plan_cache import versions
from dualtrain.planning.planner import budget_bytes, choose_phases, whole_plan
from dualtrain.planning.speedups import unmet_demands
from dualtrain.runs.folder import RunFolder
from dualtrain.system.heap import release_memory, release_settled, return_pages
from dualtrain.system.host_budget import LoaderPlan, plan_loader
from dualtrain.system.host_watch import resident_bytes
from dualtrain.system.outputs import write_json
from dualtrain.training.fitting import FittedStep, smaller_plan
from dualtrain.training.job import Job
from dualtrain.training.machines import Machine, agreed_target
from dualtrain.training.prefetcher import Prefetcher
from dualtrain.training.state import State
from dualtrain.training.trial.deciding import Trial

_TRIAL_PASSES = 2
"""So that a way must also take in new images, and add up gradients."""


class Phases:
    step: FittedStep
    loader: Loader
    prefetcher: Prefetcher

    def __init__(self, job: Job, state: State, backend: Backend, machine: Machine, folder: RunFolder | None) -> None:
        self._job, self._state, self._backend, self._machine, self._folder = job, state, backend, machine, folder
        self._target = agreed_target(backend)
        self._caches: dict[int, FeatureCache] = {}
        self._reserve_caches()
        plans = on_writer(backend, lambda: [plan.to_json() for plan in self._first_plans()])
        self.plans = list(map(PhasePlan.from_json, plans))
        self.index: int | None = None
        self._latest = 0
        self._loading: list[LoaderPlan] = []
        self._recorded, self._earlier_peak, self._sheds = False, 0, False

    @property
    def state_bytes(self) -> int:
        return max(plan.state_bytes for plan in self.plans)

    def try_speedups(self, deadline: float | None, runs: int) -> None:
        """Try the speed-ups before the first phase. So many `runs` like this one, itself included, share the cost."""
        backend, job = self._backend, self._job
        if backend.traits.lazy:
            return
        if len(set(gather_json(backend, self._target.name))) > 1:
            if backend.rank == 0 and job.recipe.hardware.trial:
                warn("The replicas have different cards, so no speed-up is tried. hardware.compile=true still works.")
            return

        def decide(should_stop: Callable[[], bool]) -> list[dict[str, Any]]:
            trial = Trial(backend, self._target, self._state.weights, deadline, should_stop)
            return [
                trial.decide(
                    phase_model,
                    plan,
                    self._steps_ahead(index, runs) * plan.accumulation,
                    partial(self._first_batches, index),
                ).to_json()
                for index, (phase_model, plan) in enumerate(zip(job.phase_models, self.plans, strict=True))
            ]

        self.plans = list(map(PhasePlan.from_json, on_writer_at_length(backend, decide)))

    def stay_below(self, shortages: dict[int, int]) -> None:
        """Move to smaller plans. `shortages` has, by phase, the tensor bytes of a plan that ran out of memory."""

        def smaller(index: int) -> dict[str, Any]:
            phase_model = self._job.phase_models[index]
            return smaller_plan(phase_model, self._target, self.plans[index], shortages[index]).to_json()

        for index in (index for index in shortages if self.plans[index].tensor_bytes >= shortages[index]):
            self.plans[index] = PhasePlan.from_json(on_writer(self._backend, partial(smaller, index)))

    @contextmanager
    def naming_shortages(self) -> Iterator[None]:
        """A lazy device may report one at any later read."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError | RunError) or not self._backend.is_out_of_memory(error):
                raise
            plan = self.plans[self._latest]
            shortage = Shortage(
                f"Replica {self._backend.rank} ran out of memory with {plan.describe()} ({one_line(error)})."
            )
            shortage.phase, shortage.tensor_bytes = self._latest, plan.tensor_bytes
            raise shortage from error

    def enter(self, index: int) -> bool:
        """Set up a phase, and return whether it is another than before."""
        if index == self.index:
            return False
        job, phase_model, self._latest = self._job, self._job.phase_models[index], index
        if self.index is not None:
            self._earlier_peak = self.peak_bytes() or 0
            self._leave()
            self.step.close()
            del self.step, self.loader, self.prefetcher
            release_settled()
        self.step = FittedStep(
            phase_model, self._state, self._backend, self._target, self.plans[index], self._replanned(index)
        )
        release_memory()
        self._loading = self._loading or self._plan_loaders()
        loading, requests = self._loading[index], training_requests(job, index)
        if index in self._caches:
            self.loader = self._caches[index].loader(requests.cropping)
        else:
            self.loader = Loader(
                job.dataset,
                requests.cropping,
                workers=loading.workers,
                prefetch=0 if self._sheds else loading.prefetch,
                allocate=self._backend.staging,
                warn=warn,
                reads=loading.reads,
            )
        if self._backend.rank == 0 and (line := describe_cache(phase_model, self._backend.traits)):
            say(line)
        requests.order.batch(max(self._state.progress.step, job.schedule.starts[index]))
        return_pages()  # Shuffling takes several times the order's own size.
        self.prefetcher, self.index = (
            Prefetcher(self._backend, self.loader, requests, job.schedule.starts[index + 1]),
            index,
        )
        return True

    @property
    def lacks_features(self) -> bool:
        """Whether the current phase must `fill_cache` before it takes a step."""
        return self.index in self._caches and not self._caches[self.index].is_filled

    def fill_cache(self, flags: Callable[[], list[float]], should_stop: Callable[[Sequence[float]], bool]) -> None:
        assert self.index is not None
        recipe, size = self._job.phase_models[self.index].recipe, self.plans[self.index].fill_batch
        self._caches[self.index].fill(self._state.model, recipe, size, flags, should_stop)

    def shed_prefetch(self) -> None:
        self.loader.prefetch, self._sheds = 0, True

    def peak_bytes(self) -> int | None:
        return max(self._earlier_peak, self.step.peak_bytes() or 0) or None

    def record_plan(self) -> None:
        self._recorded = True
        if self._folder is not None:
            write_json(self._folder.plan_file, whole_plan(self._job.phase_models, self._target, self.plans).to_json())

    def close(self) -> None:
        self._leave()
        for cache in self._caches.values():
            cache.close()

    def _leave(self) -> None:
        if self.index is not None:
            self.prefetcher.close()
            self.loader.close()
        self.index = None

    def _reserve_caches(self) -> None:
        """A phase that is still to come, and whose features find no room, takes pixels instead."""
        job, backend, phase_models = self._job, self._backend, list(self._job.phase_models)
        training, first = job.labels.training, job.schedule.phase_at(max(0, self._state.progress.step - 1))
        for index, phase_model in enumerate(job.phase_models):
            if (features := phase_model.features) is None or index < first:
                continue
            # No phase before this one trains the backbone, so it has its weights already.
            key = backbone_key(self._state.model, phase_model.recipe, features.backbone, backend.traits.precision)
            samples = dict.fromkeys(features.orientations, training) | {0: np.append(training, job.labels.validation)}
            cache = FeatureCache(key, features.backbone.shape, job.dataset, samples, job.recipe.hardware, backend)
            if reason := cache.reserve():
                phase_models[index] = without_cache(phase_model, reason)
            else:
                self._caches[index] = cache
        self._job = replace(job, phase_models=phase_models)

    def _replanned(self, index: int) -> Callable[[PhasePlan], None]:
        def keep(plan: PhasePlan) -> None:
            self.plans[index] = plan
            if self._recorded:
                self.record_plan()

        return keep

    def _first_plans(self) -> list[PhasePlan]:
        folder, hardware, saved = self._folder, self._job.recipe.hardware, None
        if folder is not None and self._state.progress.step > 0 and folder.plan_file.exists():
            saved = saved_phases(folder.plan_file, self._target, budget_bytes(hardware, self._target), hardware)
        if saved and any(plan.trial and plan.trial.get("versions") != versions() for plan in saved):
            saved = None  # Other code would run than was tried.
        phase_models = self._job.phase_models
        if saved and [plan.fill_batch > 0 for plan in saved] != [each.features is not None for each in phase_models]:
            saved = None
        plans = saved or choose_phases(phase_models, self._target)
        for message in unmet_demands(phase_models, self._target, plans):
            warn(message)
        return plans

    def _steps_ahead(self, index: int, runs: int) -> int:
        start, stop = self._job.schedule.starts[index : index + 2]
        stop = min(stop, self._job.recipe.run.stop_at_step or stop)
        ahead = max(0, stop - max(start, self._state.progress.step))
        return ahead and ahead + (runs - 1) * (stop - start)

    def _first_batches(self, index: int) -> list[Batch]:
        job, requests, backend = self._job, training_requests(self._job, index), self._backend
        share = Share(0, backend.replicas, self.plans[index].micro_batch)
        first = islice(
            requests.between(job.schedule.starts[index], job.schedule.starts[index + 1], share), _TRIAL_PASSES
        )
        # Training itself will name any image that is unreadable.
        loader = Loader(
            job.dataset, requests.cropping, workers=2, prefetch=1, allocate=backend.staging, warn=lambda _: None
        )
        with closing(loader):
            return list(loader.batches(first))

    def _plan_loaders(self) -> list[LoaderPlan]:
        taken = resident_bytes(self._machine.pids) + self.state_bytes  # A checkpoint is a copy on the host.
        return [
            plan_loader(
                self._job.recipe.hardware,
                replicas=self._machine.replicas,
                micro_batch=plan.micro_batch,
                accumulation=plan.accumulation,
                image_bytes=phase_model.sample_bytes,
                decodes=phase_model.features is None,
                taken_bytes=taken,
                distant=self._job.dataset.is_distant,
                cores=self._machine.cores,
            )
            for phase_model, plan in zip(self._job.phase_models, self.plans, strict=True)
        ]


def training_requests(job: Job, index: int) -> TrainingRequests:
    cropping, labels = Cropping.of(job.schedule.phases[index].recipe), job.labels
    sizes, seed = job.dataset.shapes.sizes, job.recipe.run.seed
    return TrainingRequests(sample_order(job, index), cropping, sizes, labels.targets, seed, labels.inputs)


def sample_order(job: Job, index: int) -> SampleOrder:
    phase, labels, rows = job.schedule.phases[index], job.labels, job.epoch
    samples = labels.training[rows]
    return SampleOrder(
        samples,
        phase.recipe.train.batch_size,
        job.recipe.run.seed,
        first_step=job.schedule.starts[index],
        first_epoch=phase.epochs.start,
        frequencies=balanced_frequencies(labels.strata[samples], job.recipe.train.balance, labels.labelled[rows]),
    )
