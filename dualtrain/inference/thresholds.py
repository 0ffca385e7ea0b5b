"""`--threshold`: where a score means yes."""

import math
import os
from collections import defaultdict

import numpy as np

from dualtrain.data.tables.numbers import number
from dualtrain.errors import UserError
from dualtrain.inference.trained import TrainedRun
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.reading import each_run, readable
from dualtrain.system.addresses import absolute, base_name


def choose_threshold(runs: list[TrainedRun], given: float | str | None, tuned: float | None = None) -> float:
    """`tuned` is a blend's."""
    task = runs[0].encoding.main
    if given is None and task.default_threshold is not None:
        return task.default_threshold
    if task.threshold_range is None:
        raise UserError(f"--threshold does not apply to a {task.kind} run.")
    if given in (None, "saved"):
        return float(np.mean([_tuned(folder) for folder in _validated(runs)]) if tuned is None else tuned)
    value, (lowest, highest) = number(str(given)), task.threshold_range
    if value is None or math.isnan(value) or not lowest <= value <= highest:
        raise UserError(f"--threshold is {given!r}: expected saved, or a number from {lowest} to {highest}.")
    return value


def _validated(runs: list[TrainedRun]) -> list[RunFolder]:
    """All the folds of a run count as that run, whose threshold is tuned out of fold."""
    by_parent = defaultdict(list)
    for run in runs:
        address = absolute(run.address)
        by_parent[os.path.dirname(address) if base_name(address).startswith("fold-") else address].append(run)
    folders = []
    for parent, members in by_parent.items():
        folds = each_run(parent)
        if folds != [parent] and sorted(folds) == sorted(absolute(run.address) for run in members):
            folders.append(readable(parent, lambda each: [each.summary_file, each.folds_file]))
        else:
            folders += [run.folder for run in members]
    return folders


def _tuned(folder: RunFolder) -> float:
    if (summary := folder.finished_summary()) is None:
        raise UserError(
            f"{folder.address} is unfinished, or its summary.json is missing or damaged, so it has no tuned threshold. "
            "Run train again, or give a number in --threshold."
        )
    if (threshold := summary.get("metrics", {}).get("threshold")) is None:
        raise UserError(f"{folder.address} has no validation that tuned a threshold: give a number in --threshold.")
    return float(threshold)
