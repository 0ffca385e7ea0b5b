"""Taking a run folder into use, and carrying `run.resume_from` into it."""

import secrets
import shutil
from contextlib import ExitStack
from typing import Any

from dualtrain.console import say, warn
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.checkpoints import list_checkpoints
from dualtrain.runs.folder import DataCard, RunFolder
from dualtrain.runs.mirror import WRITTEN, Mirror
from dualtrain.storage.addresses import absolute, is_remote
from dualtrain.storage.atomic import replacing


class Claim:
    def __init__(self, recipe: Recipe, card: DataCard, resources: ExitStack) -> None:
        self._recipe, self._card, self._resources = recipe, card, resources
        self.folder: RunFolder | None = None
        """Set by `take`."""

    def take(self) -> dict[str, Any] | None:
        """Claim the folder until the resources close. Returns the summary if the run is finished."""
        recipe = self._recipe
        if is_remote(recipe.run.dir):
            self.folder = self._open_bucket(Mirror(recipe.run.dir, recipe.hardware.cache_dir, WRITTEN))
        else:
            self.folder = self._open_local(RunFolder(recipe.run.dir))
        if summary := self.folder.finished_summary():
            say(f"{self.folder.address} is already finished, at step {summary['step']}. Nothing to do.")
        return summary

    def _open_local(self, folder: RunFolder) -> RunFolder:
        folder.check_continues(self._recipe, self._card)
        if not folder.finished_summary():
            earlier = self._earlier_folder(folder)
            self._resources.enter_context(folder.claimed())
            folder.check_continues(self._recipe, self._card)  # Again, now that nobody else can change it.
            self._go_on_from(earlier, folder)
        return folder

    def _open_bucket(self, mirror: Mirror) -> RunFolder:
        folder = mirror.folder
        self._resources.enter_context(folder.claimed())
        mirror.fetch_all()
        folder.check_continues(self._recipe, self._card)
        if not folder.finished_summary():
            earlier = self._earlier_folder(folder)
            mirror.take_over()
            folder.publish = mirror.send
            self._go_on_from(earlier, folder)
        return folder

    def _go_on_from(self, earlier: RunFolder | None, folder: RunFolder) -> None:
        if earlier is not None and (earlier.finished_summary() or earlier.newest_step() > folder.newest_step()):
            folder.begin(self._recipe, self._card)
            _carry(earlier, folder)
            folder.publish()

    def _earlier_folder(self, folder: RunFolder) -> RunFolder | None:
        recipe, address = self._recipe, self._recipe.run.resume_from
        if address is None or absolute(address) == absolute(folder.address):
            return None
        earlier = RunFolder(address)
        if is_remote(address):
            mirror = Mirror(address, recipe.hardware.cache_dir, f"carried/{secrets.token_hex(8)}")
            self._resources.callback(shutil.rmtree, mirror.folder.path.parent, ignore_errors=True)
            mirror.fetch_all()
            earlier = mirror.folder
        if not earlier.is_run():
            fault = f"run.resume_from: {earlier.address} is not a run folder"
            if folder.newest_step() < 0:
                raise UserError(f"{fault}. Name the one that holds run.json.")
            warn(f"{fault}; going on from the checkpoints in {folder.address}.")
            return None
        try:
            earlier.check_continues(recipe, self._card)
        except UserError as error:
            raise UserError(f"run.resume_from: {error}".replace("set a new run.dir", "unset run.resume_from")) from None
        if max(earlier.newest_step(), folder.newest_step()) < 0 and not earlier.finished_summary():
            raise UserError(f"run.resume_from: {earlier.address} holds no checkpoint. Unset it to train afresh.")
        return earlier


def _carry(earlier: RunFolder, folder: RunFolder) -> None:
    """The newest checkpoint and then the summary come last, so that a copy which is cut short is made again."""
    results = [path for path in earlier.results if path != earlier.summary_file]
    for source in (*results, *list_checkpoints(earlier.checkpoints).values(), earlier.summary_file):
        try:
            original = source.open("rb")
        except FileNotFoundError:
            continue
        except OSError as error:
            raise UserError(f"run.resume_from: can't read {source}: {error.strerror}.") from None
        with original, replacing(folder.path / source.relative_to(earlier.path)) as path, path.open("wb") as copy:
            shutil.copyfileobj(original, copy, 2**20)
