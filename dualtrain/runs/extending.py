"""More epochs for a run that has begun: it goes on from its checkpoint from before the learning rate's decay."""

import shutil
from functools import partial
from pathlib import Path

from dualtrain.console import say
from dualtrain.errors import UserError
from dualtrain.recipe.comparison import learning_settings
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.checkpoints import copy_unmarked, read_checkpoint, steps_to_extend_from
from dualtrain.runs.folder import RunFolder, list_checkpoints
from dualtrain.runs.mirror import put
from dualtrain.runs.report import KIND as REPORT
from dualtrain.system.addresses import join
from dualtrain.system.outputs import RUN, Written, replacing

AVERAGED = "Its weights are the mean of"
"""How an average gives the reason for its `model.name`."""


def _with_epochs_of(earlier: Recipe, recipe: Recipe) -> Recipe:
    """`recipe` with the length of `earlier`, if it is the longer one. Only the last stage can have grown."""
    added = recipe.train.epochs - earlier.train.epochs
    if added <= 0 or (recipe.stages and recipe.stages[-1].epochs <= added):
        return recipe
    stages = [
        *recipe.stages[:-1],
        *(last.model_copy(update={"epochs": last.epochs - added}) for last in recipe.stages[-1:]),
    ]
    train = recipe.train.model_copy(update={"epochs": earlier.train.epochs})
    return recipe.model_copy(update={"train": train, "stages": stages})


def is_shorter(folder: RunFolder, recipe: Recipe) -> bool:
    """Whether the folder holds a run of this recipe with fewer epochs."""
    if not folder.is_run():
        return False
    earlier = folder.recipe()
    is_longer = recipe.train.epochs > earlier.train.epochs
    return is_longer and learning_settings(_with_epochs_of(earlier, recipe)) == learning_settings(earlier)


def check_extendable(folder: RunFolder) -> None:
    """Refuse a run that can't be made equal to one that had more epochs from the start."""
    if folder.newest_step() < 0 and not folder.weights_file.exists():
        return  # It has learned nothing yet.
    recipe = folder.recipe()
    if folder.resolution().choices.get("model.name", "").startswith(AVERAGED):
        fault = "it is an average of other runs"
    elif recipe.train.schedule != "wsd":
        fault = f"its train.schedule is {recipe.train.schedule}, and only wsd allows that"
    elif recipe.train.unfreeze_epochs >= recipe.stage_recipes()[-1].train.epochs:
        fault = "it ended before train.unfreeze_epochs had thawed all"
    elif not _is_whole(folder, steps_to_extend_from(folder.checkpoints)):
        fault = "its checkpoint from before the learning rate's decay is gone or damaged"
    else:
        return
    raise UserError(
        f"{folder.address} began with {recipe.train.epochs} epochs and can't be given more: {fault}. Undo that, or "
        f"set a new run.dir. To train on from its weights, also set model.init_from={folder.address}."
    )


def _is_whole(folder: RunFolder, steps: list[int]) -> bool:
    try:
        return bool(steps and read_checkpoint(list_checkpoints(folder.checkpoints)[steps[-1]], folder.run_id()))
    except ValueError:
        return False


def rewind(folder: RunFolder) -> None:
    """Take a run back to before its decay. A finished model and its results are first copied to a folder inside it.

    If this is cut short, the folder is still the shorter run, and either command goes on with it.
    """
    kept, written = steps_to_extend_from(folder.checkpoints), Written(folder.path)
    if folder.finished_summary():
        address = join(folder.address, f"epochs-{folder.recipe().train.epochs}")
        for path in (folder.card_file, folder.recipe_file, *folder.results):
            if path.exists():
                put(address, path.name, partial(_copy, path, _kind(folder, path)))
        say(f"The finished model and its results are kept in {address}.")
    for path in reversed(folder.results):  # The summary first, since it vouches for the others.
        if path not in (folder.plan_file, folder.plugins_file, folder.lineage_file, folder.metrics_file):
            written.remove(path, _kind(folder, path))
    for step, path in reversed(list_checkpoints(folder.checkpoints).items()):
        if step in kept:
            copy_unmarked(path, folder)
        else:
            written.remove(path)
    folder.publish()


def carry_before_decay(earlier: RunFolder, folder: RunFolder) -> None:
    """Copy what `rewind` would leave of `earlier`."""
    for path in (earlier.plan_file, earlier.metrics_file):
        if path.exists():
            _copy(path, RUN, folder.path / path.name)
    for step in steps_to_extend_from(earlier.checkpoints):
        copy_unmarked(list_checkpoints(earlier.checkpoints)[step], folder)


def _kind(folder: RunFolder, path: Path) -> str:
    return REPORT if path == folder.report_file else RUN


def _copy(source: Path, kind: str, target: Path) -> None:
    with replacing(target, kind) as partial_path:
        shutil.copyfile(source, partial_path)
