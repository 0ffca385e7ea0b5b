"""What of a finished run is damaged, and the state from which `train` writes it again."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dualtrain.errors import UserError
from dualtrain.runs.checkpoints import Snapshot, read_newest, read_tensors
from dualtrain.runs.folder import RunFolder, list_checkpoints
from dualtrain.runs.gallery import read_gallery
from dualtrain.runs.metrics_log import MetricsLog
from dualtrain.runs.predictions import read_predictions
from dualtrain.runs.truth import read_truth
from dualtrain.runs.weights import read_final_weights
from dualtrain.tasks.kinds import task_type

_LONG_AGO = 10**9


def damaged_results(folder: RunFolder, validated: Sequence[str]) -> list[Path]:
    """The damaged files of a run whose summary says that it has finished.

    `validated` are the ids that it has predicted.
    """
    recipe = folder.recipe()
    checks = {folder.weights_file: lambda _: read_final_weights(folder)[0]}
    readers = {
        folder.predictions_file: partial(_check_predictions, folder, validated) if recipe.data.validation else None,
        folder.gallery_file: (lambda _: read_gallery(folder)) if task_type(recipe.task.kind).uses_gallery else None,
        folder.review_file: folder.read_json if folder.review_file.exists() else None,
        folder.truth_file: (lambda _: read_truth(folder)) if folder.truth_file.exists() else None,
        folder.plan_file: folder.read_json if folder.plan_file.exists() else None,
    }
    damaged = []
    for path, read in (*checks.items(), *readers.items()):
        try:
            if read:
                read(path)
        except (UserError, ValueError, OSError):
            damaged.append(path)
    return damaged


def _check_predictions(folder: RunFolder, validated: Sequence[str], path: Path) -> None:
    folder.card().encoding.main.scores_in(folder.recipe().task, table := read_predictions(path))
    if list(table.ids) != list(validated):
        raise ValueError("rows are missing or have moved")


def state_to_go_on_from(folder: RunFolder) -> Snapshot | None:
    """The newest sound checkpoint. Without one, the final weights, from which all other results follow."""
    try:
        return read_newest(folder.checkpoints, folder.run_id() if folder.is_run() else None) or _final_state(folder)
    except UserError:
        if state := _final_state(folder):
            return state
        raise


def _final_state(folder: RunFolder) -> Snapshot | None:
    try:
        tensors, metadata = read_final_weights(folder)
    except (UserError, ValueError):
        return None
    rows, held_out = MetricsLog(folder.metrics_file).rows(), None
    step = int(metadata.get("step") or max((row["step"] for row in rows), default=0))
    with suppress(ValueError):
        held_out = read_truth(folder).held_out
    last: dict[str, Any] = next((row for row in reversed(rows) if row["kind"] == "validation"), {})
    metrics = {name: value for name, value in last.items() if name not in ("step", "kind", "epoch")}
    parts = ["model", "average"] if folder.recipe().train.ema else ["model"]
    progress = {"step": step, "validated_step": step, "epochs_since_best": _LONG_AGO, "metrics": metrics}
    progress["largest_grad_norm"] = None
    return Snapshot(
        {f"{part}/{name}": tensor for part in parts for name, tensor in tensors.items()},
        {"progress": progress, "optimizer": None},
    ).with_scores(held_out)


def marked_run_ids(folder: RunFolder) -> set[str]:
    """What its weights and checkpoints say of their run, for when run.json can't."""
    found = set()
    for path in (folder.weights_file, *list(list_checkpoints(folder.checkpoints).values())[-1:]):
        with suppress(UserError, ValueError):
            found.add(read_tensors(path)[1].get("run", ""))
    return found
