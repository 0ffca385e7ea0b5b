"""The training loop, as every replica of every backend runs it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend
from dualtrain.console import warn
from dualtrain.evaluation.scoring import Scores, score
from dualtrain.host.heap import release_memory
from dualtrain.runs.checkpoints import CheckpointWriter
from dualtrain.training.job import Job
from dualtrain.training.monitor import Books
from dualtrain.training.phases import Stages
from dualtrain.training.state import State
from dualtrain.training.stopping import Limits, Vote, cast
from dualtrain.training.validation import Validation, validate


@dataclass
class Loop:
    job: Job
    backend: Backend
    state: State
    stages: Stages
    books: Books
    limits: Limits
    checkpoints: CheckpointWriter | None
    """On the one replica that writes."""
    after_step: Callable[[], None] = lambda: None
    validation: Validation | None = None
    """The last."""

    def run(self) -> str | None:
        """Returns why the run stopped early, or None if it finished."""
        progress, schedule = self.state.progress, self.job.schedule
        self._hear(self._poll())  # Set-up may have used the time up, and a first step may compile for minutes.
        while True:
            if (
                len(self.job.labels.validation)
                and schedule.ends_epoch(progress.step)
                and progress.validated_step < progress.step
            ):
                if not self.validate():
                    return self._stop(self.limits.reason)
                self._enter_validation()
            if self.books.finished:
                self._save()
                return None
            if self.limits.reason or progress.step >= (self.job.recipe.run.stop_at_step or float("inf")):
                return self._stop(self.limits.reason or "stop_at_step")
            self._enter_phase(schedule.phase_at(progress.step))
            self._train_until_read()
            # Checkpoints from within a streak of dropped steps would push out those from before it.
            if self.checkpoints is not None and self.checkpoints.due() and not progress.dropped_in_a_row:
                self._save()

    def validate(self) -> bool:
        """False if the run is to stop instead."""
        if self.limits.reason:
            return False
        self._enter_phase(self.job.schedule.phase_at(self.state.progress.step - 1))
        average = self.state.average
        with self.books.timing("validation"), average.applied(self.backend) if average else nullcontext():
            self.validation = None  # So that the host never holds two galleries.
            self.validation = validate(self.job, self._score)
            release_memory()
        return self.validation is not None

    def _score(self, samples: np.ndarray) -> Scores | None:
        step, job = self.stages.step, self.job
        forward = partial(step.network.eval(), features=job.recipe.task.kind == "retrieval")
        arguments = (self.stages.loader, samples, job.labels.inputs, self.limits.ballot, self._hear)
        return step.within_memory(partial(score, forward, self.backend, *arguments))

    def _enter_validation(self) -> None:
        assert self.validation is not None
        if self.books.enter_validation(self.validation.metrics) and not self.books.finished:
            self._save()

    def _enter_phase(self, index: int) -> None:
        if index != self.stages.index:
            with self.books.timing("set-up"):
                self.stages.enter(index)
            self.books.enter_phase(self.stages.step.plan)

    def _poll(self) -> list[Vote]:
        return cast([sum(votes) for votes in zip(*gather_json(self.backend, self.limits.ballot()), strict=True)])

    def _train_until_read(self) -> None:
        """One step where reading the device is free, otherwise all steps up to the next logged one."""
        votes, feed = None, self.stages.feed
        while votes is None:
            step = self.state.progress.step
            report = self.stages.step(partial(feed.step, step), self.job.schedule.pace(step), self.limits.ballot)
            votes = self.books.enter(report, feed.take_waited(), reads_are_free=not self.backend.traits.lazy)
            self.after_step()
        self._hear(votes)

    def _hear(self, votes: list[Vote]) -> bool:
        if self.limits.hear(votes):
            if self.checkpoints is not None:
                warn("Host RAM is nearly full: loading less far ahead.")
            self.stages.shed_prefetch()
            release_memory()
        return self.limits.reason is not None

    def _stop(self, reason: str | None) -> str | None:
        self._save()
        return reason

    def _save(self) -> None:
        if self.checkpoints is not None:
            with self.books.timing("checkpoints"):
                self.checkpoints.wait()  # So that the host never holds two copies.
                self.checkpoints.save(self.state.snapshot())
