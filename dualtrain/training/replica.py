"""One replica's part of a run: open the folder, set up the loop, run it, and conclude."""

from contextlib import ExitStack, closing
from typing import Any

from dualtrain.backends.protocol import Backend
from dualtrain.data.framing import Framing
from dualtrain.data.loader import Loader
from dualtrain.data.order import SampleOrder
from dualtrain.data.requests import TrainingRequests
from dualtrain.memory.heap import release_memory, settled_heap
from dualtrain.memory.host import host_budget_bytes, plan_loader
from dualtrain.memory.host_watch import HostWatch, resident_bytes
from dualtrain.reporting.console import warn
from dualtrain.reporting.metrics_log import MetricsLog
from dualtrain.reporting.progress import Display
from dualtrain.training.bookkeeping import Books
from dualtrain.training.checkpoints import CheckpointWriter, read_newest
from dualtrain.training.conclusion import conclude
from dualtrain.training.feed import Feed
from dualtrain.training.fitting import FittedStep
from dualtrain.training.folder import RunFolder
from dualtrain.training.job import Job
from dualtrain.training.loop import Loop
from dualtrain.training.machines import Machine, check_writer_is_ahead, meet, on_writer
from dualtrain.training.opening import Opening
from dualtrain.training.schedule import Schedule
from dualtrain.training.startup import initial_state
from dualtrain.training.state import State
from dualtrain.training.stopping import Limits
from dualtrain.units import parse_seconds


def run_replica(job: Job, deadline: float | None, backend: Backend) -> dict[str, Any]:
    """Returns the content of summary.json. Rank 0 alone touches the run folder."""
    job.workload.layout(backend.replicas).micro_batches(job.recipe.hardware.micro_batch)
    machine = meet(backend, job)
    with ExitStack() as resources:
        opening = Opening(job, resources)
        if finished := on_writer(backend, opening.open):
            return finished
        folder = opening.folder
        check_writer_is_ahead(backend, job)
        watch = HostWatch(machine.pids if machine.is_first_replica else [], host_budget_bytes(job.recipe.hardware))
        loop = _set_up(job, deadline, backend, machine, folder, watch, resources)
        with watch.watching(), settled_heap():
            reason = loop.run()
        return conclude(loop, reason, folder, watch)


def _set_up(
    job: Job,
    deadline: float | None,
    backend: Backend,
    machine: Machine,
    folder: RunFolder | None,
    watch: HostWatch,
    resources: ExitStack,
) -> Loop:
    recipe, framing = job.recipe, Framing.of(job.recipe)
    order = SampleOrder(job.labels.training, recipe.train.batch_size, recipe.run.seed)
    schedule = Schedule(recipe.train, order.steps_per_epoch)
    state = initial_state(backend, job, read_newest(folder.checkpoints) if folder else None)
    step = FittedStep(job.workload, state, backend, folder)
    release_memory()
    loading = plan_loader(
        recipe.hardware,
        replicas=machine.replicas,
        micro_batch=step.plan.micro_batch,
        accumulation=step.plan.accumulation,
        image_bytes=job.workload.canvas.image_bytes,
        taken_bytes=resident_bytes(machine.pids) + step.plan.state_bytes,  # A checkpoint is a copy on the host.
        distant=job.dataset.is_distant,
    )
    loader = Loader(
        job.dataset,
        framing,
        workers=loading.workers,
        prefetch=loading.prefetch,
        allocate=backend.staging,
        warn=warn,
        reads=loading.reads,
    )
    requests = TrainingRequests(order, framing, job.dataset.shapes.sizes, job.labels.targets, recipe.run.seed)
    feed = Feed(backend, resources.enter_context(closing(loader)), requests, schedule.total_steps)
    resources.callback(feed.close)

    checkpoints, log = _start_writing(folder, job, state, step, resources) if folder else (None, None)
    display = Display(schedule.total_steps, recipe.train.batch_size, visible=folder is not None)
    display.say(
        f"Training {recipe.model.name} on {backend.replicas} x {backend.description} in {backend.traits.precision}: "
        f"{len(job.labels.training)} samples ({len(job.labels.validation)} more to validate), "
        f"{schedule.total_steps} steps, {step.plan.describe()}."
        + (f" Resuming after step {state.progress.step}." if state.progress.step else "")
    )
    resources.enter_context(display.shown())
    books = Books(recipe, schedule, state.progress, len(job.labels.training), log, display, step.peak_bytes)
    limits = Limits(deadline, backend.interrupted, watch, lambda: checkpoints.save_seconds if checkpoints else 0)
    return Loop(job, backend, state, schedule, loader, feed, step, books, limits, checkpoints)


def _start_writing(
    folder: RunFolder, job: Job, state: State, step: FittedStep, resources: ExitStack
) -> tuple[CheckpointWriter, MetricsLog]:
    run = job.recipe.run
    checkpoints = CheckpointWriter(
        folder.checkpoints,
        run.keep_checkpoints,
        parse_seconds(run.checkpoint_every),
        step.plan.state_bytes,
        folder.publish,
    )
    checkpoints.check_space()
    folder.begin(job.recipe, job.card)
    step.record_plan()
    log = MetricsLog(folder.metrics_file)
    log.rewind(state.progress.step, state.progress.validated_step)
    resources.enter_context(checkpoints.open())
    return checkpoints, log
