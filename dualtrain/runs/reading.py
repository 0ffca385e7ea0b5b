"""Finding a run's files for reading, here or in a bucket."""

from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from dualtrain.console import warn
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware
from dualtrain.runs.checkpoints import list_checkpoints, read_newest
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.mirror import READ, Mirror
from dualtrain.storage.addresses import is_remote, join


def readable(address: str, files: Callable[[RunFolder], list[Path]]) -> RunFolder:
    """Of a run in a bucket, a local copy of run.json and these files."""
    if not is_remote(address):
        return RunFolder(address)
    mirror = Mirror(address, Hardware().cache_dir, READ)
    mirror.fetch(mirror.folder.card_file, *files(mirror.folder))
    return mirror.folder


def trained_run(address: str) -> tuple[RunFolder, Path]:
    """With the file of its weights: the final ones or, until it finishes, a checkpoint."""
    folder = readable(address, lambda each: [each.weights_file, each.summary_file, each.gallery_file, each.folds_file])
    if folds := folder.folds():
        raise UserError(f"{address} holds {len(folds)} folds: name one, such as {join(address, folds[0])}.")
    folder.card()
    if folder.weights_file.is_file():
        return folder, folder.weights_file
    finished = folder.summary_file.exists() and folder.read_json(folder.summary_file).get("status") == "finished"
    newest = None if finished or folder.recipe().task.kind == "retrieval" else read_newest(folder.checkpoints)
    if newest is None:
        raise UserError(f"{address} has no {folder.weights_file.name} yet. Run train again to finish it.")
    progress, files = newest.outline["progress"], list_checkpoints(folder.checkpoints)
    step = progress["best_step"] if progress["best_step"] in files else progress["step"]
    warn(f"{address} has not finished: using its checkpoint of step {step}.")
    return folder, files[step]


def read_weights(path: Path) -> dict[str, Tensor]:
    """Of a checkpoint, those that validation saw."""
    tensors = load_file(path)
    parts = [name for part in ("model/", "average/") for name in tensors if name.startswith(part)]
    return {name.partition("/")[2]: tensors[name] for name in parts} or tensors


def each_run(address: str) -> list[str]:
    """The addresses of a run's folds, or else its own."""
    return [join(address, name) for name in readable(address, lambda each: [each.folds_file]).folds()] or [address]
