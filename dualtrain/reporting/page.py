"""report.html: one file with no script and no link to the network. The template escapes all text."""

import base64
import io
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle
from typing import Any

from dualtrain.redaction import redacted
from dualtrain.reporting.advice import advice
from dualtrain.reporting.charts import COLOURS, Line, line_chart
from dualtrain.reporting.standings import Standings
from dualtrain.units import format_bytes, format_figure, format_seconds

Log = list[dict[str, Any]]
"""The rows of a run's metrics.jsonl."""
_MOST_POINTS = 1000
_OF_THE_OPTIMIZER = {"Learning rate": [("train", "lr")], "Gradient norm": [("train", "grad_norm")]}
_CURVES = {
    "roc": ("ROC: the share of positives found", "the share of negatives taken for positive"),
    "precision": ("Precision", "recall"),
    "calibration": ("Calibration: the share that is positive", "score"),
}


@dataclass(frozen=True)
class RunRecord:
    name: str
    settings: dict[str, Any]
    summary: dict[str, Any]
    plan: dict[str, Any]
    rows: Log
    review: dict[str, Any]


@dataclass(frozen=True)
class AllFolds:
    name: str
    out_of_fold: dict[str, float | None]
    """Empty until all have finished."""
    folds: dict[str, dict[str, Any] | None]
    """The summaries of those that have, by name."""

    @property
    def unfinished(self) -> list[str]:
        return [name for name, summary in self.folds.items() if summary is None]

    @property
    def rows(self) -> Iterator[tuple[str, float | None, list[float]]]:
        """Each metric, out of fold, with the folds' mean, standard deviation, least and greatest."""
        metrics = [summary["metrics"] for summary in self.folds.values() if summary]
        for name in dict.fromkeys(name for each in metrics for name in each):
            values = [each[name] for each in metrics if each.get(name) is not None]
            spread = (
                [statistics.fmean(values), statistics.stdev(values), min(values), max(values)]
                if len(values) > 1
                else []
            )
            yield name, self.out_of_fold.get(name), spread


def _without_secrets(value: object) -> object:
    """Applied to all that the page prints. Markup is our own."""
    return redacted(value) if type(value) is str else value


def render(runs: list[RunRecord], wholes: Sequence[AllFolds] = (), standings: Standings | None = None) -> str:
    from jinja2 import Environment

    environment = Environment(autoescape=True, finalize=_without_secrets, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"bytes": format_bytes, "seconds": format_seconds, "figure": format_figure}
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    colours = [colour for colour, _ in zip(cycle(COLOURS), runs)]
    logs = [run.rows for run in runs]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return "<!doctype html>" + template.render(
        runs=[
            (run, colour, advice(run.summary, run.plan, run.rows)) for run, colour in zip(runs, colours, strict=True)
        ],
        metrics=list(dict.fromkeys(name for run in runs for name in run.summary.get("metrics", {}))),
        differing=[key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)],
        charts=score_charts(logs) | _charts(logs, _OF_THE_OPTIMIZER),
        wholes=wholes,
        standings=standings,
        curves=_curves,
        palette=COLOURS,
    )


def score_charts(logs: list[Log]) -> dict[str, str]:
    """The loss and each validation metric by epoch, with a colour for each run."""
    names = dict.fromkeys(name for log in logs for row in log if row["kind"] == "validation" for name in row)
    series = {"Loss: training, and validation with dots": [("train", "loss"), ("validation", "loss")]}
    series |= {
        f"Validation {name}": [("validation", name)]
        for name in names
        if name not in ("step", "kind", "epoch", "loss", "threshold")
    }
    return _charts(logs, series)


def _charts(logs: list[Log], series: dict[str, list[tuple[str, str]]]) -> dict[str, str]:
    charts = {}
    for title, parts in series.items():
        lines = [_line(log, *part, colour) for log, colour in zip(logs, cycle(COLOURS)) for part in parts]
        charts[title] = _svg([line for line in lines if line.x], "epoch")
    return charts


def _curves(by_class: dict[str, dict[str, list[list[float]]]]) -> dict[str, str]:
    charts = {}
    for kind, (title, x_label) in _CURVES.items():
        lines = [
            Line(each[kind][0], each[kind][1], colour, kind == "calibration")
            for each, colour in zip(by_class.values(), COLOURS, strict=False)
        ]
        charts[title] = _svg([Line([0, 1], [0, 1], "#d1d5db")] * (kind != "precision") + lines, x_label)
    return charts


def _svg(lines: list[Line], x_label: str) -> str:
    line_chart(lines, x_label).savefig(svg := io.BytesIO(), format="svg")
    return base64.b64encode(svg.getvalue()).decode()


def _line(log: Log, kind: str, name: str, colour: str) -> Line:
    rows = [row for row in log if row["kind"] == kind and row.get(name) is not None]
    rows = rows[:: 1 + len(rows) // _MOST_POINTS]
    return Line([row["epoch"] for row in rows], [row[name] for row in rows], colour, dotted=kind == "validation")
