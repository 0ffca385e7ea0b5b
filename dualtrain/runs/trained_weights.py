"""The weights that a run predicts with: its final ones or, until it finishes, a checkpoint's."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from dualtrain.console import warn
from dualtrain.errors import UserError
from dualtrain.models.build import check_model
from dualtrain.models.lora import merged
from dualtrain.models.origins import is_stored
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.checkpoints import Snapshot, read_checkpoint, read_newest
from dualtrain.runs.folder import RunFolder, list_checkpoints
from dualtrain.runs.reading import begun_runs, readable
from dualtrain.runs.weights import read_final_weights
from dualtrain.tasks.kinds import task_type


@dataclass(frozen=True)
class TrainedWeights:
    folder: RunFolder
    path: Path

    def read(self) -> dict[str, Tensor]:
        try:
            if self.path == self.folder.weights_file:
                return read_final_weights(self.folder)[0]
            return validated_weights(read_checkpoint(self.path, self.folder.run_id()))
        except ValueError as error:
            raise UserError(
                f"{self.folder.address}/{self.path.relative_to(self.folder.path)} is damaged or not this run's: "
                f"{error}. Run train again, which rebuilds it from a checkpoint, or restore it."
            ) from None


def trained_run(address: str) -> TrainedWeights:
    folder = readable(address, lambda each: [each.weights_file, each.summary_file, each.gallery_file, each.folds_file])
    if folds := folder.folds():
        raise UserError(f"{address} holds {len(folds)} folds: name one, such as {begun_runs(address)[0]}.")
    folder.card()
    if folder.weights_file.is_file():
        return TrainedWeights(folder, folder.weights_file)
    if folder.finished_summary():
        raise UserError(f"{address} has no {folder.weights_file.name}. Run train again, which rebuilds it.")
    # A gallery is written only at the end.
    newest = None if folder.card().encoding.main.uses_gallery else read_newest(folder.checkpoints, folder.run_id())
    if newest is None:
        raise UserError(
            f"{address} is unfinished, and has no {folder.weights_file.name} yet. Run train again to finish it."
        )
    progress, files = newest.outline["progress"], list_checkpoints(folder.checkpoints)
    step = progress["best_step"] if progress["best_step"] in files else progress["step"]
    warn(f"{address} is unfinished: using its checkpoint of step {step}.")
    return TrainedWeights(folder, files[step])


def check_buildable(folder: RunFolder, recipe: Recipe) -> None:
    """Refuse a run whose model can't be built here, as when its plugin is not loaded. `recipe` is the run's own."""
    # A run folder may be someone else's, and its recipe must not make timm open other files.
    if is_stored(recipe.model.name):
        raise UserError(f"{folder.card_file} is damaged: it does not say what {recipe.model.name} is.")
    task_type(recipe.task.kind)
    check_model(recipe.model.model_copy(update={"pretrained": False}))


def validated_weights(checkpoint: Snapshot, averaged: bool = True) -> dict[str, Tensor]:
    """The weights that validation saw: the EMA, where there is one, with LoRA's updates merged in."""
    tensors, parts = checkpoint.tensors, ("model/", "average/")[: 1 + averaged]
    return merged(
        {name.removeprefix(part): tensors[name] for part in parts for name in tensors if name.startswith(part)}
    )
