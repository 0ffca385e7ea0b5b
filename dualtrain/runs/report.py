"""report.html, from the files of one run or of several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dualtrain.console import warn
from dualtrain.errors import UserError
from dualtrain.recipe.comparison import learning_settings
from dualtrain.reporting.page import AllFolds, RunRecord, render, score_charts
from dualtrain.reporting.standings import Standings
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.metrics_log import MetricsLog
from dualtrain.system.outputs import write_text

KIND = "a report"


def write_report(
    path: Path,
    runs: list[tuple[RunFolder, dict[str, Any]]],
    wholes: Sequence[AllFolds] = (),
    standings: Standings | None = None,
) -> None:
    """Each run comes with its summary, which is empty while it is under way."""
    records = [
        RunRecord(
            name=folder.address,
            settings=learning_settings(folder.recipe()),
            summary=summary,
            plan=read_if_there(folder, folder.plan_file),
            rows=MetricsLog(folder.metrics_file).rows(),
            review=read_if_there(folder, folder.review_file),
        )
        for folder, summary in runs
    ]
    write_text(path, render(records, wholes, standings), KIND)


def training_curves(folders: list[RunFolder]) -> dict[str, str]:
    """The report's charts of the loss and of each metric, by title, as SVG in base 64."""
    logs = [rows for folder in folders if (rows := MetricsLog(folder.metrics_file).rows())]
    return score_charts(logs) if logs else {}


def read_if_there(folder: RunFolder, path: Path) -> dict[str, Any]:
    try:
        return folder.read_json(path) if path.exists() else {}
    except UserError:
        warn(f"{folder.address}/{path.name} is damaged, and left out. Run train again, which rebuilds it.")
        return {}
