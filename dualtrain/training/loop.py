"""The training loop, as every replica of every backend runs it."""

from dataclasses import dataclass
from functools import partial

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend
from dualtrain.data.loader import Loader
from dualtrain.memory.heap import release_memory
from dualtrain.reporting.console import warn
from dualtrain.training.bookkeeping import Books, check_unreadable
from dualtrain.training.checkpoints import CheckpointWriter
from dualtrain.training.feed import Feed
from dualtrain.training.fitting import FittedStep
from dualtrain.training.job import Job
from dualtrain.training.schedule import Schedule
from dualtrain.training.scoring import Scores, score
from dualtrain.training.state import State
from dualtrain.training.stopping import Limits, Vote, cast


@dataclass
class Loop:
    job: Job
    backend: Backend
    state: State
    schedule: Schedule
    loader: Loader
    feed: Feed
    step: FittedStep
    books: Books
    limits: Limits
    checkpoints: CheckpointWriter | None
    """On the one replica that writes."""
    scores: Scores | None = None
    """Of the last validation."""

    def run(self) -> str | None:
        """Returns why the run stopped early, or None if it finished."""
        progress = self.state.progress
        self._hear(self._poll())  # Set-up may have used the time up, and a first step may compile for minutes.
        while True:
            if self._validation_due():
                if self.limits.reason or not self._validate():
                    return self._stop(self.limits.reason)
                self.books.resume_timing()
            if progress.step == self.schedule.total_steps:
                self._save()
                return None
            if self.limits.reason or progress.step >= (self.job.recipe.run.stop_at_step or float("inf")):
                return self._stop(self.limits.reason or "stop_at_step")
            self._train_until_read()
            # Checkpoints from within a streak of dropped steps would push out those from before it.
            if self.checkpoints is not None and self.checkpoints.due() and not progress.dropped_in_a_row:
                self._save()

    def _poll(self) -> list[Vote]:
        return cast([sum(votes) for votes in zip(*gather_json(self.backend, self.limits.ballot()), strict=True)])

    def _train_until_read(self) -> None:
        """One step where reading the device is free, otherwise all steps up to the next logged one."""
        votes = None
        while votes is None:
            step = self.state.progress.step
            report = self.step(partial(self.feed.step, step), self.schedule.learning_rate(step), self.limits.ballot)
            votes = self.books.enter(report, reads_are_free=not self.backend.traits.lazy)
        self._hear(votes)

    def _validation_due(self) -> bool:
        step = self.state.progress.step
        # The last one is also due after a resume, since its scores become the predictions.
        outstanding = self.state.progress.validated_step < step or step == self.schedule.total_steps
        return len(self.job.labels.validation) > 0 and self.schedule.ends_epoch(step) and outstanding

    def _validate(self) -> bool:
        samples, progress = self.job.labels.validation, self.state.progress
        self.scores = self.step.within_memory(
            partial(score, self.step.network, self.backend, self.loader, samples, self.limits.ballot, self._hear)
        )
        if self.scores is None:
            return False
        check_unreadable(int((~self.scores.readable).sum()), len(samples), self.job.recipe.data.max_unreadable)
        if progress.validated_step < progress.step:
            is_best = self.books.enter_validation(self.scores.metrics(self.job.labels.targets[samples]))
            if is_best and progress.step < self.schedule.total_steps:
                self._save()
        release_memory()
        return True

    def _hear(self, votes: list[Vote]) -> bool:
        if self.limits.hear(votes):
            if self.checkpoints is not None:
                warn("Host RAM is nearly full: loading less far ahead.")
            self.loader.prefetch = 0
            release_memory()
        return self.limits.reason is not None

    def _stop(self, reason: str | None) -> str | None:
        self._save()
        return reason

    def _save(self) -> None:
        if self.checkpoints is not None:
            self.checkpoints.wait()  # So that the host never holds two copies.
            self.checkpoints.save(self.state.snapshot())
