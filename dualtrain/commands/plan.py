"""`dualtrain.plan`."""

import time
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from typing import Any

from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.backends.targets import named_target
from dualtrain.console import say
from dualtrain.data.labels import Encoding
from dualtrain.data.opening import exists
from dualtrain.errors import UserError
from dualtrain.loading.batch import Batch
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.noise import with_noise
from dualtrain.memory.phase_model import Workload, examine_phases
from dualtrain.memory.plan import Plan
from dualtrain.memory.planner import choose_stages, whole_plan
from dualtrain.models.network import place_model
from dualtrain.plugins import Plugins, load_plugins, with_plugins
from dualtrain.recipe.loading import Overrides, RecipeLike, load_recipe
from dualtrain.recipe.phases import phases
from dualtrain.recipe.schema import Recipe
from dualtrain.training.fitting import FittedStep
from dualtrain.training.job import Job
from dualtrain.training.machines import agreed_target
from dualtrain.training.schedule import Pace
from dualtrain.training.startup import new_state
from dualtrain.training.stopping import Vote

_ASSUMED_CLASSES = 10
_WARM_STEPS, _TIMED_STEPS = 2, 3


@dataclass(frozen=True)
class Speed:
    """Of training alone: loading and validation are not in it. With stages, the means over all epochs."""

    images_per_second: float
    hours_per_epoch: float | None
    hours_per_run: float | None


@dataclass(frozen=True)
class PlanResult:
    plan: Plan
    speed: Speed | None = None

    def to_json(self) -> dict[str, Any]:
        return self.plan.to_json() | ({"measured": vars(self.speed)} if self.speed else {})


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
    if (classes is not None and classes < 2) or (samples is not None and samples < checked.train.batch_size):
        raise UserError("--classes must be at least 2, and --samples at least train.batch_size.")
    named = None if target is None else named_target(target, checked.hardware.precision)
    workloads, samples = _workloads(checked, classes, samples)
    if named is None:
        launcher = choose_launcher(checked.hardware)
        if measure:
            epochs = [len(phase.epochs) for phase in phases(checked)]
            return launcher.launch(partial(with_plugins, files, partial(_measure, workloads, epochs, samples)))
        named = launcher.launch(agreed_target)
    return PlanResult(whole_plan(workloads, named, choose_stages(workloads, named)))


def _workloads(recipe: Recipe, classes: int | None, samples: int | None) -> tuple[list[Workload], int | None]:
    """With the number of training samples, if that is known."""
    missing = [source.path for source in recipe.data.sources if not exists(source.path)]
    if not missing:
        if classes is not None or samples is not None:
            say("Taking the classes and samples of data.path instead of the given ones.")
        job = Job.prepare(recipe)
        return job.workloads, len(job.labels.training)
    encoding = Encoding.assumed(recipe, classes or _ASSUMED_CLASSES)
    count, views = len(encoding.main.names), recipe.data.views.count if recipe.data.views else 1
    say(f"{missing[0]} is not packed yet: assuming colour images of the model's size in {count} classes.")
    return examine_phases(recipe, encoding, lambda stage: Canvas(3, *stage.train.image_size, views=views)), samples


def _measure(workloads: list[Workload], epochs: list[int], samples: int | None, backend: Backend) -> PlanResult:
    target = agreed_target(backend)
    stages = choose_stages(workloads, target)
    state = new_state(place_model(workloads[0].build(backend.traits), backend), workloads, backend)
    image_seconds = 0.0
    for index, workload in enumerate(workloads):
        step = FittedStep(workload, state, backend, target, stages[index])
        image_seconds += (
            _step_seconds(step, workload, backend) / workload.recipe.train.batch_size * epochs[index] / sum(epochs)
        )
        stages[index] = step.plan
        step.close()
    epoch = None if samples is None else samples * image_seconds / 3600
    return PlanResult(
        whole_plan(workloads, target, stages), Speed(1 / image_seconds, epoch, epoch and epoch * sum(epochs))
    )


def _step_seconds(step: FittedStep, workload: Workload, backend: Backend) -> float:
    def batches(micro_batch: int, accumulation: int) -> Any:
        return map(backend.place, repeat(noise(micro_batch), accumulation))

    @cache
    def noise(micro_batch: int) -> Batch:
        return with_noise(workload.blank_batch(micro_batch, backend.staging))

    times = []
    for _ in range(_WARM_STEPS + _TIMED_STEPS):
        step(batches, Pace(workload.recipe.train.lr / 100), lambda: [0.0] * len(Vote)).read()
        times.append(time.perf_counter())
    return (times[-1] - times[_WARM_STEPS - 1]) / _TIMED_STEPS
