"""Taking a run folder into use, and carrying `run.resume_from` into it."""

import shutil
from contextlib import ExitStack
from typing import Any

from dualtrain.atomic import replacing
from dualtrain.errors import UserError
from dualtrain.reporting.console import say, warn
from dualtrain.training.checkpoints import list_checkpoints
from dualtrain.training.folder import RunFolder
from dualtrain.training.job import Job


def open_run(folder: RunFolder, job: Job, resources: ExitStack) -> dict[str, Any] | None:
    """Claim the folder until `resources` close. Returns the summary if the run is finished."""
    folder.check_continues(job.recipe, job.card)
    if not folder.finished_summary():
        earlier = _earlier_folder(job, folder)
        resources.enter_context(folder.claimed())
        folder.check_continues(job.recipe, job.card)  # Again, now that nobody else can change it.
        if earlier is not None and (earlier.finished_summary() or earlier.newest_step() > folder.newest_step()):
            folder.begin(job.recipe, job.card)
            _carry(earlier, folder)
    if summary := folder.finished_summary():
        say(f"{folder.path} is already finished, at step {summary['step']}. Nothing to do.")
    return summary


def _earlier_folder(job: Job, folder: RunFolder) -> RunFolder | None:
    if job.recipe.run.resume_from is None:
        return None
    earlier = RunFolder(job.recipe.run.resume_from)
    if not earlier.is_run():
        if folder.newest_step() < 0:
            raise UserError(f"run.resume_from: {earlier.path} is not a run folder. Name the one that holds run.json.")
        warn(f"run.resume_from: {earlier.path} is not a run folder; going on from the checkpoints in {folder.path}.")
        return None
    if earlier.path.resolve() == folder.path.resolve():
        return None
    try:
        earlier.check_continues(job.recipe, job.card)
    except UserError as error:
        raise UserError(f"run.resume_from: {error}".replace("set a new run.dir", "unset run.resume_from")) from None
    if max(earlier.newest_step(), folder.newest_step()) < 0 and not earlier.finished_summary():
        raise UserError(f"run.resume_from: {earlier.checkpoints} holds no checkpoint. Unset it to train afresh.")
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
