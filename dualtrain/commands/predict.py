"""`dualtrain.predict`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.data.class_names import read_classes
from dualtrain.data.tables.cells import refuse_blanks
from dualtrain.dataframes import Frame, Tabular
from dualtrain.errors import UserError, quoted
from dualtrain.inference.destination import PREDICTIONS, predictions_file
from dualtrain.inference.ensemble import Ensemble
from dualtrain.inference.inputs import RawOptions
from dualtrain.inference.job import InferenceJob, Outputs, scoring_hardware
from dualtrain.inference.masks import MaskJob, check_destination, write_masks
from dualtrain.inference.rows import Rows, choose_rows
from dualtrain.inference.submission import Submission
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.schema import Hardware
from dualtrain.recipe.values import ImageSizeLike, listed
from dualtrain.runs.image_rows import by_row, image_predictions, image_rows, images_file
from dualtrain.runs.predictions import write_table
from dualtrain.system.addresses import check_paths, check_tables
from dualtrain.tasks.base import Gallery, Task
from dualtrain.tasks.predictions import NO_PREDICTIONS
from dualtrain.tasks.vector import vector_task


@dataclass(frozen=True)
class PredictResult(Tabular):
    """The table of predictions that `predict` made."""

    path: Path | None
    samples: int
    """The rows written, or the masks."""
    unreadable: list[str]
    """The ids of the samples that could not be read. Their rows are blank, unless `fill_unreadable` was set."""
    _rows: pa.Table = field(default_factory=NO_PREDICTIONS.to_arrow, repr=False, compare=False)
    of_masks: bool = field(default=False, repr=False)
    """Whether the runs predict masks."""
    images: pa.Table | None = field(default=None, repr=False, compare=False)
    """For runs with `data.image_label`, a row for each image of each bag."""
    images_path: Path | None = field(default=None, repr=False)
    """Where those were written: NAME.images.csv, beside NAME.csv."""

    def to_arrow(self) -> pa.Table:
        return self._rows


@naming_plugin_lines()
def predict(
    run: str | Path | Sequence[str | Path],
    input: str | Path | Frame,
    out: str | Path | None = None,
    *,
    images: str | Path | None = None,
    image_column: str | None = None,
    roi_masks: str | Path | None = None,
    roi_run: str | Path | None = None,
    table: str | Path | Frame | None = None,
    flips: str | None = None,
    image_size: ImageSizeLike | None = None,
    pool_by: str | Sequence[str] = (),
    pool: str | None = None,
    threshold: float | str | None = None,
    like: str | Path | Frame | None = None,
    gallery: str | Path | None = None,
    fill_unreadable: bool = False,
    plugins: Plugins = (),
    backend: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
) -> PredictResult:
    """Predict with finished runs, or a saved blend, on shards, a folder of images, one image, or a table.

    Raw images go through each run's own packing steps, so its model sees them as it did in training. The keywords
    are the options of `dualtrain predict`.
    """
    check_paths(out=out, images=images, roi_masks=roi_masks, roi_run=roi_run, gallery=gallery)
    check_tables(input=input, table=table, like=like)
    hardware, files = scoring_hardware(backend, precision, micro_batch, "predict"), load_plugins(plugins)
    ensemble = Ensemble.open(run, flips, image_size)
    task, settings = ensemble.task, ensemble.settings
    raw = RawOptions(images, image_column, roi_masks, roi_run, table, skips_views=fill_unreadable)
    if settings.has_masks:
        if pool_by or pool or threshold is not None or like is not None or gallery or fill_unreadable:
            raise UserError(
                "--pool-by, --pool, --threshold, --like, --gallery and --fill-unreadable don't apply to masks."
            )
        masks = MaskJob(ensemble.on(input, raw), hardware)
        path = (
            None
            if out is None
            else check_destination(out, masks.job.source.ids.to_pylist(), [*listed(run), input, images])
        )
        return choose_launcher(hardware).launch(partial(with_plugins, files, partial(_predict_masks, masks, path)))
    columns = pool_by.split(",") if isinstance(pool_by, str) else list(pool_by)
    submission = None if like is None else Submission.read(like)
    if (pool or settings.pool) not in ("mean", "max"):
        raise UserError(f"--pool is {pool!r}: expected mean or max.")
    if columns and not task.averages_scores:
        raise UserError(f"--pool-by does not apply to a {task.kind} run.")
    if fill_unreadable and not task.has_own_rows:
        raise UserError(f"--fill-unreadable does not apply to a {task.kind} run.")
    if gallery and not task.uses_gallery:
        raise UserError(f"--gallery does not apply to a {task.kind} run.")
    given = [*listed(run), input, table, like, gallery]
    destination = None if out is None else predictions_file(out, given)
    if (image_task := ensemble.image_task()) and destination:
        predictions_file(images_file(destination), given)
    launcher = choose_launcher(hardware)
    inference_job = replace(ensemble.on(input, raw), image_task=image_task)
    work = _Work(
        ensemble=ensemble,
        inference_job=inference_job,
        gallery=None if gallery is None else _labelled(ensemble, str(gallery)),
        rows=choose_rows(
            inference_job.source,
            [name.strip() for name in columns],
            submission,
            settings.pool_by if task.averages_scores else None,
        ),
        pool=pool or settings.pool,
        threshold=ensemble.threshold(threshold),
        like=submission,
        sources=submission.sources(vector_task(task, "--like"), threshold is not None) if submission else [],
        out=destination,
        fills=fill_unreadable,
    )
    if threshold == "saved" and settings.pool_by and work.rows.pools is None:
        raise UserError(
            "The saved threshold was tuned on groups, and these rows are single samples. Add --pool-by "
            f"{','.join(settings.pool_by)}, or give a number in --threshold."
        )
    return launcher.launch(partial(with_plugins, files, partial(work.run, hardware)))


def _predict_masks(masks: MaskJob, out: Path | None, backend: Backend) -> PredictResult:
    rows, unreadable = write_masks(masks, out, backend)
    return PredictResult(out, len(rows), unreadable, rows, of_masks=True)


def _labelled(ensemble: Ensemble, address: str) -> tuple[InferenceJob, list[str], np.ndarray]:
    inference_job, (label,) = ensemble.on(address, RawOptions()), listed(ensemble.runs[0].recipe.data.label)
    names, identities = read_classes(inference_job.source.column(label))
    refuse_blanks(inference_job.source, identities < 0, label, "--gallery")
    return inference_job, names, identities


@dataclass(frozen=True)
class _Work:
    ensemble: Ensemble
    inference_job: InferenceJob
    gallery: tuple[InferenceJob, list[str], np.ndarray] | None
    rows: Rows
    pool: str
    threshold: float
    like: Submission | None
    sources: list[int | str | None]
    out: Path | None
    fills: bool

    def run(self, hardware: Hardware, backend: Backend) -> PredictResult:
        task, galleries = self._galleries(hardware, backend)
        outputs = self.inference_job.outputs(hardware, backend, features=task.uses_gallery)
        scores = self._scores(outputs, galleries)
        table = task.predictions(self.ensemble.settings, self.rows.ids, scores, self.threshold)
        rows = self.like.filled(table, self.rows.chosen or [], self.sources) if self.like else table.to_arrow()
        if self.out is not None:
            on_writer(backend, partial(write_table, self.out, rows, PREDICTIONS, self.like is not None))
        result = PredictResult(self.out, len(rows), self.inference_job.unreadable(outputs.readable), rows)
        if outputs.images is None:
            return result
        images, path = self._image_rows(outputs.images, outputs.readable, backend), self.out and images_file(self.out)
        if path is not None:
            on_writer(backend, partial(write_table, path, images, PREDICTIONS))
        return replace(result, images=images, images_path=path)

    def _image_rows(self, scores: np.ndarray, readable: np.ndarray, backend: Backend) -> pa.Table:
        job, task = self.inference_job, self.inference_job.image_task
        assert task is not None
        bags = job.files(backend)
        own = by_row(bags, np.where(readable[:, None, None], scores, np.nan))
        if self.fills:
            own[np.isnan(own).all(1)] = task.prior
        rows = image_rows(self.ensemble.runs[0].packing, job.source.ids.to_pylist(), bags)
        return image_predictions(task, rows, own)

    def _galleries(self, hardware: Hardware, backend: Backend) -> tuple[Task, list[Gallery]]:
        """With `--gallery`, the task's names are that one's identities."""
        if self.gallery is None:
            return self.ensemble.task, self.ensemble.galleries()
        inference_job, names, identities = self.gallery
        known = inference_job.outputs(hardware, backend, features=True)
        if lost := inference_job.unreadable(known.readable):
            raise UserError(f"--gallery: can't read {quoted(lost)}. Restore those shards, or pack them again.")
        return replace(self.ensemble.task, names=names), [Gallery(values, identities) for values in known.values]

    def _scores(self, outputs: Outputs, galleries: list[Gallery]) -> np.ndarray:
        scores, readable = self.ensemble.scores(outputs, galleries), outputs.readable
        if self.fills:
            scores[~readable] = self.ensemble.prior
        if (pools := self.rows.pools) is not None:
            # The filler counts only where nothing else does. Without it, a group that lacks an image gets no scores.
            counted = readable | ~np.isin(pools, pools[readable]) | (not self.fills)
            scores = vector_task(self.ensemble.task, "--pool-by").pooled(scores[counted], pools[counted], self.pool)
        return scores
