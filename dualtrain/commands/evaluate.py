"""`dualtrain.evaluate`. For stored predictions it imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dualtrain.console import speaks_for_all
from dualtrain.data.indexed import find_column
from dualtrain.data.tables.cells import categories
from dualtrain.data.tables.joining import join_table
from dualtrain.data.tables.table import read_table
from dualtrain.dataframes import Frame
from dualtrain.errors import UserError
from dualtrain.evaluation.cases import Cases
from dualtrain.evaluation.comparing import Entry, compare, worst_first
from dualtrain.evaluation.evaluator import Evaluator
from dualtrain.evaluation.findings import Evaluation
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.values import ImageSizeLike, comma_listed, listed, parse_image_size
from dualtrain.runs.aligning import aligned
from dualtrain.runs.blend_file import KIND as BLEND
from dualtrain.runs.blend_file import SavedBlend, is_blend, write_blend
from dualtrain.runs.predictions import write_table
from dualtrain.runs.reading import begun_runs, readable
from dualtrain.runs.validated import Scored, own_data, stored_validation
from dualtrain.system.addresses import absolute, check_paths, check_tables
from dualtrain.system.outputs import check_output
from dualtrain.tasks.metrics import check_metrics, metric_names

MAX_SLICES = 200
_SAMPLES = "evaluated samples"
_Cells = Callable[[str, Cases], pa.Array]
"""A column's cells for these cases."""


@naming_plugin_lines()
def evaluate(
    runs: str | Path | Sequence[str | Path],
    input: str | Path | Frame | None = None,
    *,
    metrics: str | Sequence[str] = (),
    by: str | None = None,
    group: str | None = None,
    out: str | Path | None = None,
    save: str | Path | None = None,
    label: str | Sequence[str] = (),
    include_trained: bool = False,
    flips: str | None = None,
    image_size: ImageSizeLike | None = None,
    images: str | Path | None = None,
    image_column: str | None = None,
    roi_masks: str | Path | None = None,
    roi_run: str | Path | None = None,
    table: str | Path | Frame | None = None,
    plugins: Plugins = (),
    backend: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
) -> Evaluation:
    """Score runs, with 95% intervals, on their stored validation or on labelled `input`, and compare them.

    The keywords are the options of `dualtrain evaluate`.
    """
    check_paths(out=out, save=save, images=images, roi_masks=roi_masks, roi_run=roi_run)
    check_tables(input=input, table=table)
    addresses, files = _addresses(runs, stored=input is None, saves=save is not None), load_plugins(plugins)
    size = None if image_size is None else parse_image_size(image_size)
    inputs = [*addresses, input, table]
    path = None if out is None else check_output(out, _SAMPLES, inputs=inputs)
    blend_path = None if save is None else check_output(save, BLEND, "--save", inputs)
    if path and blend_path and path.resolve() == blend_path.resolve():
        raise UserError("--out and --save name one file: choose two.")
    if input is None and (label or images or image_column or roi_masks or roi_run):
        raise UserError("--label, --images, --image-column and the --roi options go with --input.")
    if path and path.suffix.lower() == ".parquet":
        raise UserError(f"--out is written as CSV, not as {path.name}. From Python, `rows` is an Arrow table.")
    cells, anew = _stored_cells(addresses[0], table), input is not None or flips not in (None, "none") or size
    if anew:
        from dualtrain.inference import rescoring
        from dualtrain.inference.ensemble import Ensemble
        from dualtrain.inference.inputs import RawOptions
        from dualtrain.inference.job import scoring_hardware

        hardware = scoring_hardware(backend, precision, micro_batch, "evaluate")
        if input is None:
            scorings = [rescoring.on_validation(address, flips, size) for address in addresses]
        else:
            options, columns = RawOptions(images, image_column, roi_masks, roi_run, table, True), comma_listed(label)
            ensembles = {address: Ensemble.open(address, flips, size) for address in addresses}
            wanted = [rescoring.on_input(each, name, input, options, columns) for name, each in ensembles.items()]
            scorings = [[each] for each in (wanted if include_trained else rescoring.held_out_only(wanted))]
            cells = lambda name, cases: scorings[0][0].inference_job.source.column(name).take(cases.samples)  # noqa: E731
        _question(scorings[0][0].blank, metrics, by, group, cells, bool(save))  # Before the work, which may be long.
        scored = list(map(Scored.joined, addresses, rescoring.score_all(scorings, hardware, files)))
    else:
        scored = list(map(stored_validation, addresses))
    unreadable = list(dict.fromkeys(name for run in scored for name in run.cases.ids[~run.readable]))
    scored = aligned(scored)
    evaluator, slices = _question(scored[0], metrics, by, group, cells, bool(save))
    entries = [Entry(run.name, run.scores, _thresholds(evaluator, run), run.final) for run in scored]
    result, blend = compare(evaluator, entries, slices)
    split = scored[0].recipe.data.validation if input is None else None  # Of all folds, it is the first one's.
    rows = worst_first(evaluator, entries, result.runs[0].name, split.fold if split and split.fold != "all" else 0)
    if path and speaks_for_all():
        write_table(path, rows, _SAMPLES)
    if blend_path and speaks_for_all():
        write_blend(blend_path, SavedBlend(addresses, blend, result.threshold, flips or "none", size))
    return replace(result, path=path, blend_path=blend_path, rows=rows, unreadable=unreadable)


