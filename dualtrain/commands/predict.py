"""`dualtrain.predict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.console import tell
from dualtrain.data.tables.cells import categories, refuse_blanks
from dualtrain.errors import UserError
from dualtrain.evaluation.retrieval import RANKS, Gallery, match
from dualtrain.evaluation.scores import decide, in_units, pooled_scores
from dualtrain.inference.destination import predictions_file
from dualtrain.inference.ensemble import Ensemble, scoring_hardware
from dualtrain.inference.inputs import RawOptions
from dualtrain.inference.rows import Rows, choose_rows
from dualtrain.inference.submission import Submission
from dualtrain.inference.thresholds import choose_threshold
from dualtrain.inference.trained import TrainedRun
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.schema import Hardware
from dualtrain.recipe.values import listed
from dualtrain.runs.gallery import read_gallery
from dualtrain.runs.predictions import Predictions, write_predictions
from dualtrain.runs.reading import begun_runs
from dualtrain.storage.addresses import check_paths


@dataclass(frozen=True)
class PredictResult:
    path: Path
    samples: int
    """The rows written."""
    unreadable: list[str]
    """The ids whose scores are the training set's means in place of the model's."""


@naming_plugin_lines()
def predict(
    run: str | Path | Sequence[str | Path],
    input: str | Path,
    out: str | Path,
    *,
    images: str | Path | None = None,
    image_column: str | None = None,
    roi_masks: str | Path | None = None,
    roi_run: str | Path | None = None,
    table: str | Path | None = None,
    flips: str = "none",
    pool_by: str | Sequence[str] = (),
    pool: str | None = None,
    threshold: float | str | None = None,
    like: str | Path | None = None,
    gallery: str | Path | None = None,
    plugins: Plugins = (),
    backend: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
) -> PredictResult:
    """Write the mean predictions of finished runs for shards, a folder of images, one image, or a table of them.

    Raw images go through each run's own packing steps, so its model sees them as it did in training. The keywords
    are the options of `dualtrain predict`.
    """
    check_paths(
        input=input,
        out=out,
        images=images,
        roi_masks=roi_masks,
        roi_run=roi_run,
        table=table,
        like=like,
        gallery=gallery,
    )
    for each in listed(run):
        check_paths(run=each)
    hardware, files = scoring_hardware(backend, precision, micro_batch, "predict"), load_plugins(plugins)
    runs = _alike([TrainedRun(address) for each in listed(run) for address in begun_runs(str(each))])
    task, columns = runs[0].recipe.task, pool_by.split(",") if isinstance(pool_by, str) else list(pool_by)
    retrieves, submission = task.kind == "retrieval", None if like is None else Submission.read(like)
    if (pool or task.pool) not in ("mean", "max"):
        raise UserError(f"--pool is {pool!r}: expected mean or max.")
    if columns if retrieves else gallery:
        raise UserError(f"{'--pool-by' if retrieves else '--gallery'} does not apply to a {task.kind} run.")
    destination, launcher = predictions_file(out, submission), choose_launcher(hardware)
    ensemble = Ensemble.on(runs, str(input), RawOptions(images, image_column, roi_masks, roi_run, table), flips)
    work = _Work(
        runs=runs,
        ensemble=ensemble,
        gallery=None if gallery is None else _labelled(runs, str(gallery), flips),
        rows=choose_rows(
            ensemble.source, [name.strip() for name in columns], submission, None if retrieves else task.pool_by
        ),
        pool=pool or task.pool,
        threshold=choose_threshold(runs, threshold),
        like=submission,
        sources=submission.sources(runs[0].encoding.main, threshold is not None) if submission else [],
        out=destination,
    )
    if threshold == "saved" and task.pool_by and work.rows.pools is None:
        tell(
            [
                "The saved threshold was tuned on groups, and these rows are single samples. Add --pool-by "
                f"{','.join(task.pool_by)}."
            ]
        )
    if pool and work.rows.pools is None:
        tell(["--pool has no effect, since no samples are pooled. Add --pool-by."])
    return launcher.launch(partial(with_plugins, files, partial(work.run, hardware)))


def _alike(runs: list[TrainedRun]) -> list[TrainedRun]:
    if not runs:
        raise UserError("Name at least one run.")
    for run in runs:
        if (run.encoding.main.kind, run.card.classes) != (runs[0].encoding.main.kind, runs[0].card.classes):
            raise UserError(f"{run.address} has another task or other classes than {runs[0].address}: leave one out.")
    return runs


def _labelled(runs: list[TrainedRun], address: str, flips: str) -> tuple[Ensemble, list[str], np.ndarray]:
    ensemble, (label,) = Ensemble.on(runs, address, RawOptions(), flips), listed(runs[0].recipe.data.label)
    names, identities = categories(ensemble.source.column(label))
    refuse_blanks(ensemble.source, identities < 0, label, "--gallery")
    return ensemble, names, identities


@dataclass(frozen=True)
class _Work:
    runs: list[TrainedRun]
    ensemble: Ensemble
    gallery: tuple[Ensemble, list[str], np.ndarray] | None
    rows: Rows
    pool: str
    threshold: float
    like: Submission | None
    sources: list[int | None]
    out: Path

    def run(self, hardware: Hardware, backend: Backend) -> PredictResult:
        retrieves = self.runs[0].recipe.task.kind == "retrieval"
        names, galleries = self._galleries(hardware, backend) if retrieves else ([], [])
        outputs = self.ensemble.outputs(hardware, backend, features=retrieves)

        def write() -> None:
            if retrieves:
                table = self._matched(
                    [values * outputs.readable[:, None] for values in outputs.values], galleries, names
                )
            else:
                table = self._decided(outputs.values[0], outputs.readable)
            if self.like is None:
                write_predictions(self.out, table)
            else:
                self.like.write(self.out, table, self.rows.chosen or [], self.sources)

        on_writer(backend, write)
        unreadable = self.ensemble.source.ids.take(np.flatnonzero(~outputs.readable)).to_pylist()
        return PredictResult(self.out, len(self.rows.chosen or self.rows.ids), unreadable)

    def _galleries(self, hardware: Hardware, backend: Backend) -> tuple[list[str], list[Gallery]]:
        if self.gallery is None:
            return self.runs[0].card.classes, [read_gallery(run.folder) for run in self.runs]
        ensemble, names, identities = self.gallery
        known = ensemble.outputs(hardware, backend, features=True)
        return names, [Gallery(values[known.readable], identities[known.readable]) for values in known.values]

    def _matched(self, queries: list[np.ndarray], galleries: list[Gallery], names: list[str]) -> Predictions:
        matches = match(queries, galleries).with_new(self.threshold)
        return Predictions(
            self.rows.ids, matches.texts(names, self.runs[0].recipe.task.new_label), RANKS, matches.similarities
        )

    def _decided(self, scores: np.ndarray, readable: np.ndarray) -> Predictions:
        target = self.runs[0].encoding.main
        scores = in_units(target, scores)
        scores[~readable] = np.mean([run.encoding.main.means for run in self.runs], 0)
        if (pools := self.rows.pools) is not None:
            counted = readable | ~np.isin(pools, pools[readable])  # A fallback counts only where nothing else does.
            scores = pooled_scores(target, scores[counted], pools[counted], self.pool)
        return Predictions(self.rows.ids, decide(target, scores, self.threshold), target.names, scores)
