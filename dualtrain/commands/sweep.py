"""`dualtrain.sweep`. It keeps no state of its own: what is left to do follows from its runs' folders."""

import math
import statistics
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dualtrain.backends.eager.restarting import first_start
from dualtrain.backends.processes.signals import stopping_the_cell
from dualtrain.commands.doctor.checkup import warn_of_faults
from dualtrain.console import speaks_for_all, tell
from dualtrain.dataframes import Tabular
from dualtrain.errors import Diverged, RunError, UserError
from dualtrain.evaluation.seeds import gaps, seed_noise
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.grid import Setting, Values, settings
from dualtrain.recipe.loading import Overrides, RecipeLike, load_recipe
from dualtrain.redaction import redacted
from dualtrain.reporting.standings import Standing, Standings
from dualtrain.resolving.resolver import resolve
from dualtrain.runs.metrics_log import MetricsLog
from dualtrain.runs.mirror import in_turn, put
from dualtrain.runs.predictions import write_table
from dualtrain.runs.reading import each_run, readable
from dualtrain.runs.report import KIND as REPORT
from dualtrain.runs.report import read_if_there, write_report
from dualtrain.runs.selection import cross_fitted_best
from dualtrain.system.addresses import is_remote, join
from dualtrain.system.clock import call_start
from dualtrain.system.outputs import check_output, write_text
from dualtrain.system.slurm import ArrayTask
from dualtrain.system.transfer import describe
from dualtrain.tasks.metrics import first_metric_sign, metric_names
from dualtrain.training.job import Job
from dualtrain.training.scheduling import Request, joint_error, train_all
from dualtrain.training.stopping import ENDS_THE_COMMAND, OTHER_TASKS

_TABLE, _KIND = "sweep.csv", "the table of a sweep"
_DIVERGED = "diverged.txt"


@dataclass(frozen=True)
class SweepResult(Standings, Tabular):
    """The scores of a sweep's settings."""

    status: str
    """`finished`, or `stopped` by the time limit or a signal."""
    address: str
    """The folder of its runs, sweep.csv and report.html."""
    stop_reason: str | None = None
    """As in a run's summary.json."""

    def to_arrow(self) -> pa.Table:
        rows = [
            {"setting": row.title, "seeds": len(row.scores), self.metric: row.mean}
            | {name: getattr(row, name) for name in ("spread", "difference", "margin", "halfway", "verdict")}
            | {key: value if isinstance(value, float) else redacted(str(value)) for key, value in row.values.items()}
            | {"cross_fitted": self.cross_fitted if row.verdict == "best" else math.nan}
            for row in self.rows
        ]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return pa.table(
            {name: each if len(set(map(type, each))) == 1 else list(map(str, each)) for name, each in columns.items()}
        )


@dataclass
class _Entrant:
    setting: Setting
    metric: str
    runs: dict[int, str]
    """By seed."""
    middle_step: int
    """Where half its epochs end."""
    validated: int
    """A hash of the ids of its validation samples."""
    halfway: float = math.nan
    out: str | None = None
    """Why it does not go on."""
    scores: dict[str, float] = field(default_factory=dict)


@stopping_the_cell()
@naming_plugin_lines()
def sweep(
    recipe: RecipeLike,
    values: Values,
    overrides: Overrides = (),
    *,
    seeds: int = 3,
    halve: bool = False,
    started: float | None = None,
    plugins: Plugins = (),
) -> SweepResult:
    """Train each combination of `values`, such as `{"train.lr": [1e-3, 3e-3]}`, with several seeds, below `run.dir`.

    `run.time_limit` holds for them all, and the same call goes on. With `halve`, the worse half stops halfway.
    """
    started = first_start(call_start() if started is None else started)
    if type(seeds) is not int or seeds < 1:
        raise UserError(f"--seeds is {seeds!r}: expected a count from 1.")
    warn_of_faults()
    base, files = load_recipe(recipe, overrides), load_plugins(plugins)
    _check_folder(address := base.run.dir)
    if base.run.stop_at_step:
        raise UserError("run.stop_at_step would leave each run of the sweep unfinished. Lower train.epochs instead.")
    entrants = _entrants(settings(base, values, seeds), range(base.run.seed, base.run.seed + seeds), halve, files)
    metric = entrants[0].metric
    sign, go = first_metric_sign(entrants[0].setting.recipe.task), partial(_train_all, entrants, files, started)
    reason = (go(to_the_middle=True) or _waiting(entrants, to_the_middle=True)) if halve else None
    if halve and reason is None:
        _stop_the_worse_half(entrants, metric, sign)
    reason = reason or go(to_the_middle=False)
    with in_turn(address):  # Each task of a job array writes what it finds, so the last one writes all.
        reason = reason or _waiting(entrants, to_the_middle=False)
        standings = _standings(entrants, metric, sign)
        status = "stopped" if reason else "finished"
        result = SweepResult(**vars(standings), status=status, address=address, stop_reason=reason)
        if speaks_for_all():
            put(address, _TABLE, partial(write_table, table=result.to_arrow(), kind=_KIND))
            put(address, "report.html", partial(_write_report, entrants, standings))
    return result


