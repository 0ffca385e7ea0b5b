"""`dualtrain.train`."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dualtrain.backends.eager.restarting import first_start
from dualtrain.backends.processes.signals import stopping_the_cell
from dualtrain.commands.doctor.checkup import warn_of_faults
from dualtrain.notebook_display import fields_html, picture_html
from dualtrain.plugin_guard import naming_plugin_lines
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike, load_recipe
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.mirror import WRITTEN, Mirror
from dualtrain.runs.reading import each_run
from dualtrain.runs.report import training_curves
from dualtrain.system.addresses import is_remote
from dualtrain.system.clock import call_start
from dualtrain.training.scheduling import Request, train_all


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

    def _repr_html_(self) -> str:
        """The metrics, and the curves of the run or of each of its folds."""
        facts = {"dir": self.dir, "status": self.status, "step": self.step}
        curves = training_curves([RunFolder(each) for each in each_run(str(self.dir))]) if self.dir.is_dir() else {}
        pictures = (picture_html(base64.b64decode(svg), "image/svg+xml", title) for title, svg in curves.items())
        return fields_html(facts | self.metrics) + "".join(pictures)


@stopping_the_cell()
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
    ((_, summary),) = train_all([Request(checked)], files, started)
    if isinstance(summary, Exception):
        raise summary
    address = checked.run.dir
    folder = Mirror(address, checked.hardware.cache_dir, WRITTEN).folder if is_remote(address) else RunFolder(address)
    return RunResult(folder.path, summary["status"], summary["step"], summary["metrics"], summary)
