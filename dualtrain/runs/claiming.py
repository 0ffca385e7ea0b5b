"""Taking a run folder into use, and carrying `run.resume_from` into it."""

import secrets
import shutil
from contextlib import ExitStack
from typing import Any

from dualtrain.console import say, warn
from dualtrain.errors import UserError
from dualtrain.runs.checkpoints import steps_to_extend_from
from dualtrain.runs.continuing import Intent, check_continues
from dualtrain.runs.extending import carry_before_decay, is_shorter, rewind
from dualtrain.runs.folder import RunFolder, list_checkpoints
from dualtrain.runs.mirror import WRITTEN, Mirror
from dualtrain.runs.repairing import damaged_results, marked_run_ids
from dualtrain.runs.report import KIND as REPORT
from dualtrain.system.addresses import absolute, is_remote
from dualtrain.system.outputs import RUN, Written


class Claim:
    def __init__(self, intent: Intent, resources: ExitStack) -> None:
        self._intent, self._recipe, self._resources = intent, intent.recipe, resources
        self.folder: RunFolder | None = None
        """Set by `take`."""

    def take(self, validated: list[str]) -> dict[str, Any] | None:
        """Claim the folder until the resources close. Returns the summary if the run is finished, and whole.

        `validated` are the ids of its validation samples.
        """
        run = self._recipe.run
        mirror = Mirror(run.dir, self._recipe.hardware.cache_dir, WRITTEN) if is_remote(run.dir) else None
        self.folder = folder = mirror.folder if mirror else RunFolder(run.dir)
        if mirror:
            self._resources.enter_context(folder.claimed())
            mirror.fetch_all()
        self._check(folder)
        summary = None if is_shorter(folder, self._recipe) else _whole_summary(folder, validated)
        if not summary or (run.drop_checkpoints and folder.newest_step() >= 0):
            earlier = None if summary else self._earlier_folder(folder)
            if mirror:
                mirror.take_over()
                folder.publish = mirror.send
            else:
                self._resources.enter_context(folder.claimed())
                check_continues(folder, self._intent)  # Again, now that nobody else can change it.
            if is_shorter(folder, self._recipe):
                say(f"Extending {folder.address} to {self._recipe.train.epochs} epochs.")
                rewind(folder)
                self._intent.begin(folder, self._intent.digest)
            if self._go_on_from(earlier, folder):
                summary = _whole_summary(folder, validated)
        if summary:
            dropped = run.drop_checkpoints and drop_checkpoints(folder)
            say(
                f"{folder.address} is already finished, at step {summary['step']}. "
                f"{'Its checkpoints are deleted' if dropped else 'Nothing to do'}."
            )
        return summary

    def _check(self, folder: RunFolder) -> None:
        try:
            if folder.is_run():
                folder.read_json(folder.card_file)
        except UserError:
            if marked_run_ids(folder) != {self._intent.digest}:
                raise
            warn(
                f"{folder.address}/{folder.card_file.name} is damaged. The weights show that it is this run's, so it "
                "is written again."
            )
            with folder.claimed():
                self._intent.begin(folder, self._intent.digest)
        check_continues(folder, self._intent)

    def _go_on_from(self, earlier: RunFolder | None, folder: RunFolder) -> bool:
        if earlier is None:
            return False
        if is_shorter(earlier, self._recipe):
            if max(steps_to_extend_from(earlier.checkpoints), default=-1) <= folder.newest_step():
                return False
            self._intent.begin(folder, self._intent.digest)
            carry_before_decay(earlier, folder)
        elif earlier.finished_summary() or earlier.newest_step() > folder.newest_step():
            self._intent.begin(folder, earlier.run_id())
            _carry(earlier, folder)
        else:
            return False
        folder.publish()
        return True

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
            check_continues(earlier, self._intent)
        except UserError as error:
            raise UserError(f"run.resume_from: {error}".replace("set a new run.dir", "unset run.resume_from")) from None
        if max(earlier.newest_step(), folder.newest_step()) < 0 and not earlier.finished_summary():
            raise UserError(f"run.resume_from: {earlier.address} holds no checkpoint. Unset it to train afresh.")
        return earlier


def drop_checkpoints(folder: RunFolder) -> bool:
    """Delete a finished run's checkpoints. False if it had none."""
    paths = list_checkpoints(folder.checkpoints).values()
    for path in paths:
        Written(folder.path).remove(path)
    if paths:
        folder.publish()
    return bool(paths)


def _whole_summary(folder: RunFolder, validated: list[str]) -> dict[str, Any] | None:
    """None also for a finished run whose results are to be written again."""
    if (summary := folder.finished_summary()) is None:
        if (
            folder.weights_file.exists()
            and folder.newest_step() < 0
            and folder.weights_file in damaged_results(folder, validated)
        ):
            raise _beyond_repair(folder)
        return None
    if not (damaged := damaged_results(folder, validated)):
        return summary
    if folder.weights_file in damaged and folder.newest_step() < 0:
        raise _beyond_repair(folder)
    warn(
        f"{' and '.join(path.name for path in damaged)} of {folder.address}: missing or damaged, and now written again."
    )
    return None


def _beyond_repair(folder: RunFolder) -> UserError:
    return UserError(
        f"{folder.address}/{folder.weights_file.name} is missing or damaged, and no checkpoint is left to rebuild it "
        "from. Restore it, or set a new run.dir."
    )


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
        target, kind = folder.path / source.relative_to(earlier.path), REPORT if source == earlier.report_file else RUN
        with original, Written(folder.path).replacing(target, kind) as path, path.open("wb") as copy:
            shutil.copyfileobj(original, copy, 2**20)