def _addresses(runs: str | Path | Sequence[str | Path], stored: bool, saves: bool) -> list[str]:
    for each in listed(runs):
        check_paths(runs=each)
    addresses = list(map(str, listed(runs)))
    if not addresses:
        raise UserError("Name at least one run.")
    if len(set(map(absolute, addresses))) < len(addresses):
        raise UserError("A run is named twice. Name each once.")
    if (blends := list(filter(is_blend, addresses))) and (stored or saves):
        raise UserError(
            f"{blends[0]} is a file, not a run's folder. A saved blend is evaluated on new data, with --input and "
            "without --save."
        )
    return addresses


def _question(
    run: Scored, metrics: str | Sequence[str], by: str | None, group: str | None, cells: _Cells, saves: bool
) -> tuple[Evaluator, dict[str, np.ndarray]]:
    task, settings, cases = run.task, run.recipe.task, run.cases
    own = {str(name): name for name in metric_names(settings)}  # With the arguments that the recipe gives them.
    names = comma_listed(metrics) or [*own, *({"loss"} & task.metrics.keys())]
    settings = settings.model_copy(update={"metrics": [own.get(str(name), name) for name in dict.fromkeys(names)]})
    check_metrics(settings, "--metrics")
    task.check_metrics(settings, "--metrics")
    if saves and not task.averages_scores:
        raise UserError(f"--save does not apply to {task.kind}. `predict` averages the runs that it is given.")
    if group:
        cases = replace(cases, groups=np.array(cells(group, cases).to_pylist(), object))
        if len(loose := cases.ids[cases.groups == ""]):
            raise UserError(
                f"--group {group} is blank, or has no row, for {len(loose):,} of the {len(cases):,} samples, such as "
                f"{loose[0]}. They would count as unrelated. Fill them in."
            )
    if cases.unit_count < 2:
        raise UserError("The samples are all of one group, and an interval needs several. Name a column in --group.")
    values, codes = categories(cells(by, cases)) if by else ([], np.empty(0))
    if len(values) > MAX_SLICES:
        raise UserError(f"--by {by} has {len(values):,} values, and the limit is {MAX_SLICES}. Did you mean --group?")
    slices = {value: np.flatnonzero(codes == code) for code, value in enumerate(["", *values], -1)}
    return task.evaluator(settings, cases), {value: rows for value, rows in slices.items() if len(rows)}


def _stored_cells(address: str, table: str | Path | Frame | None) -> _Cells:
    def cells(name: str, cases: Cases) -> pa.Array:
        if table is None:
            folder = readable(begun_runs(address)[0], lambda _: [])
            return own_data(folder, f"Without --table, column {name}").column(name).take(cases.samples)
        given, ids = read_table(table), pa.array(cases.ids, pa.string())
        try:
            columns, _ = join_table(given, None, ids, {}, [])
        except UserError as error:
            raise UserError(str(error).replace("data.table:", "--table:")) from None
        return columns[find_column(name, list(columns), given.path)]

    return cells


def _thresholds(evaluator: Evaluator, run: Scored) -> np.ndarray:
    return (
        evaluator.held_out_thresholds(run.scores) if run.threshold is None else np.full(len(run.scores), run.threshold)
    )
