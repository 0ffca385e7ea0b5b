"""`resolve`: from the recipe that a user wrote to the one that is trained."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dualtrain.console import tell
from dualtrain.data.dataset import Dataset
from dualtrain.data.lineage import Usage
from dualtrain.data.parts import missing_parts
from dualtrain.errors import UserError, shortened
from dualtrain.images.settings import Packing
from dualtrain.recipe.loading import as_yaml
from dualtrain.recipe.schema import Recipe
from dualtrain.resolving import mask_defaults, split_defaults, task_defaults, training_defaults
from dualtrain.resolving.draft import Draft, leaves
from dualtrain.runs.folder import Resolution, RunFolder
from dualtrain.runs.lineage_file import ancestors_of
from dualtrain.runs.reading import each_run, readable
from dualtrain.system.heap import returnable_tables
from dualtrain.tasks.kinds import check_declarations

_NOT_INHERITED = ("hardware", "run", "stages")


@dataclass(frozen=True)
class Resolved:
    recipe: Recipe
    dataset: Dataset
    resolution: Resolution
    continues: bool
    """Whether the choices are those that a begun run has stored."""

    def choices(self) -> dict[str, tuple[str, str]]:
        """Map each key that was chosen, wholly or in part, to its value as YAML and the reasons."""
        content, reasons = self.recipe.model_dump(mode="json", exclude_unset=True), defaultdict(list)
        for key, reason in sorted(self.resolution.choices.items(), key=lambda choice: choice[0].split(".")):
            reasons[tuple(key.split(".")[:2])].append(" ".join(reason.split()))
        return {
            f"{section}.{name}": (as_yaml(content.get(section, {}).get(name)), " ".join(each))
            for (section, name), each in reasons.items()
        }

    def ancestors(self, teachers: list[str] | None = None) -> list[Usage]:
        return ancestors_of(self.recipe, self.dataset, self.continues, teachers)

    def announce(self) -> None:
        """Print the choices with their reasons."""
        lines = [f"  {key}: {shortened(value, 200)}  # {reason}" for key, (value, reason) in self.choices().items()]
        heading = "As chosen when the run began:" if self.continues else "Chosen from the data:"
        tell([], ["\n".join([heading, *lines])] if lines else [])


@returnable_tables()
def resolve(recipe: Recipe, *, resumes: bool = False, learns: bool = True, finds_scans: bool = False) -> Resolved:
    """Fill in the keys that the recipe leaves out.

    With `resumes`, a run that has begun in `run.dir` or `run.resume_from` keeps the values that it stored. Without
    `learns`, only the keys that shape the model's input are chosen, and the data need no labels. With `finds_scans`,
    as for `init`, a series' slices become one sample.
    """
    if learns:
        check_declarations(recipe.task)
    draft = Draft(recipe)
    given = sorted(".".join(path) for path in draft.given if path[0] not in _NOT_INHERITED)
    opened = _Opened(learns, _stored_packing(recipe) if resumes else None)
    begun = _inherit(draft, opened.images(recipe).fingerprint) if resumes else None
    if learns:
        mask_defaults.choose_segmentation(draft, opened.images(draft.recipe))
        task_defaults.choose_label(draft, opened.images(draft.recipe))
    if learns and begun is None:
        _refuse_missing_parts(opened.images(draft.recipe))
        split_defaults.leave_out_test_set(draft, opened.images(draft.recipe))
        task_defaults.settle_table(draft, opened.images(draft.recipe))
    if finds_scans:
        task_defaults.choose_scans(draft, opened.images(draft.recipe))
    task_defaults.choose_views(draft, opened.images(draft.recipe))
    dataset = opened.samples(draft.recipe)
    training_defaults.choose_input(draft, dataset)
    if learns:
        task_defaults.choose_task(draft, dataset)
        task_defaults.choose_image_task(draft, dataset)
        split_defaults.choose_validation(draft, dataset)
        training_defaults.choose_batch(draft, dataset)
        mask_defaults.choose_norm_batch(draft)
        training_defaults.choose_fine_tuning(draft)
    return Resolved(draft.recipe, dataset, begun or Resolution(given, draft.reasons), begun is not None)


class _Opened:
    """The draft's data. Its sources are opened once, and its samples are listed again only when a choice moves them."""

    def __init__(self, labelled: bool, packing: Packing | None) -> None:
        self._labelled, self._packing = labelled, packing
        self._last: tuple[Any, Dataset] | None = None

    def images(self, recipe: Recipe) -> Dataset:
        """The data set with one sample for each image, without `data.views`."""
        return self.samples(recipe.model_copy(update={"data": recipe.data.model_copy(update={"views": None})}))

    def samples(self, recipe: Recipe) -> Dataset:
        data = recipe.data
        shaping = data.where, data.views, data.table_missing == "drop"
        if self._last is None or self._last[0] != shaping:
            sources = self._last[1].sources if self._last else None
            self._last = shaping, Dataset(data, recipe.hardware, self._labelled, sources, self._packing)
        return self._last[1]


def _refuse_missing_parts(images: Dataset) -> None:
    if missing := missing_parts(images.sources):
        raise UserError(
            f"data.path lacks part {', '.join(missing)} of a packing, so whole classes or patients may be missing. "
            "List every part, each packed from the same source with the same options. For a quick trial on less "
            "data, set data.fraction."
        )


def _stored_packing(recipe: Recipe) -> Packing | None:
    """That of a run that has begun, so that its tars and TFRecords are converted as they were."""
    for address in filter(None, (recipe.run.dir, recipe.run.resume_from)):
        with suppress(UserError):
            folder = readable(each_run(address, recipe.hardware.cache_dir)[0], lambda _: [], recipe.hardware.cache_dir)
            return Packing.from_json(folder.card().packing)
    return None


def _inherit(draft: Draft, fingerprint: str) -> Resolution | None:
    """Give the keys that the recipe leaves out, and left out when its run began, the values that the run stored.

    None if no run of these data and labels has begun. Claiming the folder then says what else lies there.
    """
    for address in filter(None, (draft.recipe.run.dir, draft.recipe.run.resume_from)):
        with suppress(UserError):
            first = each_run(address, draft.recipe.hardware.cache_dir)[0]
            folder = readable(first, lambda _: [], draft.recipe.hardware.cache_dir)
            if folder.card().fingerprint == fingerprint:
                return _take_stored(draft, folder, all_folds=first != address)
    return None


def _take_stored(draft: Draft, folder: RunFolder, all_folds: bool) -> Resolution | None:
    stored, resolution, now = dict(leaves(folder.recipe().model_dump(mode="json"))), folder.resolution(), draft.given
    if all_folds:
        stored |= {("data", "validation", "fold"): "all", ("data", "validation", "value"): None}
    shaping = [("data", "label"), ("task", "kind"), ("data", "validation", "column"), ("data", "validation", "folds")]
    if any(path in now and now[path] != stored.get(path) for path in shaping):
        return None
    taken = {
        path: value
        for path, value in stored.items()
        if path[0] not in _NOT_INHERITED and ".".join(path) not in resolution.given and draft.leaves_out(".".join(path))
        if path not in (("data", "max_unreadable"), ("train", "norm_batch"))
    }
    draft.fill(taken)
    return resolution
