"""Which validation was the best, and when `train.patience` has run out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dualtrain.evaluation.metrics import lower_is_better
from dualtrain.training.schedule import Schedule
from dualtrain.training.state import Progress


@dataclass(frozen=True)
class EarlyStopping:
    metric: str
    patience: int | None
    schedule: Schedule
    progress: Progress
    warn: Callable[[str], None]

    @property
    def has_run_out(self) -> bool:
        return self.progress.epochs_since_best >= (self.patience or math.inf)

    def rank(self, metrics: dict[str, float]) -> bool:
        """True if this step's metrics are the best so far."""
        progress, schedule = self.progress, self.schedule
        now, last = schedule.phases[schedule.phase_at(progress.step - 1)], schedule.phases[-1]
        # The finished model sees the last stage's size, so scores at other sizes say little about it.
        if now.recipe.train.image_size != last.recipe.train.image_size:
            return False
        score = -metrics[self.metric] if lower_is_better(self.metric) else metrics[self.metric]
        if not math.isfinite(score):
            self.warn(
                f"{self.metric} is undefined here, as when validation holds one class, so no epoch counts as the best."
            )
        is_finite = math.isfinite(score + metrics.get("loss", 0))
        if is_finite and (progress.best_score is None or score > progress.best_score):
            progress.best_score, progress.best_step, progress.epochs_since_best = score, progress.step, 0
        elif progress.best_step is not None and progress.step > schedule.starts[-2]:
            progress.epochs_since_best += 1  # Only in the last phase: patience never cuts a later one off.
        return progress.best_step == progress.step
