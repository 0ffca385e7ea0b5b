"""Finding a run's files for reading, here or in a bucket."""

from collections.abc import Callable
from pathlib import Path

from dualtrain.data.addresses import is_remote, join
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware
from dualtrain.training.folder import RunFolder
from dualtrain.training.mirror import READ, Mirror


def readable(address: str, files: Callable[[RunFolder], list[Path]]) -> RunFolder:
    """Of a run in a bucket, a local copy of run.json and these files."""
    if not is_remote(address):
        return RunFolder(address)
    mirror = Mirror(address, Hardware().cache_dir, READ)
    mirror.fetch(mirror.folder.card_file, *files(mirror.folder))
    return mirror.folder


def finished_run(address: str) -> RunFolder:
    folder = readable(address, lambda each: [each.weights_file, each.summary_file, each.gallery_file, each.folds_file])
    if folds := folder.folds():
        raise UserError(f"{address} holds {len(folds)} folds: name one, such as {join(address, folds[0])}.")
    folder.card()
    if not folder.weights_file.is_file():
        raise UserError(f"{address} has no {folder.weights_file.name} yet. Run train again to finish it.")
    return folder


def each_run(address: str) -> list[str]:
    """The addresses of a run's folds, or else its own."""
    return [join(address, name) for name in readable(address, lambda each: [each.folds_file]).folds()] or [address]
