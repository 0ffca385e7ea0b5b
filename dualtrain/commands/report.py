"""`dualtrain.report`."""

from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from dualtrain.console import warn
from dualtrain.errors import UserError
from dualtrain.recipe.values import listed
from dualtrain.reporting.page import AllFolds
from dualtrain.runs.reading import check_one_split, each_run, readable
from dualtrain.runs.report import KIND, read_if_there, write_report
from dualtrain.system.addresses import base_name, check_paths
from dualtrain.system.outputs import check_output


def report(runs: str | Path | Iterable[str | Path], out: str | Path = "report.html") -> Path:
    """Write one offline page that shows a run, or compares several. A run of all folds counts as its folds."""
    given = listed(list(runs) if isinstance(runs, Iterator | Set) else runs)
    if not given:
        raise UserError("Name at least one run.")
    for run in given:
        check_paths(runs=run, out=out)
    folders = [
        readable(address, lambda each: [each.summary_file, each.metrics_file, each.plan_file, each.review_file])
        for run in given
        for address in each_run(str(run))
    ]
    wholes = [_all_folds(str(run)) for run in given if each_run(str(run)) != [str(run)]]
    named = set(map(str, given))  # Of a run's folds, some may not have started.
    folders = [folder for folder in folders if folder.is_run() or folder.address in named]
    if not folders:
        raise UserError(f"{given[0]} is unfinished: none of its folds has begun. Run train again.")
    path = check_output(out, KIND)
    write_report(path, [(folder, read_if_there(folder, folder.summary_file)) for folder in folders], wholes)
    return path


def _all_folds(address: str) -> AllFolds:
    names = {fold: base_name(fold.removesuffix(f"/{base_name(address)}")) for fold in each_run(address)}
    folds = {name: readable(fold, lambda each: [each.summary_file]) for fold, name in names.items()}
    check_one_split(address, [fold for fold in folds.values() if fold.is_run()])
    summaries = {name: fold.finished_summary() for name, fold in folds.items()}
    summary = readable(address, lambda each: [each.summary_file, each.folds_file]).finished_summary() or {}
    whole = AllFolds(address, summary.get("metrics", {}) if all(summaries.values()) else {}, summaries)
    if whole.unfinished:
        warn(f"{address} is unfinished: {', '.join(whole.unfinished)} did not finish.")
    return whole
