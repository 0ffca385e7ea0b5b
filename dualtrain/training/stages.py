"""What is built anew for each phase: the step under its plan, the loader and the feed. All are planned at the start."""

from collections.abc import Callable
from dataclasses import asdict

from dualtrain.atomic import write_json
from dualtrain.backends.protocol import Backend
from dualtrain.data.framing import Framing
from dualtrain.data.loader import Loader
from dualtrain.data.order import SampleOrder, balanced_frequencies
from dualtrain.data.requests import TrainingRequests
from dualtrain.memory.heap import release_memory, release_settled, return_pages
from dualtrain.memory.host import LoaderPlan, plan_loader
from dualtrain.memory.host_watch import resident_bytes
from dualtrain.memory.plan import StagePlan, saved_stages
from dualtrain.memory.planner import budget_bytes, choose_stages, whole_plan
from dualtrain.reporting.console import warn
from dualtrain.training.feed import Feed
from dualtrain.training.fitting import FittedStep
from dualtrain.training.folder import RunFolder
from dualtrain.training.job import Job
from dualtrain.training.machines import Machine, agreed_target, on_writer
from dualtrain.training.state import State


class Stages:
    step: FittedStep
    loader: Loader
    feed: Feed

    def __init__(self, job: Job, state: State, backend: Backend, machine: Machine, folder: RunFolder | None) -> None:
        self._job, self._state, self._backend, self._machine, self._folder = job, state, backend, machine, folder
        self._target = agreed_target(backend)
        self.plans = list(map(StagePlan.from_json, on_writer(backend, lambda: list(map(asdict, self._first_plans())))))
        self.index: int | None = None
        self._loading: list[LoaderPlan] = []
        self._recorded, self._earlier_peak, self._sheds = False, 0, False

    @property
    def state_bytes(self) -> int:
        return max(plan.state_bytes for plan in self.plans)

    def enter(self, index: int) -> bool:
        """True if that is another phase than before."""
        if index == self.index:
            return False
        job, workload = self._job, self._job.workloads[index]
        if self.index is not None:
            self._earlier_peak = self.peak_bytes() or 0
            self.close()
            self.step.close()
            del self.step, self.loader, self.feed
            release_settled()
        self.step = FittedStep(
            workload, self._state, self._backend, self._target, self.plans[index], self._replanned(index)
        )
        release_memory()
        self._loading = self._loading or self._plan_loaders()
        loading, framing, labels = self._loading[index], Framing.of(workload.recipe), job.labels
        self.loader = Loader(
            job.dataset,
            framing,
            workers=loading.workers,
            prefetch=0 if self._sheds else loading.prefetch,
            allocate=self._backend.staging,
            warn=warn,
            reads=loading.reads,
        )
        order, seed = sample_order(job, index), job.recipe.run.seed
        order.batch(max(self._state.progress.step, job.schedule.starts[index]))
        return_pages()  # Shuffling takes several times the order's own size.
        requests = TrainingRequests(order, framing, job.dataset.shapes.sizes, labels.targets, seed, labels.inputs)
        self.feed, self.index = Feed(self._backend, self.loader, requests, job.schedule.starts[index + 1]), index
        return True

    def shed_prefetch(self) -> None:
        self.loader.prefetch, self._sheds = 0, True

    def peak_bytes(self) -> int | None:
        return max(self._earlier_peak, self.step.peak_bytes() or 0) or None

    def record_plan(self) -> None:
        self._recorded = True
        if self._folder is not None:
            write_json(self._folder.plan_file, whole_plan(self._job.workloads, self._target, self.plans).to_json())

    def close(self) -> None:
        if self.index is not None:
            self.feed.close()
            self.loader.close()
        self.index = None

    def _replanned(self, index: int) -> Callable[[StagePlan], None]:
        def keep(plan: StagePlan) -> None:
            self.plans[index] = plan
            if self._recorded:
                self.record_plan()

        return keep

    def _first_plans(self) -> list[StagePlan]:
        folder, hardware, saved = self._folder, self._job.recipe.hardware, None
        if folder is not None and self._state.progress.step > 0 and folder.plan_file.exists():
            saved = saved_stages(folder.plan_file, self._target, budget_bytes(hardware, self._target), hardware)
        fits = saved is not None and len(saved) == len(self._job.workloads)
        return saved if saved and fits else choose_stages(self._job.workloads, self._target)

    def _plan_loaders(self) -> list[LoaderPlan]:
        taken = resident_bytes(self._machine.pids) + self.state_bytes  # A checkpoint is a copy on the host.
        return [
            plan_loader(
                self._job.recipe.hardware,
                replicas=self._machine.replicas,
                micro_batch=plan.micro_batch,
                accumulation=plan.accumulation,
                image_bytes=workload.canvas.image_bytes,
                taken_bytes=taken,
                distant=self._job.dataset.is_distant,
            )
            for workload, plan in zip(self._job.workloads, self.plans, strict=True)
        ]


def sample_order(job: Job, index: int) -> SampleOrder:
    phase, labels = job.schedule.phases[index], job.labels
    return SampleOrder(
        labels.training,
        phase.recipe.train.batch_size,
        job.recipe.run.seed,
        first_step=job.schedule.starts[index],
        first_epoch=phase.epochs.start,
        frequencies=balanced_frequencies(labels.strata[labels.training], job.recipe.train.balance),
    )
