"""Who trains which run: this command's share of a job array, side by side on its devices or one after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from dualtrain.backends.selection import choose_launcher
from dualtrain.console import tell
from dualtrain.errors import Diverged, RunError, UserError
from dualtrain.plugin_guard import with_plugins
from dualtrain.recipe.schema import Recipe
from dualtrain.reporting.trackers import check_trackers
from dualtrain.resolving.resolver import resolve
from dualtrain.system import clock
from dualtrain.system.addresses import base_name
from dualtrain.system.heap import release_memory
from dualtrain.system.slurm import ArrayTask
from dualtrain.training.folds import Folds
from dualtrain.training.job import Job
from dualtrain.training.replica import run_replica
from dualtrain.training.restarting import launch_until_it_fits
from dualtrain.training.side_by_side import Outcome, PendingRun, SideBySide, Summary, devices_to_share
from dualtrain.training.stopping import ENDS_THE_COMMAND


@dataclass(frozen=True)
class Request:
    """A recipe to train. It is one run, or with `fold: all` several."""

    recipe: Recipe
    title: str = ""
    number: int = 0
    among: int | None = None
    """A sweep numbers its requests, so that a job array can share them out. A lone run is each task's own."""

    @property
    def has_folds(self) -> bool:
        split = self.recipe.data.validation
        return split is not None and split.fold == "all"

    def is_mine(self, fold: int = 0) -> bool:
        is_shared = self.has_folds or self.among is not None
        return not is_shared or ArrayTask.here().owns(self.number + fold * (self.among or 1))


def train_all(
    requests: Iterable[Request], plugins: tuple[Path, ...], started: float
) -> Iterator[tuple[Request, Outcome]]:
    """Yield each request of this task with its summary, or with the error that ended it.

    One after another, a request is read only when the caller asks for its outcome. Side by side, all are read at once.
    After a stop no further run begins.
    """
    # A second stage may take `fold: all` from its parent, which shows only once it is resolved.
    possible = (each for each in requests if each.has_folds or each.recipe.model.init_from or each.is_mine())
    prepared = (each for each in (_Prepared(one, plugins, started) for one in possible) if each.folds or each.runs)
    if (first := next(prepared, None)) is None:
        return
    everything: Iterable[_Prepared] = chain([first], prepared)
    if devices_to_share(first.launcher, first.request.recipe.hardware) > 1:
        everything = list(everything)
        side_by_side = SideBySide([run for each in everything for run in each.runs.values()])
        if side_by_side.is_worthwhile:
            for each in everything:
                if each.folds and each.runs:
                    each.folds.begin()
            side_by_side.train()
            yield from [(each.request, each.outcome(side_by_side)) for each in everything]
            return
    for each in everything:
        yield each.request, (outcome := each.train_in_turn())
        if isinstance(outcome, dict) and outcome["stop_reason"] in ENDS_THE_COMMAND:
            return


class _Prepared:
    """A request that has been checked against its data and its model."""

    def __init__(self, request: Request, plugins: tuple[Path, ...], started: float) -> None:
        self._plugins, self._started = plugins, started
        self.launcher = choose_launcher(request.recipe.hardware)
        tell([], [f"Sweep: {request.title}."] if request.title else [])
        check_trackers(request.recipe)
        resolved = resolve(request.recipe, resumes=True)
        resolved.announce()
        self.request = request = replace(request, recipe=resolved.recipe)
        self._deadline = clock.deadline(started, resolved.recipe.run.time_limit)
        self.folds = Folds.prepare(resolved, plugins) if request.has_folds else None
        jobs = self.folds.jobs if self.folds else [Job.prepare(resolved, plugins=plugins)]
        tell(self.folds.warnings if self.folds else jobs[0].warnings, jobs[0].notes())
        if (last := resolved.recipe.run.stop_at_step) and last < jobs[0].schedule.total_steps:
            jobs = jobs[:1]  # One after another, no later fold would begin.
        self.runs = {
            fold: PendingRun(self._title(job), job, self.launcher, plugins, started, self._deadline)
            for fold, job in enumerate(jobs)
            if request.is_mine(fold)
        }
        """This task's, by fold."""
        if self.folds and (task := ArrayTask.here()).count > 1:
            own = "; ".join(run.title for run in self.runs.values()) or "no fold"
            tell([], [f"As task {task.position + 1} of the job array's {task.count}, this trains {own}."])

    def _title(self, job: Job) -> str:
        fold = base_name(job.recipe.run.dir) if self.folds else ""
        return ", ".join(filter(None, [self.request.title, fold]))

    def train_in_turn(self) -> Summary | Diverged:
        """On all devices. Any error but a divergence would meet the next run too, and so is raised."""
        if self.folds and not self.runs:
            return self.folds.as_others_left_it()
        jobs = [run.job for run in self.runs.values()]
        work = (
            partial(self.folds.run, list(self.runs), self._deadline)
            if self.folds
            else partial(run_replica, jobs[0], self._deadline)
        )
        release_memory()  # This process may only wait for its replicas from here on.
        try:
            return launch_until_it_fits(self.launcher, partial(with_plugins, self._plugins, work), jobs, self._started)
        except Diverged as error:
            return error

    def outcome(self, trained: SideBySide) -> Outcome:
        outcomes = {fold: trained.outcomes.get(run.job.recipe.run.dir) for fold, run in self.runs.items()}
        errors = {self.runs[fold].title: each for fold, each in outcomes.items() if isinstance(each, Exception)}
        if errors:
            return joint_error(errors)
        summaries = {fold: each for fold, each in outcomes.items() if isinstance(each, dict)}
        if self.folds and not self.runs:
            return self.folds.as_others_left_it()
        if self.folds:
            return self.folds.conclude(summaries, trained.stop_reason)
        return summaries.get(0) or {"status": "stopped", "stop_reason": trained.stop_reason, "step": 0, "metrics": {}}


def joint_error(errors: dict[str, UserError | RunError]) -> UserError | RunError:
    """One error for the runs with these titles. It is of their kind, if they have one in common."""
    kinds = set(map(type, errors.values()))
    kind = kinds.pop() if len(kinds) == 1 else RunError
    causes = "".join(f"\n  {title}: {error}" for title, error in errors.items())
    return kind(f"These failed. Once that is mended, the same command trains only what is left.{causes}")
