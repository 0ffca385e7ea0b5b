"""Durations in steps, and the learning rate as a function of the optimizer step."""

import math
from dataclasses import dataclass

from dualtrain.recipe.schema import Train


@dataclass(frozen=True)
class Schedule:
    train: Train
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        return self.train.epochs * self.steps_per_epoch

    def learning_rate(self, step: int) -> float:
        """For the step that follows `step` completed ones. It is never 0, so no step is wasted."""
        warmup_steps = round(self.train.warmup_epochs * self.steps_per_epoch)
        if step < warmup_steps:
            return self.train.lr * (step + 1) / warmup_steps
        if self.train.schedule == "constant":
            return self.train.lr
        return self.train.lr * (1 + math.cos(math.pi * (step - warmup_steps) / (self.total_steps - warmup_steps))) / 2

    def ends_epoch(self, step: int) -> bool:
        return step > 0 and step % self.steps_per_epoch == 0
