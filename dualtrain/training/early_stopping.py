"""Which validation was the best, and when `train.patience` has run out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dualtrain.recipe.schema import Train
from dualtrain.tasks.metrics import first_metric_sign, metric_names
from dualtrain.training.schedule import Schedule
from dualtrain.training.state import State
from dualtrain.training.validation import ValidationResult, Validator


@dataclass(frozen=True)
class EarlyStopping:
    train: Train
    validator: Validator
    schedule: Schedule
    state: State
    warn: Callable[[str], None]

    @property
    def has_run_out(self) -> bool:
        return self.state.progress.epochs_since_best >= (self.train.patience or math.inf)

    def rank(self, validation: ValidationResult) -> bool:
        """Record a validation, and return whether its metrics are the best so far."""
        progress, schedule, metrics = self.state.progress, self.schedule, validation.metrics
        now, last = schedule.phases[schedule.phase_at(progress.step - 1)], schedule.phases[-1]
        # The finished model sees the last stage's size, so scores at other sizes say little about it.
        if now.recipe.train.image_size != last.recipe.train.image_size:
            return False
        settings, keeps_the_best = self.validator.settings, self.train.final_weights == "best"
        metric, sign = metric_names(settings)[0], first_metric_sign(settings)
        if not math.isfinite(score := sign * metrics[metric]) and (keeps_the_best or self.train.patience):
            self.warn(
                f"{metric} is undefined here, as when validation holds one class, so no epoch counts as the best."
            )
        if keeps_the_best and validation.finite:
            self._cross_fit(validation, sign)
        is_finite = math.isfinite(score + metrics.get("loss", 0))
        if is_finite and (progress.best_score is None or score > progress.best_score):
            progress.best_score, progress.best_step, progress.epochs_since_best = score, progress.step, 0
        elif progress.best_step is not None and progress.step > schedule.starts[-2]:
            progress.epochs_since_best += 1  # Only in the last phase: patience never cuts a later one off.
        return progress.best_step == progress.step

    def _cross_fit(self, validation: ValidationResult, sign: int) -> None:
        """Keep, for each fold of the validation samples, its scores from the epoch that is best on the other folds.

        The best epoch's own metric is the greatest of several noisy ones, and so is too good. That of these scores is
        not, since no sample had a say in its own epoch. Where the other folds can't choose, the last epoch is kept.
        """
        state, folds, readable = self.state, self.validator.cases.cross_folds, validation.readable
        if state.held_out_scores is None or len(state.progress.best_by_part) != folds.max() + 1:
            state.held_out_scores = validation.scores.copy()
            state.progress.best_by_part = [None] * (folds.max() + 1)
        on_others = np.full(folds.max() + 1, np.nan)
        if len(present := np.unique(folds[readable])) > 1:
            evaluator = self.validator.evaluator(readable)
            evaluator = replace(evaluator, cases=replace(evaluator.cases, folds=folds[readable]))
            on_others[present] = sign * evaluator.without_each_fold(validation.scores[readable])[1:]
        for fold, (best, score) in enumerate(zip(state.progress.best_by_part, on_others.tolist(), strict=True)):
            if best is None or score > best:
                state.held_out_scores[folds == fold] = validation.scores[folds == fold]
                state.progress.best_by_part[fold] = score if math.isfinite(score) else None
