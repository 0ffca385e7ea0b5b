"""`dualtrain.plan`."""

import time
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from typing import Any

from dualtrain.backends.protocol import Backend, Target
from dualtrain.backends.selection import choose_launcher
from dualtrain.backends.targets import named_target
from dualtrain.console import say, speaks_for_all, tell, warn
from dualtrain.data.opening import exists
from dualtrain.errors import UserError
from dualtrain.images.instruments import MAX_TILES
from dualtrain.loading.batch import Batch
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.noise import with_noise
from dualtrain.models.network import place_model
from dualtrain.notebook_display import Shown, fields_html, table_html
from dualtrain.planning.feature_plan import Workload, with_cached_features
from dualtrain.planning.phase_model import PhaseModel, examine_phases
from dualtrain.planning.plan import PhasePlan, Plan
from dualtrain.planning.planner import choose_phases, whole_plan
from dualtrain.planning.speedups import unmet_demands
from dualtrain.plugin_guard import naming_plugin_lines, with_plugins
from dualtrain.plugins import Plugins, load_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike, load_recipe
from dualtrain.recipe.phases import phases
from dualtrain.recipe.schema import Recipe
from dualtrain.recipe.values import MAX_COUNT, MAX_STEP
from dualtrain.tasks.encoding import Encoding
from dualtrain.training.fitting import FittedStep
from dualtrain.training.job import Job
from dualtrain.training.machines import agreed_target
from dualtrain.training.schedule import Pace
from dualtrain.training.startup import new_state
from dualtrain.units import format_bytes

_ASSUMED_CLASSES = 10
_WARM_STEPS, _TIMED_STEPS = 2, 3


@dataclass(frozen=True)
class Speed:
    """The measured speed of training, without loading and validation. With stages, the means over all epochs."""

    images_per_second: float
    hours_per_epoch: float | None
    hours_per_run: float | None


@dataclass(frozen=True)
class PlanResult(Shown):
    """How a recipe fits a device, as `plan` worked it out."""

    plan: Plan
    speed: Speed | None = None

    def _repr_html_(self) -> str:
        rows = [
            (number, each.micro_batch, each.accumulation, format_bytes(each.predicted_bytes), each.policy.describe())
            for number, each in enumerate(self.plan.stages, 1)
        ]
        header = ("phase", "micro-batch", "gradient accumulation", "device memory", "recomputed")
        return table_html(header, rows, len(rows)) + (fields_html(vars(self.speed)) if self.speed else "")

    def to_json(self) -> dict[str, Any]:
        return self.plan.to_json() | ({"measured": vars(self.speed)} if self.speed else {})


@naming_plugin_lines()
def plan(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    target: str | None = None,
    measure: bool = False,
    classes: int | None = None,
    samples: int | None = None,
    plugins: Plugins = (),
) -> PlanResult:
    """Work out how a recipe fits this machine, or a named target that need not be present.

    `measure` also times real steps here. `classes` and `samples` stand in for data that is not packed yet.
    """
    checked, files = load_recipe(recipe, overrides), load_plugins(plugins)
    if measure and target is not None:
        raise UserError("--measure times steps on this machine, so it can't be used with --target.")
    if not (
        2 <= (2 if classes is None else classes) <= MAX_COUNT
        and (samples is None or checked.train.batch_size <= samples <= MAX_STEP)
    ):
        raise UserError(
            f"--classes must be from 2 to {MAX_COUNT:,}, and --samples from train.batch_size to {MAX_STEP:,}."
        )
    named = None if target is None else named_target(target, checked.hardware.precision)
    phase_models, samples = _phase_models(checked, classes, samples)
    if named is None:
        launcher = choose_launcher(checked.hardware)
        if measure:
            epochs = [len(phase.epochs) for phase in phases(checked)]
            return launcher.launch(partial(with_plugins, files, partial(_measure, phase_models, epochs, samples)))
        named = launcher.launch(agreed_target)
    return PlanResult(whole_plan(phase_models, named, _chosen(phase_models, named, speaks_for_all())))


def _phase_models(recipe: Recipe, classes: int | None, samples: int | None) -> tuple[list[PhaseModel], int | None]:
    """With the number of training samples, if that is known."""
    missing = [source.path for source in recipe.data.sources if not exists(source.path)]
    if not missing:
        if classes is not None or samples is not None:
            say("Taking the classes and samples of data.path instead of the given ones.")
        job = Job.prepare(recipe)
        job.resolved.announce()
        tell(job.warnings)
        return job.phase_models, len(job.epoch)
    encoding = Encoding.assumed(recipe, classes or _ASSUMED_CLASSES)
    count, views = len(encoding.main.names), recipe.data.views.count if recipe.data.views else 1
    say(f"{missing[0]} is not packed yet: assuming colour images of the model's size in {count} classes.")
    canvas = partial(Canvas, 3, views=views, mask_planes=int(recipe.task.takes_masks))
    phase_models = examine_phases(recipe, encoding, lambda stage: canvas(*stage.train.image_size))
    longest = MAX_TILES if recipe.data.views and recipe.data.views.pick == "all" else views
    return with_cached_features(recipe, phase_models, Workload(0, 0, 0, longest)), samples


def _chosen(phase_models: list[PhaseModel], target: Target, speaks: bool) -> list[PhasePlan]:
    plans = choose_phases(phase_models, target)
    for message in unmet_demands(phase_models, target, plans) if speaks else ():
        warn(message)
    return plans


def _measure(phase_models: list[PhaseModel], epochs: list[int], samples: int | None, backend: Backend) -> PlanResult:
    target = agreed_target(backend)
    plans = _chosen(phase_models, target, backend.rank == 0)
    state = new_state(place_model(phase_models[0].build(backend.traits), backend), phase_models, backend)
    image_seconds = 0.0
    for index, phase_model in enumerate(phase_models):
        step = FittedStep(phase_model, state, backend, target, plans[index])
        image_seconds += (
            _step_seconds(step, phase_model, backend)
            / phase_model.recipe.train.batch_size
            * epochs[index]
            / sum(epochs)
        )
        plans[index] = step.plan
        step.close()
    epoch = None if samples is None else samples * image_seconds / 3600
    return PlanResult(
        whole_plan(phase_models, target, plans), Speed(1 / image_seconds, epoch, epoch and epoch * sum(epochs))
    )


def _step_seconds(step: FittedStep, phase_model: PhaseModel, backend: Backend) -> float:
    def batches(micro_batch: int, accumulation: int) -> Any:
        return map(backend.place, repeat(noise(micro_batch), accumulation))

    @cache
    def noise(micro_batch: int) -> Batch:
        return with_noise(phase_model.blank_batch(micro_batch, backend.staging))

    times = []
    for _ in range(_WARM_STEPS + _TIMED_STEPS):
        step(batches, Pace(phase_model.recipe.train.lr / 100)).read()
        times.append(time.perf_counter())
    return (times[-1] - times[_WARM_STEPS - 1]) / _TIMED_STEPS
