"""Finding a run's files for reading, here or in a bucket."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from dualtrain.console import warn
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware
from dualtrain.runs.checkpoints import Snapshot, list_checkpoints, read_checkpoint, read_newest
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.mirror import READ, Mirror
from dualtrain.runs.weights import read_final_weights
from dualtrain.storage.addresses import base_name, is_remote, join

_CACHE_DIR = Hardware().cache_dir


def readable(address: str, files: Callable[[RunFolder], list[Path]], cache_dir: str = _CACHE_DIR) -> RunFolder:
    """Of a run in a bucket, a local copy of run.json and these files."""
    if not is_remote(address):
        return RunFolder(address)
    mirror = Mirror(address, cache_dir, READ)
    mirror.fetch(mirror.folder.card_file, *files(mirror.folder))
    return mirror.folder


@dataclass(frozen=True)
class TrainedWeights:
    folder: RunFolder
    path: Path
    """The final weights or, until the run finishes, a checkpoint."""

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
    newest = None if folder.recipe().task.kind == "retrieval" else read_newest(folder.checkpoints, folder.run_id())
    if newest is None:
        raise UserError(
            f"{address} is unfinished, and has no {folder.weights_file.name} yet. Run train again to finish it."
        )
    progress, files = newest.outline["progress"], list_checkpoints(folder.checkpoints)
    step = progress["best_step"] if progress["best_step"] in files else progress["step"]
    warn(f"{address} is unfinished: using its checkpoint of step {step}.")
    return TrainedWeights(folder, files[step])


def validated_weights(checkpoint: Snapshot) -> dict[str, Tensor]:
    """Those that validation saw: the average, where there is one."""
    tensors = checkpoint.tensors
    return {
        name.removeprefix(part): tensors[name]
        for part in ("model/", "average/")
        for name in tensors
        if name.startswith(part)
    }


def each_run(address: str, cache_dir: str = _CACHE_DIR) -> list[str]:
    """The addresses of a run's folds, or else its own."""
    return [join(address, name) for name in readable(address, lambda each: [each.folds_file], cache_dir).folds()] or [
        address
    ]


def begun_runs(address: str) -> list[str]:
    """The same, but refused if a fold has not begun."""
    runs = each_run(address)
    folders = [readable(run, lambda each: [each.summary_file]) for run in runs]
    if runs != [address] and not all(folder.is_run() for folder in folders):
        done = [run for run, folder in zip(runs, folders, strict=True) if folder.finished_summary()]
        others = f", or name only what has finished: {' '.join(done)}" if done else ""
        names = ", ".join(base_name(run) for run in runs if run not in done)
        raise UserError(
            f"{address} is unfinished: of its {len(runs)} folds, {names} did not finish. Run train again{others}."
        )
    return runs
