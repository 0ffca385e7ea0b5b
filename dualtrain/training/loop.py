"""The training loop, as every replica of every backend runs it."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend
from dualtrain.console import warn
from dualtrain.evaluation.scoring import Scores
from dualtrain.models.heads import carried_width
from dualtrain.runs.checkpoints import CheckpointWriter
from dualtrain.system.heap import release_memory
from dualtrain.training.divergence import Divergence
from dualtrain.training.early_stopping import EarlyStopping
from dualtrain.training.monitor import Monitor
from dualtrain.training.phases import Phases
from dualtrain.training.schedule import Schedule
from dualtrain.training.state import State
from dualtrain.training.step import StepResult
from dualtrain.training.stopping import StopFlags
from dualtrain.training.validation import ValidationResult, Validator


@dataclass
class Loop:
    backend: Backend
    state: State
    schedule: Schedule
    phases: Phases
    validator: Validator
    monitor: Monitor
    early_stopping: EarlyStopping
    divergence: Divergence
    flags: StopFlags
    stop_at_step: int | None
    checkpoints: CheckpointWriter | None
    """On the one replica that writes."""
    after_step: Callable[[], None] = lambda: None
    validation: ValidationResult | None = None
    """The last."""

    def run(self) -> str | None:
        """Train, and return why the run stopped early, or None if it finished."""
        progress, phases = self.state.progress, self.phases
        self._check_flags()  # Set-up may have used the time up, and a first step may compile for minutes.
        if self._validate_if_due():  # A run may have been stopped between an epoch and its validation.
            self._save()
        while not (self._is_finished() or self._stop_reason()):
            step = progress.step
            if not self._enter_phase(self.schedule.phase_at(step)):
                break
            result = phases.step(partial(phases.prefetcher.step, step), self.schedule.pace(step), self.flags.own)
            if not self._log(result):
                continue  # A lazy device is read only now and then, and nothing is decided in between.
            is_best = self._validate_if_due()
            if is_best or progress.step == self.schedule.decay_start or self._checkpoint_is_due():
                self._save()
        if self._is_finished():
            self.divergence.check_last_steps()
        self._save()
        return None if self._is_finished() else self._stop_reason()

    def validate(self) -> bool:
        """Validate the current weights. Return False if the run is to stop instead."""
        if self.flags.reason or not self._enter_phase(self.schedule.phase_at(self.state.progress.step - 1)):
            return False
        average = self.state.average
        with self.monitor.timing("validation"), average.applied(self.backend) if average else nullcontext():
            self.validation = None  # So that the host never holds two galleries.
            self.validation = self.validator(self._score)
            release_memory()
        return self.validation is not None

    def _enter_phase(self, index: int) -> bool:
        """Set up a phase and cache its features. Return False if the run is to stop instead."""
        if index != self.phases.index:
            with self.monitor.timing("set-up"):
                self.phases.enter(index)
            self.monitor.log_phase(self.phases.step.plan)
        if self.phases.lacks_features:
            with self.monitor.timing("caching features"):
                self.phases.fill_cache(self.flags.own, self._should_stop)
        return not self.phases.lacks_features

    def _log(self, result: StepResult) -> bool:
        """Whether the step's numbers were read from the device."""
        sums = self.monitor.log_step(
            result, self.phases.prefetcher.take_waited(), reads_are_free=not self.backend.traits.lazy
        )
        self.after_step()
        if sums is not None:
            self._should_stop(sums)
        return sums is not None

    def _validation_is_due(self) -> bool:
        progress = self.state.progress
        ends_epoch = self.schedule.ends_epoch(progress.step)
        return bool(len(self.validator.labels.validation)) and ends_epoch and progress.validated_step < progress.step

    def _validate_if_due(self) -> bool:
        """True if these weights are the best so far, and the run goes on."""
        if not self._validation_is_due():
            return False
        if self._checkpoint_is_due():  # A validation may take long.
            self._save()
        if not self.validate():
            return False
        assert self.validation is not None
        self.monitor.log_validation(self.validation.metrics)
        self.divergence.count_validation(self.validation.finite)
        return self.early_stopping.rank(self.validation) and not self._is_finished()

    def _score(self, samples: np.ndarray) -> Scores | None:
        step, validator = self.phases.step, self.validator
        forward = step.scorer(features=validator.labels.task.uses_gallery)
        work = partial(
            validator.labels.task.scorer(), forward, self.backend, self.phases.loader, samples, validator.labels.inputs
        )
        width = carried_width(self.state.model, self.phases.loader.source.shapes)
        return step.within_memory(lambda micro_batch: work(micro_batch, self.flags.own, self._should_stop, width))

    def _is_finished(self) -> bool:
        has_trained = self.state.progress.step == self.schedule.total_steps or self.early_stopping.has_run_out
        return has_trained and not self._validation_is_due()

    def _stop_reason(self) -> str | None:
        at_last_step = self.state.progress.step >= (self.stop_at_step or math.inf)
        return self.flags.reason or ("stop_at_step" if at_last_step else None)

    def _check_flags(self) -> None:
        self._should_stop([sum(counts) for counts in zip(*gather_json(self.backend, self.flags.own()), strict=True)])

    def _should_stop(self, sums: Sequence[float]) -> bool:
        if self.flags.read(sums):
            if self.checkpoints is not None:
                warn("Host RAM is nearly full: loading less far ahead.")
            self.phases.shed_prefetch()
            release_memory()
        return self.flags.reason is not None

    def _checkpoint_is_due(self) -> bool:
        return self.checkpoints is not None and self.checkpoints.due() and not self.divergence.is_suspected

    def _save(self) -> None:
        if self.checkpoints is not None:
            with self.monitor.timing("checkpoints"):
                self.checkpoints.wait()  # So that the host never holds two copies.
                snapshot = self.state.snapshot()
                if self.divergence.is_sound(
                    {name.removeprefix("model/"): each for name, each in snapshot.tensors.items()}
                ):
                    self.checkpoints.save(snapshot, self.schedule.is_before_decay(self.state.progress.step))
