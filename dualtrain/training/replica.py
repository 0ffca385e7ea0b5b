"""One replica's part of a run: claim the folder, set up the loop, run it, and write the results."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dualtrain.atomic import write_json
from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend
from dualtrain.data.framing import Framing
from dualtrain.data.loader import Loader
from dualtrain.data.order import SampleOrder
from dualtrain.data.requests import TrainingRequests
from dualtrain.errors import UserError
from dualtrain.memory import host
from dualtrain.reporting.console import say, warn
from dualtrain.reporting.metrics_log import MetricsLog
from dualtrain.reporting.predictions import write_predictions
from dualtrain.reporting.progress import Display
from dualtrain.training.bookkeeping import Books
from dualtrain.training.checkpoints import CheckpointWriter, checksum, read_newest, save_tensors
from dualtrain.training.feed import Feed
from dualtrain.training.fitting import FittedStep
from dualtrain.training.folder import RunFolder
from dualtrain.training.job import Job
from dualtrain.training.loop import Loop
from dualtrain.training.schedule import Schedule
from dualtrain.training.startup import Machine, initial_state, meet
from dualtrain.training.state import State
from dualtrain.training.stopping import Limits
from dualtrain.units import parse_seconds


def run_replica(job: Job, deadline: float | None, backend: Backend) -> dict[str, Any]:
    """Returns the content of summary.json. Rank 0 alone touches the run folder."""
    job.workload.layout(backend.replicas).micro_batches(job.recipe.hardware.micro_batch)
    machine = meet(backend, job)
    folder = RunFolder(job.recipe.run.dir) if backend.rank == 0 else None
    with ExitStack() as resources:
        finished = gather_json(backend, folder and _open(folder, job, resources))[0]
        if finished:
            return finished
        watch = host.HostWatch(
            machine.pids if machine.is_first_replica else [], host.host_budget_bytes(job.recipe.hardware)
        )
        loop = _set_up(job, deadline, backend, machine, folder, watch, resources)
        with watch.watching(), host.settled_heap():
            reason = loop.run()
        return _conclude(loop, reason, folder, watch)


def _open(folder: RunFolder, job: Job, resources: ExitStack) -> dict[str, Any] | None:
    """Claim the folder and carry an earlier one into it. Returns the summary if the run is finished."""
    folder.check_continues(job.recipe, job.card)
    if not folder.finished_summary():
        earlier = _earlier_folder(job, folder)
        resources.enter_context(folder.claimed())
        folder.check_continues(job.recipe, job.card)  # Again, now that nobody else can change it.
        if earlier is not None:
            folder.begin(job.recipe, job.card)
            folder.adopt(earlier)
    if summary := folder.finished_summary():
        say(f"{folder.path} is already finished, at step {summary['step']}. Nothing to do.")
    return summary


def _earlier_folder(job: Job, folder: RunFolder) -> RunFolder | None:
    if job.recipe.run.resume_from is None:
        return None
    earlier = RunFolder(job.recipe.run.resume_from)
    if not earlier.is_run():
        if folder.is_run():
            return None  # Carried over before; the mount need not be there any more.
        raise UserError(f"run.resume_from: {earlier.path} is not a run folder. Name the one that holds run.json.")
    earlier.check_continues(job.recipe, job.card)
    return earlier


def _set_up(
    job: Job,
    deadline: float | None,
    backend: Backend,
    machine: Machine,
    folder: RunFolder | None,
    watch: host.HostWatch,
    resources: ExitStack,
) -> Loop:
    recipe, framing = job.recipe, Framing.of(job.recipe)
    order = SampleOrder(job.labels.training, recipe.train.batch_size, recipe.run.seed)
    schedule = Schedule(recipe.train, order.steps_per_epoch)
    state = initial_state(backend, job, read_newest(folder.checkpoints) if folder else None)
    step = FittedStep(job.workload, state, backend, folder)
    host.release_memory()
    loading = host.plan_loader(
        recipe.hardware,
        replicas=machine.replicas,
        micro_batch=step.plan.micro_batch,
        accumulation=step.plan.accumulation,
        image_bytes=job.workload.canvas.image_bytes,
        taken_bytes=host.resident_bytes(machine.pids),
    )
    loader = Loader(
        job.shards,
        framing,
        workers=loading.workers,
        prefetch=loading.prefetch,
        allocate=backend.staging,
        warn=warn,
    )
    requests = TrainingRequests(order, framing, job.shards.shapes.sizes, job.labels.targets, recipe.run.seed)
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
        folder.checkpoints, run.keep_checkpoints, parse_seconds(run.checkpoint_every), step.plan.state_bytes
    )
    checkpoints.check_space()
    folder.begin(job.recipe, job.card)
    step.record_plan()
    log = MetricsLog(folder.metrics_file)
    log.rewind(state.progress.step, state.progress.validated_step)
    resources.enter_context(checkpoints.open())
    return checkpoints, log


def _conclude(loop: Loop, reason: str | None, folder: RunFolder | None, watch: host.HostWatch) -> dict[str, Any]:
    job, progress, weights = loop.job, loop.state.progress, loop.state.weights()
    watch.sample()
    mine = [checksum(weights), loop.step.peak_bytes() or 0, watch.peak_bytes]
    checksums, device_peaks, host_peaks = zip(*gather_json(loop.backend, mine), strict=True)
    summary = {
        "status": "stopped" if reason else "finished",
        "stop_reason": reason,
        "step": progress.step,
        "total_steps": loop.schedule.total_steps,
        "metrics": progress.metrics,
        "best_step": progress.best_step,
        "dropped_steps": progress.dropped_steps,
        "unreadable_reads": progress.unreadable_reads,
        "images_per_second": progress.images_per_second,
        "peak_device_bytes": max(device_peaks) or None,
        "peak_host_bytes": max(host_peaks),
        "replica_checksums": list(checksums),
    }
    if folder is None or loop.checkpoints is None:
        return summary
    if len(set(checksums)) > 1:
        warn("The replicas ended with different weights; those of rank 0 are saved.")
    loop.checkpoints.wait()
    if reason is None:
        save_tensors(folder.weights_file, weights, {"format": "pt"})
        _write_validation(folder.predictions_file, loop)
    write_json(folder.summary_file, summary)  # Last, so that `finished` vouches for the other files.
    if reason is None:
        say(f"Finished {job.recipe.run.dir} at step {progress.step}.")
    else:
        say(f"Stopped at step {progress.step} ({reason}), with a checkpoint. To go on, run train again.")
    return summary


def _write_validation(path: Path, loop: Loop) -> None:
    labels = loop.job.labels
    if loop.scores is not None:
        ids = loop.job.shards.ids.take(labels.validation).to_pylist()
        write_predictions(path, ids, labels.classes, loop.scores.probabilities(labels.class_counts))
