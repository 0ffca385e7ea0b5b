"""lineage.parquet: a row for a run and for each of its ancestors, with hashes of the samples that it used.

Weights and checkpoints hold a short form of it, since users copy them out of the run's folder.
"""

import base64
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError, safe_open

from dualtrain.data.dataset import Dataset
from dualtrain.data.groups import group_columns
from dualtrain.data.indexed import find_column
from dualtrain.data.lineage import THUMBNAIL_SIDE, Identities, Keys, Usage, lineage_in, lineage_table
from dualtrain.errors import UserError
from dualtrain.images.settings import Packing
from dualtrain.plugins import registered
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.task import TaskSection
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.predictions import read_predictions
from dualtrain.runs.reading import begun_runs, readable
from dualtrain.system.addresses import is_remote
from dualtrain.system.outputs import replacing
from dualtrain.tasks.kinds import task_type
from dualtrain.tasks.labels import Labels, read_labels, split_rules
from dualtrain.tasks.teacher import Teacher

FORMAT, VERSION = b"dualtrain-lineage", 1
_MOST_GENERATIONS = 20
_NO_THUMBNAILS = np.empty(0, np.int64), np.empty((0, THUMBNAIL_SIDE**2), np.float32)


def usage_of(recipe: Recipe, dataset: Dataset, labels: Labels) -> Usage:
    validation = recipe.data.validation
    named = [find_column(name, dataset.columns, dataset.name) for name in (validation.groups if validation else ())]
    folds = _drawn_fold(recipe)
    image_bytes = sum(each.image_bytes for each in dataset.sources) / sum(map(len, dataset.view_sources))
    groups = list(dict.fromkeys([*named, *group_columns(dataset, recipe.data, split_rules(recipe.task))]))
    own = Identities.of(dataset).usage(recipe.run.dir, labels.training, labels.validation, folds, groups, image_bytes)
    return own.having_learned_from(labels.teachers)


def _drawn_fold(recipe: Recipe) -> tuple[int, int] | None:
    """The recipe's one fold and the number of folds, if dualtrain draws them."""
    split = recipe.data.validation
    return (split.fold, split.folds) if split and split.folds and split.fold != "all" else None


def write_lineage(folder: RunFolder, lineage: list[Usage]) -> None:
    metadata = {b"format": FORMAT, b"version": str(VERSION), b"run": str(folder.run_id())}
    with replacing(folder.lineage_file) as partial:
        table = lineage_table(lineage).replace_schema_metadata(metadata)
        pq.write_table(table, partial, use_dictionary=False, write_page_checksum=True)


def read_lineage(folder: RunFolder) -> list[Usage] | None:
    """Read a run's lineage. None if the file is missing, damaged or another run's."""
    try:
        table = folder.read_parquet(folder.lineage_file, VERSION)
        own, *ancestors = lineage_in(table)
    except (OSError, KeyError, ValueError, pa.ArrowException):
        return None
    return [replace(own, run=folder.address), *ancestors]


def short_lineage(folder: RunFolder) -> dict[str, str]:
    """Metadata for weights: hashes of the images that the run and its ancestors trained on, and that it held out.

    Weights get published, so ids and groups are left out. A short id could be guessed from its hash.
    """
    lineage = read_lineage(folder)
    if not (lineage := lineage if lineage and _read_labels(folder) else (lineage or [])[1:]):
        return {}
    trained = np.unique(
        np.concatenate([np.empty(0, np.int64), *(each.trained.contents for each in lineage if each.trained)])
    )
    keys = {"trained": trained, "validated": lineage[0].validated.contents}
    return {
        "lineage": json.dumps(
            {name: base64.b64encode(each.astype("<i8").tobytes()).decode() for name, each in keys.items()}
        )
    }


def _from_weights(address: str) -> list[Usage]:
    """What a file of weights says of its own training. Empty for one that dualtrain did not write."""
    try:
        with safe_open(Path(address).expanduser(), "np") as file:
            stored = json.loads((file.metadata() or {})["lineage"])
        trained, validated = (
            replace(Keys.of_ids(), contents=np.frombuffer(base64.b64decode(stored[name]), "<i8"))
            for name in ("trained", "validated")
        )
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return []  # If the file is damaged, loading the weights says so.
    return [Usage(address, trained, validated, None, [], "", *_NO_THUMBNAILS)]


