"""What the host does with the steps' results: count faults, log, and time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dualtrain.errors import RunError
from dualtrain.planning.plan import PhasePlan
from dualtrain.recipe.schema import Recipe, Train
from dualtrain.reporting.display import Display
from dualtrain.runs.metrics_log import MetricsLog, nulled
from dualtrain.training.divergence import Divergence
from dualtrain.training.schedule import Schedule
from dualtrain.training.state import Progress
from dualtrain.training.step import Outcome, StepResult
from dualtrain.units import format_metrics, format_seconds

_UNTIMED_STEPS = 2  # They compile, tune kernels and fill the pipeline.


def check_unreadable(count: int, samples: int, share: float) -> None:
    if count > math.ceil(round(share * samples, 6)) or count == samples:
        raise RunError(
            f"{count} of {samples} samples are unreadable, more than data.max_unreadable ({share:g}) allows. "
            "Restore the shards or raise that key, then run the same command again."
        )


class Monitor:
    """Every replica keeps the same counts; only the one with a log writes."""

    def __init__(
        self,
        recipe: Recipe,
        schedule: Schedule,
        progress: Progress,
        log: MetricsLog | None,
        display: Display,
        memory_bytes: Callable[[], int | None],
        energy_joules: Callable[[], float | None],
        divergence: Divergence,
        later_runs: int = 0,
    ) -> None:
        """`later_runs` are like this one and follow it, as folds do."""
        self._later_runs = later_runs
        self._recipe, self._schedule, self._samples = recipe, schedule, schedule.samples
        self._progress, self._log, self._display, self._divergence = progress, log, display, divergence
        self._memory_bytes, self._energy_joules, self._meter = memory_bytes, energy_joules, energy_joules()
        self._unread: list[StepResult] = []
        self._first_step, self._waited = progress.step, 0.0
        self._timed_before = progress.timed_images, progress.timed_seconds
        self._clock = time.perf_counter()

    def log_step(self, result: StepResult, waited: float, *, reads_are_free: bool) -> list[float] | None:
        """The stop flags of all steps since the last read, or None if the device is not to be read yet."""
        self._unread.append(result)
        self._waited += waited
        step, run = self._progress.step, self._recipe.run
        logs = step == 1 or step % run.log_every == 0 or self._schedule.ends_epoch(step)
        decides = step in (run.stop_at_step, self._first_step + 1, self._schedule.decay_start)
        if not (reads_are_free or logs or decides):
            return None
        outcomes, self._unread = [unread.read() for unread in self._unread], []
        for number, outcome in enumerate(outcomes, step - len(outcomes) + 1):
            self._count(outcome, number)
        self._time(len(outcomes))
        self._show(outcomes[-1].loss)
        if logs:
            self._log_steps(outcomes[-1])
        if self._schedule.ends_epoch(step):
            self._progress.unreadable_in_epoch = 0
        return [sum(counts) for counts in zip(*(outcome.flags for outcome in outcomes), strict=True)]

    def log_phase(self, plan: PhasePlan) -> None:
        progress, schedule = self._progress, self._schedule
        self._first_step, self._timed_before = progress.step, (progress.timed_images, progress.timed_seconds)
        height, width = self._phase_train(progress.step + 1).image_size
        title = schedule.phases[schedule.phase_at(progress.step)].title
        self._display.say(f"{title}: {height}x{width} px, {plan.describe()}.")

    def log_validation(self, metrics: dict[str, float]) -> None:
        progress = self._progress
        progress.metrics, progress.validated_step = nulled(metrics), progress.step
        self._append("validation", metrics)
        self._display.say(f"Epoch {self._schedule.epochs(progress.step)}: validation {format_metrics(metrics)}")

    @contextmanager
    def timing(self, purpose: str) -> Iterator[None]:
        """Time that is no part of the training speed."""
        started = time.perf_counter()
        self._read_meter()
        yield
        self._clock = time.perf_counter()
        self._progress.spend(purpose, self._clock - started)

    def _read_meter(self) -> None:
        before, self._meter = self._meter, self._energy_joules()
        if before is not None and self._meter is not None:
            self._progress.energy_joules = (self._progress.energy_joules or 0) + self._meter - before

    def _phase_train(self, step: int) -> Train:
        """Of the step with this number, from 1."""
        return self._schedule.phases[self._schedule.phase_at(step - 1)].recipe.train

    def _show(self, loss: float) -> None:
        """The time left assumes this phase's speed for all that remain."""
        progress, schedule, (images, seconds) = self._progress, self._schedule, self._timed_before
        epochs, done = self._recipe.train.epochs, schedule.epochs(progress.step)
        facts = [
            f"epoch {math.ceil(done)}/{epochs}",
            f"loss {loss:.3f}",
            f"lr {schedule.pace(progress.step - 1).lr:.2g}",
        ]
        if progress.timed_seconds > seconds:
            speed = (progress.timed_images - images) / (progress.timed_seconds - seconds)
            validation = progress.seconds.get("validation", 0) / max(
                1, math.floor(schedule.epochs(progress.validated_step))
            )
            epoch_seconds = self._samples / speed + validation
            facts += [f"{speed:.1f} img/s", f"{format_seconds(float(epochs - done) * epoch_seconds)} left"]
            if self._later_runs:
                facts.append(
                    f"{format_seconds(float(epochs * (1 + self._later_runs) - done) * epoch_seconds)} for all folds"
                )
        self._display.update(progress.step, facts, self._memory_bytes())

    def _count(self, outcome: Outcome, step: int) -> None:
        progress = self._progress
        progress.unreadable_reads += outcome.unreadable
        progress.unreadable_in_epoch += outcome.unreadable
        check_unreadable(progress.unreadable_in_epoch, self._samples, self._recipe.data.max_unreadable)
        if outcome.applied:
            progress.unlogged_loss += outcome.loss
            progress.unlogged_steps += 1
            if progress.largest_grad_norm is not None:
                progress.largest_grad_norm = max(progress.largest_grad_norm, outcome.grad_norm)
        self._divergence.count(outcome, step)

    def _time(self, steps: int) -> None:
        now, progress = time.perf_counter(), self._progress
        if progress.step - steps >= self._first_step + _UNTIMED_STEPS:
            progress.timed_images += steps * self._phase_train(progress.step).batch_size
            progress.timed_seconds += now - self._clock
            progress.spend("waiting for data", self._waited)
            progress.spend("training", now - self._clock - self._waited)
        else:
            progress.spend("first steps", now - self._clock)
        self._clock, self._waited = now, 0.0

    def _log_steps(self, last: Outcome) -> None:
        progress = self._progress
        loss = progress.unlogged_loss / progress.unlogged_steps if progress.unlogged_steps else math.nan
        progress.unlogged_loss, progress.unlogged_steps = 0.0, 0
        rate = self._schedule.pace(progress.step - 1).lr
        self._append(
            "train",
            {"loss": loss, "lr": rate, "grad_norm": last.grad_norm, "dropped_steps": progress.dropped_steps},
        )

    def _append(self, kind: str, values: dict[str, float]) -> None:
        if self._log is not None:
            step = self._progress.step
            self._log.append({"step": step, "kind": kind, "epoch": float(self._schedule.epochs(step)), **values})