def _check_folder(address: str) -> None:
    folder = readable(address, lambda each: [each.folds_file])
    if folder.is_run() or folder.folds():
        raise UserError(
            f"run.dir {address} holds a run. Give the sweep a folder of its own, as in run.dir={address}-sweep."
        )
    if not is_remote(address) and not any(folder.path.glob("*/seed-*")):  # One that has begun must go on.
        check_output(folder.path / _TABLE, _KIND, "run.dir")
        check_output(folder.report_file, REPORT, "run.dir")


def _entrants(given: list[Setting], seeds: range, halve: bool, plugins: tuple[Path, ...]) -> list[_Entrant]:
    """Each setting is checked against its data and its model, before the first takes an hour."""
    entrants: list[_Entrant] = []
    for setting in given:
        recipe = setting.recipe
        if recipe.data.validation is None or (halve and recipe.train.epochs < 2):
            raise UserError("A sweep needs data.validation, and --halve at least 2 train.epochs.")
        runs = {seed: join(join(recipe.run.dir, setting.folder), f"seed-{seed}") for seed in seeds}
        try:
            job = Job.prepare(resolve(load_recipe(recipe, {"run.dir": runs[seeds[0]]}), resumes=True), plugins)
        except UserError as error:
            raise UserError(f"With {setting.title}: {error}") from error
        metric = metric_names(job.recipe.task)[0]
        if entrants and metric != entrants[0].metric:
            raise UserError("The settings differ in their first metric. Set one in task.metrics.")
        split = recipe.data.validation
        samples = (
            np.sort([*job.labels.training, *job.labels.validation]) if split.fold == "all" else job.labels.validation
        )
        validated = hash(frozenset(job.dataset.ids.take(samples).to_pylist()))
        entrants.append(_Entrant(setting, metric, runs, job.schedule.step_after(recipe.train.epochs // 2), validated))
    return entrants


def _train_all(entrants: list[_Entrant], plugins: tuple[Path, ...], started: float, to_the_middle: bool) -> str | None:
    """Returns why it stopped, if it did. Seed by seed, so that a sweep which is cut short has tried every setting."""
    runs = [(entrant, seed) for seed in entrants[0].runs for entrant in entrants]
    requests = (
        _request(entrant, seed, to_the_middle, number, len(runs))
        for number, (entrant, seed) in enumerate(runs)
        if entrant.out is None and not (to_the_middle and _is_past_the_middle(entrant, seed))
    )
    errors, reason = dict[str, UserError | RunError](), None
    for request, outcome in train_all(requests, plugins, started):
        entrant, seed = runs[request.number]
        if isinstance(outcome, Diverged):
            _leave_out(entrant, seed, outcome)
        elif isinstance(outcome, Exception):
            errors[request.title] = outcome
        elif outcome["stop_reason"] in ENDS_THE_COMMAND:
            reason = outcome["stop_reason"]
    if errors:
        raise joint_error(errors)
    return reason


def _request(entrant: _Entrant, seed: int, to_the_middle: bool, number: int, among: int) -> Request:
    recipe = entrant.setting.recipe
    earlier = recipe.run.resume_from and join(join(recipe.run.resume_from, entrant.setting.folder), f"seed-{seed}")
    keys = {
        "run.dir": entrant.runs[seed],
        "run.seed": seed,
        "run.stop_at_step": entrant.middle_step if to_the_middle else None,
        "run.resume_from": earlier if earlier and readable(each_run(earlier)[0], lambda _: []).is_run() else None,
    }
    title = f"{entrant.setting.title}, seed {seed}"
    return Request(load_recipe(recipe, keys), f"{title}, to the middle" if to_the_middle else title, number, among)


def _leave_out(entrant: _Entrant, seed: int, error: Diverged) -> None:
    tell([f"{entrant.setting.title} is left out of the sweep. {error}"])
    entrant.out = "diverged"
    if ArrayTask.here().count > 1 and speaks_for_all():  # Or the other tasks would take the run for unfinished.
        put(entrant.runs[seed], _DIVERGED, partial(write_text, text=f"{error}\n"))


def _waiting(entrants: list[_Entrant], to_the_middle: bool) -> str | None:
    """The reason to stop while other tasks of a job array have runs left. It also notes those that diverged there."""
    if ArrayTask.here().count == 1:
        return None
    reason = None
    for entrant in (each for each in entrants if each.out is None):
        is_done = _is_past_the_middle if to_the_middle else _is_finished
        left = [run for seed, run in entrant.runs.items() if not is_done(entrant, seed)]
        if any(describe(join(run, _DIVERGED)) for run in left):
            entrant.out = "diverged"
        elif left:
            reason = OTHER_TASKS
    return reason


def _is_finished(entrant: _Entrant, seed: int) -> bool:
    return _finished_summary(entrant.runs[seed]) is not None


def _finished_summary(address: str) -> dict[str, Any] | None:
    return readable(address, lambda each: [each.summary_file, each.folds_file]).finished_summary()


def _is_past_the_middle(entrant: _Entrant, seed: int) -> bool:
    return any(row["step"] >= entrant.middle_step for row in _validations(entrant.runs[seed]))


def _validations(address: str) -> list[dict[str, Any]]:
    """Of all folds, the first's."""
    folder = readable(each_run(address)[0], lambda each: [each.metrics_file])
    return [row for row in MetricsLog(folder.metrics_file).rows() if row["kind"] == "validation"]


def _stop_the_worse_half(entrants: list[_Entrant], metric: str, sign: int) -> None:
    for entrant in (each for each in entrants if each.out is None):
        logs = (
            [row for row in _validations(run) if row["step"] <= entrant.middle_step] for run in entrant.runs.values()
        )
        entrant.halfway = statistics.fmean(math.nan if log[-1].get(metric) is None else log[-1][metric] for log in logs)
    ranked = sorted(entrants, key=lambda each: math.inf if math.isnan(each.halfway) else -sign * each.halfway)
    kept = ranked[: math.ceil(len(ranked) / 2)]
    for entrant in ranked[len(kept) :]:
        if entrant.halfway != kept[-1].halfway:  # A tie is no reason.
            entrant.out = entrant.out or "stopped early"


def _standings(entrants: list[_Entrant], metric: str, sign: int) -> Standings:
    for entrant in entrants:
        for run in entrant.runs.values():
            summary = _finished_summary(run)
            if summary and summary["metrics"].get(metric) is None:
                entrant.out = entrant.out or "undefined"
            elif summary:
                entrant.scores[run] = summary["metrics"][metric]
    ranked = [each for each in entrants if each.scores and each.out in (None, "stopped early")]
    ranked.sort(key=lambda each: -sign * statistics.fmean(each.scores.values()))
    scores = [list(each.scores.values()) for each in ranked]
    rows: list[Standing] = []
    for entrant, own, gap in zip(ranked, scores, gaps(scores, 0), strict=True):
        verdict = "noise unknown" if math.isnan(gap.margin) else "worse" if gap.is_clear else "within noise"
        if entrant.validated != ranked[0].validated:  # The samples may be what sets the two apart.
            verdict = "other samples"
        spread = statistics.stdev(own) if len(own) > 1 else math.nan
        figures = (gap.value, gap.margin, verdict) if rows else (0.0, math.nan, "best")
        rows.append(_standing(entrant, statistics.fmean(own), spread, *figures))
    rest = [each for each in entrants if not any(each is other for other in ranked)]
    rows += [_standing(each, math.nan, math.nan, math.nan, math.nan, each.out or "unfinished") for each in rest]
    cross_fitted = cross_fitted_best([list(each.scores) for each in ranked]) if len(ranked) > 1 else math.nan
    return Standings(metric, rows, seed_noise(scores), cross_fitted)


def _standing(entrant: _Entrant, mean: float, spread: float, gap: float, margin: float, verdict: str) -> Standing:
    setting, scores = entrant.setting, entrant.scores
    return Standing(
        setting.title,
        setting.values,
        list(scores),
        list(scores.values()),
        mean,
        spread,
        gap,
        margin,
        verdict,
        entrant.halfway,
    )


def _write_report(entrants: list[_Entrant], standings: Standings, path: Path) -> None:
    """The curves of each setting's first seed, and of its first fold."""
    by_title = {each.setting.title: next(iter(each.runs.values())) for each in entrants}
    folders = [
        readable(
            each_run(by_title[row.title])[0],
            lambda each: [each.summary_file, each.metrics_file, each.plan_file, each.review_file],
        )
        for row in standings.rows
    ]
    begun = [(folder, read_if_there(folder, folder.summary_file)) for folder in folders if folder.is_run()]
    write_report(path, begun, standings=standings)
