"""Finding a run's files for reading, here or in a bucket."""

import re
from collections.abc import Callable
from pathlib import Path

from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.mirror import READ, Mirror
from dualtrain.system.addresses import base_name, is_remote, join

_CACHE_DIR = Hardware().cache_dir


def readable(address: str, files: Callable[[RunFolder], list[Path]], cache_dir: str = _CACHE_DIR) -> RunFolder:
    """A run's folder. For a run in a bucket, that is a local copy of run.json and these files."""
    if not is_remote(address):
        return RunFolder(address)
    mirror = Mirror(address, cache_dir, READ)
    mirror.fetch(mirror.folder.card_file, *files(mirror.folder))
    return mirror.folder


def each_run(address: str, cache_dir: str = _CACHE_DIR) -> list[str]:
    """The addresses of a run's folds, or else its own. RUN/epochs-3 stands for what each fold kept of that length."""
    if names := readable(address, lambda each: [each.folds_file], cache_dir).folds():
        return [join(address, name) for name in names]
    if kept := re.fullmatch(r"(.+)/(epochs-\d+)/?", address):
        shorter = [join(fold, kept[2]) for fold in each_run(kept[1], cache_dir) if fold != kept[1]]
        if any(readable(each, lambda _: [], cache_dir).is_run() for each in shorter):
            return shorter
    return [address]


def begun_runs(address: str) -> list[str]:
    """The same, but refused if a fold has not begun, or is of another split than the others."""
    runs = each_run(address)
    folders = [readable(run, lambda each: [each.summary_file]) for run in runs]
    if runs != [address] and not all(folder.is_run() for folder in folders):
        done = [run for run, folder in zip(runs, folders, strict=True) if folder.finished_summary()]
        others = f", or name only what has finished: {' '.join(done)}" if done else ""
        names = ", ".join(base_name(run) for run in runs if run not in done)
        raise UserError(
            f"{address} is unfinished: of its {len(runs)} folds, {names} did not finish. Run train again{others}."
        )
    check_one_split(address, folders)
    return runs


def check_one_split(address: str, folds: list[RunFolder]) -> None:
    """Refuse folds that do not hold out different parts of one split of the same data."""
    if len(folds) < 2:
        return
    remedy = "Remove the fold that came from elsewhere, and run train again."
    first, held_out = _split_of(folds[0]), dict[str, str]()
    for fold in folds:
        pair = f"{base_name(folds[0].address)} and {base_name(fold.address)}"
        if changed := [key for key, value in _split_of(fold).items() if value != first[key]]:
            raise UserError(f"{pair} of {address} are of different splits: they differ in {changed[0]}. {remedy}")
        if (twin := held_out.setdefault(fold.card().split_fingerprint, fold.address)) != fold.address:
            raise UserError(f"{twin} and {fold.address} hold out the same samples. {remedy}")


def _split_of(fold: RunFolder) -> dict[str, object]:
    """All that decides which samples form the folds, and what their scores stand for."""
    recipe, card = fold.recipe(), fold.card()
    data = recipe.data
    return {
        "data.validation": data.validation and data.validation.model_dump(exclude={"fold", "value"}),
        **{f"data.{key}": getattr(data, key) for key in ("label", "label_map", "where", "fraction")},
        "data.views.by": data.views.by if data.views else [],
        "task.kind": recipe.task.kind,
        "task.pool_by": recipe.task.pool_by,
        "their images or labels": card.fingerprint,
        "their classes": card.classes,
    }
