"""When a run has failed although it could go on stepping."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from dualtrain.errors import Diverged, RunError
from dualtrain.training.state import Progress
from dualtrain.training.step import Outcome

MAX_DROPPED_IN_A_ROW = 10
_HIGH, _EXPLODED = 10, 1000
"""Multiples of the first step's loss, or of 1 if that is more."""
_HIGH_STEPS, _EXPLODED_STEPS, _LAST_STEPS = 200, 10, 3
_LARGEST_WEIGHT = 1e5


def has_blown_up(weights: dict[str, Tensor]) -> bool:
    """Whether any of the weights on the host is huge. Running statistics may be large in a sound model."""
    limits = {name: math.inf if "running_" in name else _LARGEST_WEIGHT for name in weights}
    peaks = {
        name: tensor.abs().max().item()
        for name, tensor in weights.items()
        if tensor.is_floating_point() and tensor.numel()
    }
    return not all(peak < limits[name] for name, peak in peaks.items())


@dataclass(frozen=True)
class Divergence:
    """All replicas see the same numbers, and so raise together."""

    progress: Progress
    total_steps: int
    parameters: set[str]
    """The names of those that are trained."""
    remedy: str
    warn: Callable[[str], None]

    @property
    def is_suspected(self) -> bool:
        """Checkpoints from now would push out those from before."""
        return bool(self.progress.dropped_in_a_row or self.progress.high_in_a_row)

    def count(self, outcome: Outcome, step: int) -> None:
        progress = self.progress
        if not outcome.applied:
            progress.dropped_steps += 1
            progress.dropped_in_a_row += 1
            if progress.dropped_in_a_row == 1:
                self.warn(f"Step {step} was not finite and was dropped.")
            if progress.dropped_in_a_row >= min(MAX_DROPPED_IN_A_ROW, self.total_steps):
                raise self._dropped(step)
            return
        progress.dropped_in_a_row = 0
        progress.first_loss = outcome.loss if progress.first_loss is None else progress.first_loss
        multiple = outcome.loss / max(1, abs(progress.first_loss))
        progress.high_in_a_row = progress.high_in_a_row + 1 if multiple > _HIGH else 0
        if progress.high_in_a_row >= (_EXPLODED_STEPS if multiple > _EXPLODED else _HIGH_STEPS):
            raise self._error(f"its loss rose from {progress.first_loss:.3g} to {outcome.loss:.3g} by step {step}")

    def count_validation(self, finite: bool) -> None:
        """One may overflow while BatchNorm's running statistics lag behind."""
        progress = self.progress
        progress.failed_validations = 0 if finite else progress.failed_validations + 1
        if progress.failed_validations > 1:
            raise self._error(f"its predictions were not finite in two validations, up to step {progress.step}")

    def is_sound(self, weights: dict[str, Tensor]) -> bool:
        return not has_blown_up(
            {name: tensor for name, tensor in weights.items() if name in self.parameters or "running_" in name}
        )

    def check_weights(self, weights: dict[str, Tensor]) -> None:
        if not self.is_sound(weights):
            raise self._error(f"its weights are above {_LARGEST_WEIGHT:g} or not finite at step {self.progress.step}")

    def check_last_steps(self) -> None:
        progress = self.progress
        if progress.dropped_in_a_row >= _LAST_STEPS:
            raise self._dropped(progress.step)
        if progress.high_in_a_row >= _LAST_STEPS:
            raise self._error(f"the loss of its last {progress.high_in_a_row} steps is over {_HIGH} times its first")

    def check_final_validation(self, finite: bool) -> None:
        if not finite:
            raise self._error("the predictions of its final weights are not finite")

    def _dropped(self, step: int) -> RunError:
        return self._error(
            f"{self.progress.dropped_in_a_row} steps in a row, up to step {step}, were not finite, and none of them "
            "was applied"
        )

    def _error(self, cause: str) -> RunError:
        return Diverged(
            f"The run has diverged: {cause}. The checkpoints from before that are kept. The same command would repeat "
            f"this: {self.remedy}"
        )
