"""`dualtrain.find_lr`: train briefly while the learning rate grows, and see where the loss stops falling."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dualtrain.backends.exchange import on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.console import tell
from dualtrain.errors import RunError, UserError
from dualtrain.notebook_display import Shown, paragraph_html, picture_html
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike, load_recipe
from dualtrain.reporting.charts import COLOURS, Line, line_chart
from dualtrain.reporting.display import Display
from dualtrain.runs.reading import begun_runs
from dualtrain.system.addresses import check_paths
from dualtrain.system.outputs import check_output, replacing
from dualtrain.training.job import Job
from dualtrain.training.machines import meet
from dualtrain.training.phases import Phases
from dualtrain.training.schedule import Pace
from dualtrain.training.startup import initial_state

_KIND = "a plot of find-lr"
_MOST_STEPS = 10_000
_DIVERGED = 3
_BELOW_MINIMUM = 3


@dataclass(frozen=True)
class RateResult(Shown):
    """The learning rates that `find_lr` tried, their losses, and the one that it suggests."""

    suggestion: float | None
    """None if the loss never fell."""
    rates: list[float]
    losses: list[float]
    plot: Path

    def _repr_html_(self) -> str:
        caption = f"Suggested: train.lr={self.suggestion:g}" if self.suggestion else "The loss did not fall clearly."
        return (
            picture_html(self.plot.read_bytes(), "image/png", caption)
            if self.plot.exists()
            else paragraph_html(caption)
        )


@naming_plugin_lines()
def find_lr(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    out: str | Path = "find-lr.png",
    steps: int = 100,
    low: float = 1e-6,
    high: float = 1.0,
    plugins: Plugins = (),
) -> RateResult:
    """Try learning rates from `low` to `high` on the recipe's first stage. Nothing is written but the plot."""
    check_paths(out=out)
    if not 10 <= steps <= _MOST_STEPS or not 0 < low < high < math.inf:
        raise UserError(f"--steps must be from 10 to {_MOST_STEPS:,}, and --low above 0 and below --high.")
    checked, files = load_recipe(recipe, overrides), load_plugins(plugins)
    path = check_output(out, _KIND)
    launcher = choose_launcher(checked.hardware)
    first = load_recipe(checked.stage_recipes()[0], _one_long_stage(steps))
    if first.model.init_from:
        first = load_recipe(first, {"model.init_from": begun_runs(first.model.init_from)[0]})
    rates = np.geomspace(low, high, steps).tolist()
    job = Job.prepare(first)
    job.resolved.announce()
    tell(job.warnings)
    return launcher.launch(partial(with_plugins, files, partial(_sweep, job, rates, path)))


def _one_long_stage(steps: int) -> dict[str, object]:
    return {"train.epochs": steps, "train.unfreeze_epochs": 0, "train.ema": None}


def _sweep(job: Job, rates: list[float], path: Path, backend: Backend) -> RateResult:
    losses: list[float] = []
    machine, display = meet(backend, job.recipe, job.card), Display(len(rates), visible=backend.rank == 0)
    state = initial_state(backend, job.phase_models, None)
    with closing(Phases(job, state, backend, machine, None)) as phases, display.shown():
        phases.enter(0)
        if phases.lacks_features:
            phases.fill_cache(lambda: [float(backend.interrupted())], any)
        if phases.lacks_features:
            raise RunError(f"Interrupted: {path} was not written.")
        for step, rate in enumerate(rates):
            outcome = phases.step(
                partial(phases.prefetcher.step, step), Pace(rate), lambda: [float(backend.interrupted())]
            ).read()
            if any(outcome.flags):
                raise RunError(f"Interrupted: {path} was not written.")
            if not outcome.applied:
                break
            losses.append(outcome.loss)
            display.update(step + 1, [f"loss {outcome.loss:.3f}", f"lr {rate:.2g}"])
            if step >= 10 and np.mean(losses[-3:]) > _DIVERGED * np.mean(losses[:10]):
                break
    if len(losses) < 2:
        raise RunError(
            f"The loss is not finite at a learning rate of {rates[len(losses)]:g}. Try hardware.precision=fp32."
        )
    rates, smooth = rates[: len(losses)], smoothed(losses, len(rates) / 30)
    result = RateResult(suggestion(rates, losses, smooth), rates, losses, path)
    on_writer(backend, partial(_plot, result, smooth))
    return result


def smoothed(losses: list[float], width: float) -> np.ndarray:
    """The losses, smoothed by a window on both sides so that the curve does not lag."""
    weights = np.exp(-0.5 * (np.subtract.outer(*[np.arange(len(losses))] * 2) / width) ** 2)
    return weights @ losses / weights.sum(1)


def suggestion(rates: list[float], losses: list[float], smooth: np.ndarray) -> float | None:
    """A learning rate somewhat below that of the lowest loss, where learning is quick and still stable."""
    lowest, start = int(smooth.argmin()), losses[: max(3, len(losses) // 10)]
    fell = smooth[lowest] < np.mean(start) - np.std(start)
    return float(f"{rates[lowest] / _BELOW_MINIMUM:.2g}") if fell else None


def _plot(result: RateResult, smooth: np.ndarray) -> None:
    lines = [Line(result.rates, result.losses, "#cbd5e1"), Line(result.rates, smooth.tolist())]
    figure = line_chart(lines, "learning rate", (7, 4.2))
    axes = figure.axes[0]
    axes.set(xscale="log", ylabel="training loss", ylim=(0.9 * min(result.losses), 1.1 * max(result.losses[:10])))
    if result.suggestion is not None:
        axes.axvline(result.suggestion, color=COLOURS[1], linestyle="--", label=f"suggested: {result.suggestion:g}")
        axes.legend()
    with replacing(result.plot, _KIND) as partial_path:
        figure.savefig(partial_path, format="png", dpi=130)