def lineage_of(address: str, nearby: Dataset | None = None, depth: int = 0) -> list[Usage]:
    """A run's own usage, and its ancestors'. Without the file, they are worked out from what else there is.

    `nearby` are data that may be the run's own, at another address.
    """
    folder = readable(address, lambda each: [each.lineage_file, each.predictions_file])
    if lineage := read_lineage(folder):
        return lineage
    recipe, card = folder.recipe(), folder.card()
    for sources in (None, *([nearby.sources] if nearby else ())):
        with suppress(UserError):
            dataset = Dataset(recipe.data, recipe.hardware, True, sources, Packing.from_json(card.packing))
            if dataset.fingerprint == card.fingerprint:
                ancestors = _from_parents(recipe, dataset, depth + 1)
                labels = read_labels(dataset, recipe.data, recipe.task, ancestors)
                return [replace(usage_of(recipe, dataset, labels), run=address), *ancestors]
    validated: list[str] = []
    with suppress(OSError, ValueError):
        validated = list(read_predictions(folder.predictions_file).ids)
    return [Usage(address, None, Keys.of_ids(validated), _drawn_fold(recipe), [], "", *_NO_THUMBNAILS)]


def ancestors_of(
    recipe: Recipe, dataset: Dataset, continues: bool = False, teachers: list[str] | None = None
) -> list[Usage]:
    """The runs that the recipe's first weights, its teachers and its regions come from, the nearest first.

    `teachers` are the folds that were chosen of those. A run that read no labels has none to pass on, and is left out.
    A run that `continues` has its own record of them, so that they need not exist any more.
    """
    for address in filter(None, (recipe.run.dir, recipe.run.resume_from) if continues else ()):
        folder = readable(address, lambda each: [each.lineage_file], recipe.hardware.cache_dir)
        if folder.is_run() and (lineage := read_lineage(folder)):
            return lineage[1:]
    return _from_parents(recipe, dataset, 0, teachers)


def parent_run(recipe: Recipe, dataset: Dataset) -> tuple[RunFolder, bool] | None:
    """The nearest ancestor, and whether it is the first of a run of all folds."""
    return next((each for each in _parents(recipe, dataset) if _read_labels(each[0])), None)


def teacher_options(settings: TaskSection) -> dict[str, str]:
    """The addresses in the task's options of the type `Teacher`, by the option's name."""
    options = task_type(settings.kind)([], args=settings.args).options if registered("task", settings.kind) else ()
    return {name: value.address for name, value in options if isinstance(value, Teacher)}


def _read_labels(folder: RunFolder) -> bool:
    return folder.card().encoding.main.has_labels()


def _from_parents(recipe: Recipe, dataset: Dataset, depth: int, teachers: list[str] | None = None) -> list[Usage]:
    parents = _parents(recipe, dataset, teachers) if depth < _MOST_GENERATIONS else []
    lineage: list[Usage] = []
    for folder, _ in parents:
        own, *earlier = lineage_of(folder.address, dataset, depth)
        lineage += [own, *earlier] if _read_labels(folder) else earlier
    weights = recipe.model.init_from
    return [*_from_weights(weights), *lineage] if weights and _run_of(weights) is None else lineage


def _parents(recipe: Recipe, dataset: Dataset, teachers: list[str] | None = None) -> list[tuple[RunFolder, bool]]:
    finders = [source.packing.roi.run for source in dataset.sources if source.packing.roi]
    addresses = [recipe.model.init_from, *(teachers or teacher_options(recipe.task).values()), *finders]
    return list(filter(None, map(_run_of, dict.fromkeys(filter(None, addresses)))))


def _run_of(address: str) -> tuple[RunFolder, bool] | None:
    """The run that an address names or lies in, and whether it is the first of a run of all folds."""
    if not is_remote(address) and (path := Path(address).expanduser()).is_file():
        # A run's weights or one of its checkpoints, named by the file or by a link to it.
        path = path.resolve() if path.is_symlink() and not RunFolder(path.parent).is_run() else path
        address = str(path.parents[1] if path.parent.name == "checkpoints" else path.parent)
    with suppress(UserError):  # Loading the weights says what is wrong with them.
        first = begun_runs(address)[0]
        folder = readable(first, lambda _: [])
        folder.card()
        return folder, first != address
    return None
