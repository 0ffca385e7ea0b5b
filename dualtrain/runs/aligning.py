"""Several runs' scores, row by row. Only runs on the same samples and labels can be compared."""

from dataclasses import replace

import numpy as np

from dualtrain.console import tell
from dualtrain.errors import UserError
from dualtrain.runs.validated import Scored


def aligned(runs: list[Scored]) -> list[Scored]:
    """Bring runs into the first one's order and folds, without the samples that any could not read."""
    runs = [run.take(run.cases.by_id) for run in runs]
    for run in runs[1:]:
        _check_alike(runs[0], run)
    # A run that kept groups together shows that they are related, also for those that did not.
    groups = next((run.cases.groups for run in runs if (run.cases.groups != "").any()), runs[0].cases.groups)
    runs[0] = replace(runs[0], cases=replace(runs[0].cases, groups=groups))
    readable = np.logical_and.reduce([run.readable for run in runs])
    if not readable.all():
        example = runs[0].cases.ids[readable.argmin()]
        tell([f"{(~readable).sum():,} unreadable sample(s), such as {example}, are left out."])
    for run in runs:
        if not np.isfinite(run.scores[readable]).all():
            raise UserError(f"{run.name} has scores that are not finite, so it has diverged: leave it out.")
    return [run.take(np.flatnonzero(readable)) for run in runs]


def _check_alike(one: Scored, other: Scored) -> None:
    both = f"{one.name} and {other.name}"
    if not one.task.predicts_as(other.task):
        raise UserError(f"{both} have other tasks or classes, so they can't be compared.")
    if not np.array_equal(one.cases.ids, other.cases.ids):
        ours, theirs = set(one.cases.ids), set(other.cases.ids)
        example = f", and {min(ours ^ theirs)} is in only one" if ours ^ theirs else ""
        raise UserError(
            f"{both} have different validation samples: {len(one.cases):,} and {len(other.cases):,}, of which they "
            f"share {len(ours & theirs):,}{example}. A difference could come from the samples. Train with the same "
            "data.validation, or give --input data that neither was trained on."
        )
    if len(
        wrong := np.flatnonzero(
            ~np.isclose(one.cases.truth, other.cases.truth, rtol=1e-9, atol=1e-7, equal_nan=True).all(1)
        )
    ):
        raise UserError(
            f"{both} have different labels for {len(wrong):,} sample(s), such as {one.cases.ids[wrong[0]]}. Give "
            "--input, to score both on the same labels."
        )
    pooling = [(task.pool_by, task.pool_by and task.pool) for task in (one.recipe.task, other.recipe.task)]
    if pooling[0] != pooling[1]:
        tell([], [f"{both} differ in task.pool_by or task.pool. All are pooled as the first is."])
