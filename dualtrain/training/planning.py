"""`dualtrain.plan`."""

import time
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from typing import Any

from dualtrain.backends.protocol import Backend, Target
from dualtrain.backends.selection import choose_launcher
from dualtrain.backends.targets import named_target
from dualtrain.data.batch import Batch
from dualtrain.data.decoding import Canvas
from dualtrain.data.noise import noise_batch
from dualtrain.data.opening import exists
from dualtrain.errors import UserError
from dualtrain.memory.plan import Plan
from dualtrain.memory.planner import choose_plan
from dualtrain.memory.workload import Workload
from dualtrain.models.network import place_model
from dualtrain.models.optimizers import build_optimizer
from dualtrain.recipe.loading import Overrides, RecipeLike, load_recipe
from dualtrain.recipe.schema import Recipe
from dualtrain.reporting.console import say
from dualtrain.training.fitting import FittedStep
from dualtrain.training.job import Job
from dualtrain.training.state import State
from dualtrain.training.stopping import Vote

_ASSUMED_CLASSES = 10
_WARM_STEPS, _TIMED_STEPS = 2, 3


@dataclass(frozen=True)
class Speed:
    """Of training alone: loading and validation are not in it."""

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
) -> PlanResult:
    """Work out how a recipe fits this machine, or a named target that need not be present.

    `measure` also times real steps here. `classes` and `samples` stand in for data that is not packed yet.
    """
    checked = load_recipe(recipe, overrides)
    if measure and target is not None:
        raise UserError("--measure times steps on this machine, so it can't be used with --target.")
    if (classes is not None and classes < 2) or (samples is not None and samples < checked.train.batch_size):
        raise UserError("--classes must be at least 2, and --samples at least train.batch_size.")
    named = None if target is None else named_target(target, checked.hardware.precision)
    workload = _workload(checked, classes, samples)
    if named is not None:
        return PlanResult(choose_plan(workload, named))
    launcher = choose_launcher(checked.hardware)
    if measure:
        return launcher.launch(partial(_measure, workload))
    return PlanResult(choose_plan(workload, launcher.launch(_target_of)))


def _workload(recipe: Recipe, classes: int | None, samples: int | None) -> Workload:
    missing = [source.path for source in recipe.data.sources if not exists(source.path)]
    if not missing:
        if classes is not None or samples is not None:
            say("Taking the classes and samples of data.path instead of the given ones.")
        return Job.prepare(recipe).workload
    classes = classes or _ASSUMED_CLASSES
    say(f"{missing[0]} is not packed yet: assuming colour images of the model's size in {classes} classes.")
    canvas = Canvas(3, *recipe.train.image_size, views=recipe.data.views.count if recipe.data.views else 1)
    return Workload.examine(recipe, classes, canvas, samples)


def _target_of(backend: Backend) -> Target:
    return backend.target()


def _measure(workload: Workload, backend: Backend) -> PlanResult:
    train = workload.recipe.train
    model = place_model(workload.build(backend.traits), backend)
    step = FittedStep(workload, State(model, build_optimizer(model, train, backend.traits)), backend, None)

    def batches(micro_batch: int, accumulation: int) -> Any:
        return map(backend.place, repeat(noise(micro_batch), accumulation))

    @cache
    def noise(micro_batch: int) -> Batch:
        return noise_batch(workload.canvas, micro_batch, backend.staging)

    times = []
    for _ in range(_WARM_STEPS + _TIMED_STEPS):
        step(batches, train.lr / 100, lambda: [0.0] * len(Vote)).read()
        times.append(time.perf_counter())
    step_seconds = (times[-1] - times[_WARM_STEPS - 1]) / _TIMED_STEPS
    epoch = None if workload.samples is None else workload.samples // train.batch_size * step_seconds / 3600
    return PlanResult(step.whole_plan, Speed(train.batch_size / step_seconds, epoch, epoch and epoch * train.epochs))
