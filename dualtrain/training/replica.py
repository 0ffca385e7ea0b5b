"""One replica's part of a run: open the folder, set up the loop, run it, and conclude."""

import time
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.console import say, warn
from dualtrain.reporting.advice import remedy_for_overflow
from dualtrain.reporting.display import Display
from dualtrain.reporting.trackers import Trackers
from dualtrain.runs.checkpoints import CheckpointWriter
from dualtrain.runs.claiming import Claim
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.lineage_file import short_lineage
from dualtrain.runs.metrics_log import MetricsLog
from dualtrain.runs.repairing import state_to_go_on_from
from dualtrain.runs.truth import validated_cases
from dualtrain.system.heap import settled_heap
from dualtrain.system.host_budget import host_budget_bytes
from dualtrain.system.host_watch import HostWatch
from dualtrain.training.divergence import Divergence
from dualtrain.training.early_stopping import EarlyStopping
from dualtrain.training.job import Job
from dualtrain.training.loop import Loop
from dualtrain.training.machines import Machine, check_writer_is_ahead, meet
from dualtrain.training.monitor import Monitor
from dualtrain.training.phases import Phases
from dualtrain.training.profiling import profiled
from dualtrain.training.results import conclude, settle
from dualtrain.training.startup import initial_state
from dualtrain.training.state import State
from dualtrain.training.stopping import StopFlags
from dualtrain.training.validation import Validator
from dualtrain.units import parse_seconds


def run_replica(job: Job, deadline: float | None, backend: Backend, runs: int = 1) -> dict[str, Any]:
    """Train as one replica, and return the content of summary.json. Rank 0 alone touches the run folder.

    `runs` counts this one and those like it that follow, as folds do.
    """
    for phase_model in job.phase_models:
        phase_model.layout(backend.replicas).micro_batches(job.recipe.hardware.micro_batch)
    machine = meet(backend, job.recipe, job.card)
    with ExitStack() as resources:
        claim = Claim(job.intent, resources)
        if finished := on_writer(backend, lambda: claim.take(job.dataset.ids.take(job.labels.validation).to_pylist())):
            return finished
        folder = claim.folder
        check_writer_is_ahead(backend, job.intent)
        if folder:
            say(job.labels.summary())
        watch = HostWatch(machine.pids if machine.is_first_replica else [], host_budget_bytes(job.recipe.hardware))
        loop, trackers = _set_up(job, deadline, runs, backend, machine, folder, watch, resources)
        with watch.watching(), settled_heap():
            reason = loop.run() or settle(loop, job.recipe.train.final_weights, folder)
        summary = conclude(job, loop, reason, folder, watch)
        if trackers and folder:
            trackers.close(summary)
            if folder.trackers_file.exists():
                folder.publish()
        return summary


def _set_up(
    job: Job,
    deadline: float | None,
    runs: int,
    backend: Backend,
    machine: Machine,
    folder: RunFolder | None,
    watch: HostWatch,
    resources: ExitStack,
) -> tuple[Loop, Trackers | None]:
    recipe, schedule, started = job.recipe, job.schedule, time.perf_counter()
    state = initial_state(backend, job.phase_models, state_to_go_on_from(folder) if folder else None)
    progress = state.progress
    phases = resources.enter_context(closing(Phases(job, state, backend, machine, folder)))
    resources.enter_context(phases.naming_shortages())
    phases.try_speedups(deadline, runs)
    phases.stay_below(job.shortages)
    validates = len(job.labels.validation) and progress.validated_step < progress.step
    phases.enter(schedule.phase_at(progress.step - bool(validates and schedule.ends_epoch(progress.step))))
    checkpoints, log, trackers = _start_writing(folder, job, state, phases, resources) if folder else (None,) * 3
    display = Display(schedule.total_steps, visible=folder is not None)
    display.say(
        f"Training {recipe.model.name} on {backend.replicas} x {backend.description} in {backend.traits.precision}: "
        f"{len(job.labels.training)} samples ({len(job.labels.validation)} more to validate), "
        f"{schedule.total_steps} steps, {phases.step.plan.describe()}."
        + (f" Resuming after step {progress.step}." if progress.step else "")
    )
    resources.enter_context(display.shown())
    progress.spend("set-up", time.perf_counter() - started)
    speak = warn if folder else lambda _: None
    cases = validated_cases(recipe, job.dataset, job.labels)
    validator = Validator(recipe.task, job.labels, cases, recipe.data.max_unreadable)
    remedy = remedy_for_overflow(backend.traits.precision, recipe.hardware.precision)
    never_trained = set(job.phase_models[-1].stateless)
    trained = {name for name, _ in state.model.named_parameters()} - never_trained
    divergence = Divergence(progress, schedule.total_steps, trained, remedy, speak)
    loop = Loop(
        backend,
        state,
        schedule,
        phases,
        validator,
        Monitor(
            recipe, schedule, progress, log, display, phases.peak_bytes, backend.energy_joules, divergence, runs - 1
        ),
        EarlyStopping(recipe.train, validator, schedule, state, speak),
        divergence,
        StopFlags(deadline, backend.interrupted, watch, lambda: checkpoints.save_seconds if checkpoints else 0),
        recipe.run.stop_at_step,
        checkpoints,
    )
    if recipe.hardware.profile and folder:
        loop.after_step = resources.enter_context(profiled(folder.path, display.say))
    return loop, trackers


def _start_writing(
    folder: RunFolder, job: Job, state: State, phases: Phases, resources: ExitStack
) -> tuple[CheckpointWriter, MetricsLog, Trackers]:
    run, run_id = job.recipe.run, (folder.is_run() and folder.run_id()) or job.intent.digest
    checkpoints = CheckpointWriter(
        folder.checkpoints,
        run.keep_checkpoints,
        parse_seconds(run.checkpoint_every),
        phases.state_bytes,
        folder.publish,
        run_id,
        cache(partial(short_lineage, folder)),  # The lineage is written below, and then stays as it is.
    )
    checkpoints.check_space()
    job.intent.begin(folder, run_id)
    phases.record_plan()
    log = MetricsLog(folder.metrics_file)
    rows = log.rewind(state.progress.step, state.progress.validated_step)
    trackers = Trackers(job.recipe, folder.trackers_file, rows, validates=len(job.labels.validation) > 0)
    log.listeners = [resources.enter_context(closing(trackers)).log]
    resources.enter_context(checkpoints.open())
    return checkpoints, log, trackers
