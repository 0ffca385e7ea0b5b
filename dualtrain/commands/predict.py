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
from dualtrain.evaluation.retrieval import Gallery
from dualtrain.evaluation.scores import pooled_scores
from dualtrain.inference.destination import PREDICTIONS, predictions_file
from dualtrain.inference.ensemble import Ensemble, matches_of
from dualtrain.inference.inputs import RawOptions
from dualtrain.inference.job import InferenceJob, Outputs, scoring_hardware
from dualtrain.inference.rows import Rows, choose_rows
from dualtrain.inference.submission import Submission
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.schema import Hardware
from dualtrain.recipe.values import ImageSizeLike, listed
from dualtrain.runs.predictions import NO_PREDICTIONS, Predictions, write_table
from dualtrain.system.addresses import check_paths, check_tables


@dataclass(frozen=True)
class PredictResult(Tabular):
    """The table of predictions that `predict` made."""

    path: Path | None
    samples: int
    """The rows written."""
    unreadable: list[str]
    """The ids of the samples that could not be read. Their rows are blank, unless `fill_unreadable` was set."""
    _rows: pa.Table = field(default_factory=NO_PREDICTIONS.to_arrow, repr=False, compare=False)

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
    task, columns = ensemble.task, pool_by.split(",") if isinstance(pool_by, str) else list(pool_by)
    retrieves, submission = task.kind == "retrieval", None if like is None else Submission.read(like)
    if (pool or task.pool) not in ("mean", "max"):
        raise UserError(f"--pool is {pool!r}: expected mean or max.")
    if columns if retrieves else gallery:
        raise UserError(f"{'--pool-by' if retrieves else '--gallery'} does not apply to a {task.kind} run.")
    destination = None if out is None else predictions_file(out, [*listed(run), input, table, like, gallery])
    launcher = choose_launcher(hardware)
    inference_job = ensemble.on(
        input, RawOptions(images, image_column, roi_masks, roi_run, table, skips_views=fill_unreadable)
    )
    work = _Work(
        ensemble=ensemble,
        inference_job=inference_job,
        gallery=None if gallery is None else _labelled(ensemble, str(gallery)),
        rows=choose_rows(
            inference_job.source, [name.strip() for name in columns], submission, None if retrieves else task.pool_by
        ),
        pool=pool or task.pool,
        threshold=ensemble.threshold(threshold),
        like=submission,
        sources=submission.sources(ensemble.target, threshold is not None) if submission else [],
        out=destination,
        fills=fill_unreadable,
    )
    if threshold == "saved" and task.pool_by and work.rows.pools is None:
        raise UserError(
            "The saved threshold was tuned on groups, and these rows are single samples. Add --pool-by "
            f"{','.join(task.pool_by)}, or give a number in --threshold."
        )
    return launcher.launch(partial(with_plugins, files, partial(work.run, hardware)))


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
        retrieves = self.ensemble.task.kind == "retrieval"
        names, galleries = self._galleries(hardware, backend) if retrieves else ([], [])
        outputs = self.inference_job.outputs(hardware, backend, features=retrieves)
        table = self._matched(outputs, galleries, names) if retrieves else self._decided(outputs)
        rows = self.like.filled(table, self.rows.chosen or [], self.sources) if self.like else table.to_arrow()
        if self.out is not None:
            on_writer(backend, partial(write_table, self.out, rows, PREDICTIONS, self.like is not None))
        return PredictResult(self.out, len(rows), self.inference_job.unreadable(outputs.readable), rows)

    def _galleries(self, hardware: Hardware, backend: Backend) -> tuple[list[str], list[Gallery]]:
        if self.gallery is None:
            return self.ensemble.target.names, self.ensemble.galleries()
        inference_job, names, identities = self.gallery
        known = inference_job.outputs(hardware, backend, features=True)
        if lost := inference_job.unreadable(known.readable):
            raise UserError(f"--gallery: can't read {quoted(lost)}. Restore those shards, or pack them again.")
        return names, [Gallery(values, identities) for values in known.values]

    def _matched(self, outputs: Outputs, galleries: list[Gallery], names: list[str]) -> Predictions:
        matches = matches_of(outputs, galleries).with_new(self.threshold)
        new_label = self.ensemble.task.new_label
        table = Predictions.of_matches(self.rows.ids, matches, names, new_label, outputs.readable)
        if not self.fills:
            return table
        texts = [new_label if text is None else text for text in table.predictions]
        return replace(table, predictions=texts, scores=np.nan_to_num(table.scores))

    def _decided(self, outputs: Outputs) -> Predictions:
        target, scores, readable = self.ensemble.target, self.ensemble.scores(outputs), outputs.readable
        if self.fills:
            scores[~readable] = self.ensemble.prior
        if (pools := self.rows.pools) is not None:
            # The filler counts only where nothing else does. Without it, a group that lacks an image gets no scores.
            counted = readable | ~np.isin(pools, pools[readable]) | (not self.fills)
            scores = pooled_scores(target, scores[counted], pools[counted], self.pool)
        return Predictions.of(target, self.rows.ids, scores, self.threshold)
