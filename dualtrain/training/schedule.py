"""Where each phase and epoch lies in steps, and the learning rate as a function of the optimizer step."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from numbers import Real

from dualtrain.errors import UserError
from dualtrain.plugins import bound
from dualtrain.recipe.phases import Phase, phases
from dualtrain.recipe.schema import SCHEDULES, Recipe

_CYCLE_RISE, _CYCLE_START = 0.3, 1 / 25


@dataclass(frozen=True)
class Pace:
    """What a step takes from the schedule."""

    lr: float
    momentum: float | None = None
    epoch: int = 0


class Schedule:
    def __init__(self, recipe: Recipe, samples: int) -> None:
        self._train, self.phases, self.samples = recipe.train, phases(recipe), samples
        self._steps_per_epoch = [samples // phase.recipe.train.batch_size for phase in self.phases]
        lengths = (len(phase.epochs) * steps for phase, steps in zip(self.phases, self._steps_per_epoch, strict=True))
        self.starts = [0, *accumulate(lengths)]
        """Each phase's first step, and then the end."""
        self.total_steps = self.starts[-1]

    def try_out(self) -> None:
        """Call the schedule across the whole run, so that a plugin's mistake shows before step 1."""
        for step in {*range(0, self.total_steps, max(1, self.total_steps // 100)), self.total_steps - 1}:
            self.pace(step)

    def phase_at(self, step: int) -> int:
        """The phase of the step that follows `step` completed ones."""
        return min(bisect_right(self.starts, step), len(self.phases)) - 1

    def epochs(self, step: int) -> Fraction:
        index = self.phase_at(step)
        return self.phases[index].epochs.start + Fraction(step - self.starts[index], self._steps_per_epoch[index])

    def step_after(self, epochs: int) -> int:
        return bisect_left(range(self.total_steps), Fraction(epochs), key=self.epochs)

    def ends_epoch(self, step: int) -> bool:
        return step > 0 and self.epochs(step).denominator == 1

    @cached_property
    def decay_start(self) -> int | None:
        """With `wsd`, the steps that a run of more epochs would take in just the same way. Otherwise None."""
        if self._train.schedule != "wsd":
            return None
        span = self._span(self.phases[-1])
        return bisect_right(range(self.total_steps), span.stop - self._decay_epochs(span), key=self.epochs) - 1

    def is_before_decay(self, step: int) -> bool:
        return self.decay_start is not None and step <= self.decay_start

    def pace(self, step: int) -> Pace:
        """The learning rate after `step` completed steps. It is never 0, so no step is wasted."""
        train, index = self._train, self.phase_at(step)
        phase, steps, epoch = self.phases[index], self._steps_per_epoch[index], math.floor(self.epochs(step))
        span = self._span(phase)
        now, peak = self.epochs(step) - span.start, phase.recipe.train.lr
        cycles = train.schedule == "one_cycle"
        rise = train.warmup_epochs or cycles * _CYCLE_RISE * len(span)
        first = steps if train.schedule_per_stage else self._steps_per_epoch[0]
        warm = Fraction(round(rise * first), first)
        if now < warm:
            height = min(1.0, float((now + Fraction(1, steps)) / warm))
            height = 1 - _falling(height) if cycles else height
            factor = _CYCLE_START + (1 - _CYCLE_START) * height if cycles else height
        elif train.schedule == "step":
            factor = height = train.step_factor ** sum(now >= round(at * len(span), 9) for at in train.step_at)
        elif train.schedule not in SCHEDULES:
            factor = height = _by_plugin(train.schedule, float((now - warm) / (len(span) - warm)))
        elif train.schedule in ("constant", "wsd"):
            factor = height = 1
        else:
            factor = height = _falling(float((now - warm) / (len(span) - warm)))
        if train.schedule == "wsd":  # In a short run, the decay may overlap the warm-up.
            factor *= min(1.0, float((len(span) - now) / self._decay_epochs(span)))
        low, high = train.cycle_momentum
        return Pace(peak * factor, high - (high - low) * height if cycles else None, epoch)

    def _span(self, phase: Phase) -> range:
        """The epochs over which the schedule runs its course."""
        return phase.stage_epochs if self._train.schedule_per_stage else range(self._train.epochs)

    def _decay_epochs(self, span: range) -> Fraction:
        return Fraction(str(self._train.decay_share)) * len(span)


def _by_plugin(name: str, share: float) -> float:
    factor = bound("schedule", name)(share)
    if not isinstance(factor, Real) or not 0 <= float(factor) < math.inf:
        raise UserError(f"train.schedule: {name} must return a number from 0 up, and returns {factor!r} for {share:g}.")
    return float(factor)


def _falling(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2
