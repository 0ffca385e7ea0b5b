"""What the host does with the steps' reports: count faults, log, and time."""

import math
import time
from collections.abc import Callable

from dualtrain.errors import RunError
from dualtrain.recipe.schema import Recipe
from dualtrain.reporting.console import warn
from dualtrain.reporting.metrics_log import MetricsLog, nulled
from dualtrain.reporting.progress import Display
from dualtrain.training.schedule import Schedule
from dualtrain.training.state import Progress
from dualtrain.training.step import Outcome, Report
from dualtrain.training.stopping import Vote

MAX_DROPPED_IN_A_ROW = 10
_UNTIMED_STEPS = 2  # They compile, tune kernels and fill the pipeline.


def check_unreadable(count: int, samples: int, share: float) -> None:
    if count > math.ceil(round(share * samples, 6)) or count == samples:
        raise RunError(
            f"{count} of {samples} samples are unreadable, more than data.max_unreadable ({share:g}) allows. "
            "Restore the shards or raise that key, then run the same command again."
        )


class Books:
    """Every replica keeps the same books; only the one with a log writes."""

    def __init__(
        self,
        recipe: Recipe,
        schedule: Schedule,
        progress: Progress,
        samples: int,
        log: MetricsLog | None,
        display: Display,
        memory_bytes: Callable[[], int | None],
    ) -> None:
        self._recipe, self._schedule, self._progress, self._samples = recipe, schedule, progress, samples
        self._log, self._display, self._memory_bytes = log, display, memory_bytes
        self._unread: list[Report] = []
        self._first_step = progress.step
        self._clock = time.perf_counter()

    def enter(self, report: Report, *, reads_are_free: bool) -> list[Vote] | None:
        """The votes of all steps since the last read, or None if the device is not to be read yet."""
        self._unread.append(report)
        step, run = self._progress.step, self._recipe.run
        logs = step == 1 or step % run.log_every == 0 or self._schedule.ends_epoch(step)
        if not (reads_are_free or logs or step == run.stop_at_step or step == self._first_step + 1):
            return None
        outcomes, self._unread = [unread.read() for unread in self._unread], []
        for number, outcome in enumerate(outcomes, step - len(outcomes) + 1):
            self._count(outcome, number)
        self._time(len(outcomes))
        self._display.update(step, outcomes[-1].loss, self._progress.images_per_second, self._memory_bytes())
        if logs:
            self._log_steps(outcomes[-1])
        if self._schedule.ends_epoch(step):
            self._progress.unreadable_in_epoch = 0
        return [vote for outcome in outcomes for vote in outcome.votes]

    def enter_validation(self, metrics: dict[str, float]) -> bool:
        """True if these are the best metrics so far."""
        progress = self._progress
        progress.metrics, progress.validated_step = nulled(metrics), progress.step
        self._append("validation", metrics)
        figures = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        self._display.say(f"Epoch {progress.step // self._schedule.steps_per_epoch}: validation {figures}")
        if math.isfinite(metrics["loss"]) and metrics["accuracy"] > progress.best_accuracy:
            progress.best_accuracy, progress.best_step = metrics["accuracy"], progress.step
        return progress.best_step == progress.step

    def resume_timing(self) -> None:
        """Leave the time since the last step out of the training speed."""
        self._clock = time.perf_counter()

    def _count(self, outcome: Outcome, step: int) -> None:
        progress = self._progress
        progress.unreadable_reads += outcome.unreadable
        progress.unreadable_in_epoch += outcome.unreadable
        check_unreadable(progress.unreadable_in_epoch, self._samples, self._recipe.data.max_unreadable)
        if outcome.applied:
            progress.unlogged_loss += outcome.loss
            progress.unlogged_steps += 1
            progress.dropped_in_a_row = 0
            return
        progress.dropped_steps += 1
        progress.dropped_in_a_row += 1
        if self._log is not None and progress.dropped_in_a_row == 1:
            warn(f"Step {step} was not finite and was dropped.")
        if progress.dropped_in_a_row >= min(MAX_DROPPED_IN_A_ROW, self._schedule.total_steps):
            raise RunError(
                f"{progress.dropped_in_a_row} steps in a row, up to step {step}, were not finite. None of them was "
                "applied, and the checkpoints from before them are kept. The same command would repeat this: add "
                "hardware.precision=fp32 or bf16, or start a new run with a lower train.lr, a longer warm-up or "
                "train.clip_grad."
            )

    def _time(self, steps: int) -> None:
        now = time.perf_counter()
        if self._progress.step - steps >= self._first_step + _UNTIMED_STEPS:
            self._progress.timed_images += steps * self._recipe.train.batch_size
            self._progress.timed_seconds += now - self._clock
        self._clock = now

    def _log_steps(self, last: Outcome) -> None:
        progress = self._progress
        loss = progress.unlogged_loss / progress.unlogged_steps if progress.unlogged_steps else math.nan
        progress.unlogged_loss, progress.unlogged_steps = 0.0, 0
        rate = self._schedule.learning_rate(progress.step - 1)
        self._append(
            "train",
            {"loss": loss, "lr": rate, "grad_norm": last.grad_norm, "dropped_steps": progress.dropped_steps},
        )

    def _append(self, kind: str, values: dict[str, float]) -> None:
        if self._log is not None:
            step = self._progress.step
            self._log.append({"step": step, "kind": kind, "epoch": step / self._schedule.steps_per_epoch, **values})
