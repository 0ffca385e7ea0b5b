"""`dualtrain.train`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dualtrain.backends.eager.restarting import first_start
from dualtrain.backends.selection import choose_launcher
from dualtrain.commands.doctor.checkup import warn_of_faults
from dualtrain.console import tell
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike, load_recipe
from dualtrain.reporting.trackers import check_trackers
from dualtrain.resolving.resolver import resolve
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.mirror import WRITTEN, Mirror
from dualtrain.system.addresses import is_remote
from dualtrain.system.clock import call_start
from dualtrain.system.heap import release_memory
from dualtrain.training.folds import Folds
from dualtrain.training.job import Job
from dualtrain.training.replica import run_replica
from dualtrain.training.restarting import launch_until_it_fits
from dualtrain.units import parse_seconds


@dataclass(frozen=True)
class RunResult:
    """Where a run stands after `train`: its folder, status, step and metrics."""

    dir: Path
    """For a `run.dir` in a bucket, its local copy."""
    status: str
    """`finished` or `stopped`."""
    step: int
    metrics: dict[str, float]
    """Of the final weights, or of a stopped run's last validation. For all folds, out of fold."""
    summary: dict[str, Any]
    """All of summary.json."""


@naming_plugin_lines()
def train(
    recipe: RecipeLike, overrides: Overrides = (), *, started: float | None = None, plugins: Plugins = ()
) -> RunResult:
    """Train a recipe, or go on with it if `run.dir` holds an earlier part of the same run.

    `run.time_limit` counts from `started`, a `time.time()`: by default this call, or a notebook's start.
    `plugins` are Python files that register what the recipe names.
    """
    started = first_start(call_start() if started is None else started)
    warn_of_faults()
    checked, files = load_recipe(recipe, overrides), load_plugins(plugins)
    launcher = choose_launcher(checked.hardware)
    check_trackers(checked)
    resolved = resolve(checked, resumes=True)
    resolved.announce()
    checked = resolved.recipe
    deadline = None if checked.run.time_limit is None else started + parse_seconds(checked.run.time_limit)
    if checked.data.validation is not None and checked.data.validation.fold == "all":
        folds = Folds.prepare(resolved, files)
        tell(folds.warnings, folds.jobs[0].notes())
        jobs, work = folds.jobs, partial(folds.run, deadline)
    else:
        job = Job.prepare(resolved, plugins=files)
        tell(job.warnings, job.notes())
        jobs, work = [job], partial(run_replica, job, deadline)
    release_memory()  # This process may only wait for its replicas from here on.
    summary = launch_until_it_fits(launcher, partial(with_plugins, files, work), jobs, started)
    address = checked.run.dir
    folder = Mirror(address, checked.hardware.cache_dir, WRITTEN).folder if is_remote(address) else RunFolder(address)
    return RunResult(folder.path, summary["status"], summary["step"], summary["metrics"], summary)
