"""The end of a run: the summary on every replica, and the result files on the one that writes."""

from pathlib import Path
from typing import Any

from dualtrain.atomic import write_json
from dualtrain.backends.exchange import gather_json
from dualtrain.memory.host_watch import HostWatch
from dualtrain.reporting.console import say, warn
from dualtrain.reporting.predictions import write_predictions
from dualtrain.training.checkpoints import checksum, save_tensors
from dualtrain.training.folder import RunFolder
from dualtrain.training.loop import Loop
from dualtrain.training.machines import on_writer
from dualtrain.training.stopping import ADVICE


def conclude(loop: Loop, reason: str | None, folder: RunFolder | None, watch: HostWatch) -> dict[str, Any]:
    progress = loop.state.progress
    watch.sample()
    mine = [checksum(loop.state.weights()), loop.step.peak_bytes() or 0, watch.peak_bytes]
    checksums, device_peaks, host_peaks = zip(*gather_json(loop.backend, mine), strict=True)
    summary = {
        "status": "stopped" if reason else "finished",
        "stop_reason": reason,
        "step": progress.step,
        "total_steps": loop.schedule.total_steps,
        "metrics": progress.metrics,
        "best_step": progress.best_step,
        "dropped_steps": progress.dropped_steps,
        "unreadable_reads": progress.unreadable_reads,
        "images_per_second": progress.images_per_second,
        "peak_device_bytes": max(device_peaks) or None,
        "peak_host_bytes": max(host_peaks),
        "replica_checksums": list(checksums),
    }
    # All wait for the files, which the caller may go on to read, and all hear of a full disk.
    on_writer(loop.backend, lambda: _write_results(folder, loop, summary) if folder else None)
    return summary


def _write_results(folder: RunFolder, loop: Loop, summary: dict[str, Any]) -> None:
    step, reason = summary["step"], summary["stop_reason"]
    if len(set(summary["replica_checksums"])) > 1:
        warn("The replicas ended with different weights; those of rank 0 are saved.")
    if loop.checkpoints is not None:
        loop.checkpoints.wait()
    if reason is None:
        save_tensors(folder.weights_file, loop.state.weights(), {"format": "pt"})
        _write_validation(folder.predictions_file, loop)
    write_json(folder.summary_file, summary)  # Last, so that `finished` vouches for the other files.
    folder.publish()
    if reason is None:
        say(f"Finished {loop.job.recipe.run.dir} at step {step}.")
    else:
        say(f"Stopped at step {step} ({reason}), with a checkpoint. {ADVICE[reason]}")


def _write_validation(path: Path, loop: Loop) -> None:
    labels = loop.job.labels
    if loop.scores is not None:
        ids = loop.job.dataset.ids.take(labels.validation).to_pylist()
        write_predictions(path, ids, labels.classes, loop.scores.probabilities(labels.class_counts))
