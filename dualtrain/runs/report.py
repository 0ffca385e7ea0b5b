"""`dualtrain.report`, and the report that a run writes of itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dualtrain.errors import UserError
from dualtrain.recipe.comparison import learning_settings
from dualtrain.reporting.page import START, RunRecord, render
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.metrics_log import MetricsLog
from dualtrain.runs.reading import each_run, readable
from dualtrain.storage.atomic import write_text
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
    write_report(path, [(folder, _read(folder, folder.summary_file)) for folder in folders])
    return path


def write_report(path: Path, runs: list[tuple[RunFolder, dict[str, Any]]]) -> None:
    """Each run comes with its summary, which is empty while it is under way."""
    records = [
        RunRecord(
            name=folder.address,
            settings=learning_settings(folder.recipe()),
            summary=summary,
            plan=_read(folder, folder.plan_file),
            rows=MetricsLog(folder.metrics_file).rows(),
            review=_read(folder, folder.review_file),
        )
        for folder, summary in runs
    ]
    write_text(path, render(records))


def _read(folder: RunFolder, path: Path) -> dict[str, Any]:
    return folder.read_json(path) if path.exists() else {}
