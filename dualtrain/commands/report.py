"""`dualtrain.report`."""

from collections.abc import Sequence
from pathlib import Path

from dualtrain.errors import UserError
from dualtrain.reporting.page import START
from dualtrain.runs.reading import each_run, readable
from dualtrain.runs.report import read_if_there, write_report
from dualtrain.storage.outputs import check_output


def report(runs: str | Path | Sequence[str | Path], out: str | Path = "report.html") -> Path:
    """Write one offline page that shows a run, or compares several. A run of all folds counts as its folds."""
    given = [runs] if isinstance(runs, str | Path) else runs
    if not given:
        raise UserError("Name at least one run.")
    folders = [
        readable(address, lambda each: [each.summary_file, each.metrics_file, each.plan_file, each.review_file])
        for run in given
        for address in each_run(str(run))
    ]
    named = set(map(str, given))  # Of a run's folds, some may not have started.
    folders = [folder for folder in folders if folder.is_run() or folder.address in named] or folders
    path = check_output(out, "a report", lambda start: start.startswith(START.encode()))
    write_report(path, [(folder, read_if_there(folder, folder.summary_file)) for folder in folders])
    return path
