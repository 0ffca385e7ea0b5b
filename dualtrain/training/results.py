"""The end of a run: the summary on every replica, and the result files on the one that writes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dualtrain.backends.exchange import gather_json, on_writer
from dualtrain.console import say, tell, warn
from dualtrain.loading.cropping import Cropping
from dualtrain.models.lora import merged
from dualtrain.runs.checkpoints import Snapshot, checksum, read_checkpoint
from dualtrain.runs.claiming import drop_checkpoints
from dualtrain.runs.folder import RunFolder, list_checkpoints
from dualtrain.runs.gallery import save_gallery
from dualtrain.runs.image_rows import by_row, image_predictions, image_rows
from dualtrain.runs.metrics_log import nulled
from dualtrain.runs.predictions import write_predictions, write_table
from dualtrain.runs.report import write_report
from dualtrain.runs.review import Explained, illustrated_review, review
from dualtrain.runs.truth import write_truth
from dualtrain.runs.weights import save_weights
from dualtrain.system.host_budget import host_budget_bytes
from dualtrain.system.host_watch import HostWatch
from dualtrain.system.outputs import RUN, write_json
from dualtrain.training.heat_maps import Explainer
from dualtrain.training.ineffective_keys import ineffective_in_the_end
from dualtrain.training.job import Job
from dualtrain.training.loop import Loop
from dualtrain.training.startup import share
from dualtrain.training.stopping import ADVICE
from dualtrain.units import format_metrics


def settle(loop: Loop, final_weights: str, folder: RunFolder | None) -> str | None:
    """Put the final weights in place, with their validation. Returns why that was cut short, if it was."""
    validator, progress = loop.validator, loop.state.progress
    goes_back = final_weights == "best" and progress.best_step not in (None, progress.step)
    is_chosen = final_weights == "best"
    if goes_back and (best := share(loop.backend, _best_weights(loop, folder) if folder else None)):
        loop.state.restore_weights(best)
        loop.backend.end_step()
        loop.validation = None
    elif goes_back:
        is_chosen = False
    needs_validation = len(validator.labels.validation) or validator.labels.task.uses_gallery
    if loop.validation is None and needs_validation and not loop.validate():
        return loop.flags.reason
    if final_weights == "best" and loop.validation is not None:
        held_out = loop.state.held_out_scores if is_chosen else loop.validation.scores
        if held_out is not None:
            loop.validation = validator.cross_fitted(loop.validation, held_out)
        else:  # The results are rebuilt from weights alone. The last epoch's figures are the ones that nothing chose.
            untuned = {name: value for name, value in progress.metrics.items() if name != "threshold"}
            loop.validation = replace(loop.validation, metrics=loop.validation.metrics | untuned)
    return None


def _best_weights(loop: Loop, folder: RunFolder) -> Snapshot | None:
    step = loop.state.progress.best_step or 0
    try:
        tensors = read_checkpoint(list_checkpoints(folder.checkpoints)[step], folder.run_id()).tensors
    except (KeyError, ValueError):
        warn(f"The best checkpoint, of step {step}, is gone or damaged: the last weights are kept instead.")
        return None
    return Snapshot({name: tensor for name, tensor in tensors.items() if name.startswith(("model/", "average/"))}, {})


def conclude(job: Job, loop: Loop, reason: str | None, folder: RunFolder | None, watch: HostWatch) -> dict[str, Any]:
    progress = loop.state.progress
    watch.sample()
    loop.divergence.check_weights(weights := loop.state.weights())
    if reason is None and loop.validation is not None:
        loop.divergence.check_final_validation(loop.validation.finite)
    mine = [checksum(weights), loop.phases.peak_bytes() or 0, watch.peak_bytes]
    del weights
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
    on_writer(loop.backend, lambda: _write_results(folder, job, loop, summary, watch) if folder else None)
    return summary


def _write_results(folder: RunFolder, job: Job, loop: Loop, summary: dict[str, Any], watch: HostWatch) -> None:
    step, reason = summary["step"], summary["stop_reason"]
    if len(set(summary["replica_checksums"])) > 1:
        warn("The replicas ended with different weights; those of rank 0 are saved.")
    if loop.checkpoints is not None:
        loop.checkpoints.wait()
    if reason is None:
        save_weights(folder, weights := merged(loop.state.weights(averaged=True)), step)
        spare = loop.flags.seconds_left, host_budget_bytes(job.recipe.hardware) - watch.peak_bytes
        explainer = Explainer(job.recipe.stage_recipes()[-1], job.dataset, job.labels, weights, loop.backend, *spare)
        explains = job.recipe.run.report and job.labels.task.has_own_rows and not job.labels.encoding.has_decoder
        # The explainer sees one chunk of a bag, which says little of a head that has learned from all of it.
        explains = explains and not job.phase_models[-1].takes_whole_bags
        _write_validation(folder, job, loop, explainer if explains else lambda _: iter(()))
    if job.recipe.run.report:
        write_report(folder.report_file, [(folder, summary)])
    write_json(folder.summary_file, summary)  # Last, so that `finished` vouches for the other files.
    folder.publish()
    if reason is None:
        if job.recipe.run.drop_checkpoints:
            drop_checkpoints(folder)
        ineffective = ineffective_in_the_end(job.recipe, loop.state.progress, summary["total_steps"])
        tell(_warnings(loop), job.as_notes(ineffective))
        if loop.validation and loop.validation.held_out is not None:
            say(
                f"Validation, with the choice of the best epoch cross-fitted: {format_metrics(loop.validation.metrics)}"
            )
        early = ", since validation no longer improved" if step < summary["total_steps"] else ""
        say(f"Finished {job.recipe.run.dir} at step {step}{early}.")
    else:
        say(f"Stopped at step {step} ({reason}), with a checkpoint. {ADVICE[reason]}")


def _write_validation(folder: RunFolder, job: Job, loop: Loop, explained: Explained) -> None:
    if (validation := loop.validation) is None:
        return
    if validation.gallery is not None:
        save_gallery(folder, validation.gallery)
    if len(validation.scores):
        validator, readable = loop.validator, validation.readable
        write_predictions(folder.predictions_file, validator.predictions(validation))
        if validation.image_scores is not None:
            write_table(folder.image_predictions_file, _image_predictions(job, validation.image_scores), RUN)
        write_truth(folder, validator.cases, readable, validation.held_out)
        evaluator, scores = validator.evaluator(readable), validation.scores[readable]
        analysis = evaluator.analyse(scores, scores if validation.held_out is None else validation.held_out[readable])
        cases, cropping = evaluator.cases, Cropping.of(job.recipe.stage_recipes()[-1])
        ids, masks = cases.ids.tolist(), (validation.masks, job.dataset.packing.masking)
        if job.labels.task.has_own_rows:
            content = review(analysis, ids, job.dataset, cases.samples, cropping, explained, *masks)
        else:
            content = illustrated_review(job.labels.task, evaluator, scores, analysis, job.dataset)
        write_json(folder.review_file, content)


def _image_predictions(job: Job, scores: np.ndarray) -> pa.Table:
    dataset, samples, task = job.dataset, job.labels.validation, job.labels.encoding.image_task
    assert task is not None
    bags = [dataset.files_of(sample) for sample in samples]
    rows = image_rows(dataset.packing, dataset.ids.take(samples).to_pylist(), bags)
    return image_predictions(task, rows, by_row(bags, scores))


def _warnings(loop: Loop) -> Iterator[str]:
    progress = loop.state.progress
    if progress.dropped_steps > progress.step / 10:
        yield (
            f"{progress.dropped_steps:,} of the {progress.step:,} steps were not finite and were dropped. Lower "
            "train.lr, or set train.clip_grad."
        )
    if (
        loop.validation
        and len(scores := loop.validation.scores[loop.validation.readable]) > 1
        and (scores == scores[0]).all()
    ):
        yield (
            "The model gives every validation sample the same scores, so it has learned nothing. Lower train.lr, and "
            "check the images."
        )
