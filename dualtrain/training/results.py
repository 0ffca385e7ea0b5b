"""The end of a run: the summary on every replica, and the result files on the one that writes."""

from typing import Any

from dualtrain.backends.exchange import gather_json, on_writer
from dualtrain.console import say, warn
from dualtrain.host.watch import HostWatch
from dualtrain.runs.checkpoints import Snapshot, checksum, list_checkpoints, read_checkpoint, save_tensors
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.gallery import save_gallery
from dualtrain.runs.metrics_log import nulled
from dualtrain.runs.mistakes import review
from dualtrain.runs.predictions import write_predictions
from dualtrain.runs.report import write_report
from dualtrain.storage.atomic import write_json
from dualtrain.training.job import Job
from dualtrain.training.loop import Loop
from dualtrain.training.startup import share
from dualtrain.training.stopping import ADVICE
from dualtrain.training.validation import ValidationResult


def settle(loop: Loop, final_weights: str, folder: RunFolder | None) -> str | None:
    """Put the final weights in place, with their validation. Returns why that was cut short, if it was."""
    validator, progress = loop.validator, loop.state.progress
    goes_back = final_weights == "best" and progress.best_step not in (None, progress.step)
    if goes_back and (best := share(loop.backend, _best_weights(loop, folder) if folder else None)):
        loop.state.restore_weights(best)
        loop.backend.end_step()
        loop.validation = None
    if loop.validation is None and (len(validator.labels.validation) or validator.task.kind == "retrieval"):
        return None if loop.validate() else loop.flags.reason
    return None


def _best_weights(loop: Loop, folder: RunFolder) -> Snapshot | None:
    step = loop.state.progress.best_step or 0
    try:
        tensors = read_checkpoint(list_checkpoints(folder.checkpoints)[step]).tensors
    except (KeyError, ValueError):
        warn(f"The best checkpoint, of step {step}, is gone or damaged: the last weights are kept instead.")
        return None
    return Snapshot({name: tensor for name, tensor in tensors.items() if not name.startswith("optimizer/")}, {})


def conclude(job: Job, loop: Loop, reason: str | None, folder: RunFolder | None, watch: HostWatch) -> dict[str, Any]:
    progress = loop.state.progress
    watch.sample()
    mine = [checksum(loop.state.weights()), loop.phases.peak_bytes() or 0, watch.peak_bytes]
    checksums, device_peaks, host_peaks = zip(*gather_json(loop.backend, mine), strict=True)
    summary = {
        "status": "stopped" if reason else "finished",
        "stop_reason": reason,
        "step": progress.step,
        "total_steps": loop.schedule.total_steps,
        "metrics": nulled(loop.validation.metrics) if loop.validation and not reason else progress.metrics,
        "best_step": progress.best_step,
        "dropped_steps": progress.dropped_steps,
        "unreadable_reads": progress.unreadable_reads,
        "images_per_second": progress.images_per_second,
        "seconds": {purpose: round(seconds, 3) for purpose, seconds in progress.seconds.items()},
        "energy_joules": progress.energy_joules,
        "peak_device_bytes": max(device_peaks) or None,
        "peak_host_bytes": max(host_peaks),
        "replica_checksums": list(checksums),
    }
    # All wait for the files, which the caller may go on to read, and all hear of a full disk.
    on_writer(loop.backend, lambda: _write_results(folder, job, loop, summary) if folder else None)
    return summary


def _write_results(folder: RunFolder, job: Job, loop: Loop, summary: dict[str, Any]) -> None:
    step, reason = summary["step"], summary["stop_reason"]
    if len(set(summary["replica_checksums"])) > 1:
        warn("The replicas ended with different weights; those of rank 0 are saved.")
    if loop.checkpoints is not None:
        loop.checkpoints.wait()
    if reason is None:
        save_tensors(folder.weights_file, loop.state.weights(averaged=True), {"format": "pt"})
        _write_validation(folder, job, loop.validation)
    if job.recipe.run.report:
        write_report(folder.report_file, [(folder, summary)])
    write_json(folder.summary_file, summary)  # Last, so that `finished` vouches for the other files.
    folder.publish()
    if reason is None:
        early = ", since validation no longer improved" if step < summary["total_steps"] else ""
        say(f"Finished {job.recipe.run.dir} at step {step}{early}.")
    else:
        say(f"Stopped at step {step} ({reason}), with a checkpoint. {ADVICE[reason]}")


def _write_validation(folder: RunFolder, job: Job, validation: ValidationResult | None) -> None:
    if validation is None:
        return
    if validation.gallery is not None:
        save_gallery(folder.gallery_file, validation.gallery)
    if validation.predictions is not None:
        write_predictions(folder.predictions_file, validation.predictions)
        assert validation.truth is not None and validation.errors is not None
        rows = validation.predictions, validation.truth, validation.errors
        confuses = job.recipe.task.kind in ("multiclass", "binary")
        write_json(folder.review_file, review(*rows, job.dataset, job.labels.validation, confuses))
