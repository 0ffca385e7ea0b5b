"""Trying a user's task on one batch, so that a mistake which would break a promise in silence stops the run at once.

First it runs on tensors without values, where reading one raises. Then it runs on a few samples in several
combinations, to see whether any sample's result depends on the others.
"""

import inspect
import random
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits
from dualtrain.evaluation.cases import Cases
from dualtrain.loading import draws
from dualtrain.loading.batch import MASK, Batch
from dualtrain.loading.cropping import Cropping
from dualtrain.models.build import seeded
from dualtrain.models.network import Network
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.plugin_guard import PluginError, described
from dualtrain.plugins import own_files
from dualtrain.tasks.base import Targets, Task
from dualtrain.tasks.labels import Labels
from dualtrain.tasks.micro_batch import MicroBatch
from dualtrain.tasks.objective import Objective, frozen_module

_SAMPLES = 6
_BATCH, _OTHER_NEIGHBOURS, _OTHER_FIRST = [0, 1, 2], [0, 3, 4], [5, 1, 2]
_RANDOM = re.compile(r"rand(n|int|perm)?(_like)?|(bernoulli|multinomial|normal|uniform|poisson|exponential|random)_?")
_EACH_ALONE = (
    "Each sample's result must come from that sample alone, or it would change with the micro-batch and the number "
    "of devices. Sum and average over every axis but the first, as in x.flatten(1).sum(1)."
)


def try_task(phase_model: PhaseModel, labels: Labels) -> None:
    task = phase_model.encoding.main
    samples = labels.training[np.linspace(0, len(labels.training) - 1, _SAMPLES).astype(int)]
    with seeded(0):
        batch = _batch_of(phase_model, labels, samples)
        outputs, prepared, has_frozen = _without_values(phase_model, batch)
        objective = Objective(phase_model.recipe, phase_model.encoding, _backend("cpu"))
        targets, outputs = objective.targets(batch), torch.randn(outputs.shape)
        if has_frozen:  # Running it here would take long, and it is in eval mode.
            prepared = {name: (2 * torch.rand(each.shape)).to(each.dtype) for name, each in prepared.items()}
        elif task.overrides("prepare"):
            images = torch.rand(_SAMPLES, phase_model.encoding.channels, *phase_model.recipe.train.image_size)
            given = images, targets, batch.draws[:, 0, draws.TASK_KEY]
            _check_each_alone(task.prepare, partial(_prepare, task), given)
            prepared = _prepare(task, *given)[1]
        _check_each_alone(task.loss, objective.tasks[0].loss, (outputs, targets | prepared))
        if task.has_labels() and not task.has_own_rows:
            _check_empty_sample(objective.tasks[0], outputs, targets, prepared)
            _check_each_alone(task.predict, lambda each: _sorted_values(task.predict(each)), (outputs,))
            _try_metrics(phase_model, objective.rows(outputs, batch).numpy(), labels.truth[samples])


def _backend(device: str) -> EagerBackend:
    return EagerBackend(torch.device(device), cpu_traits("fp32"), device, bool)


def _batch_of(phase_model: PhaseModel, labels: Labels, samples: np.ndarray) -> Batch:
    """Real targets, without pixels."""
    cropping, canvas = Cropping.of(phase_model.recipe), phase_model.canvas
    batch = phase_model.blank_batch(_SAMPLES, lambda shape, dtype: torch.empty(shape, dtype=dtype))
    sizes = np.tile([canvas.height, canvas.width], (_SAMPLES, canvas.views, 1))
    batch.sizes.numpy()[:], batch.windows.numpy()[:] = sizes, cropping.centred(sizes)
    batch.draws.numpy()[:] = draws.draw(cropping.augment, cropping.size, 0, 0, _SAMPLES, canvas.views)
    for name, target in batch.targets.items():
        target.numpy()[:] = torch.randint(2, target.shape) if name == MASK else labels.targets[name][samples]
    return batch


def _without_values(phase_model: PhaseModel, batch: Batch) -> tuple[Tensor, Targets, bool]:
    """The main task's outputs and what it prepares, as shapes, and whether it has a frozen module."""
    backend, recipe, task = _backend("meta"), phase_model.recipe, phase_model.encoding.main
    with torch.device("meta"):
        model, frozen = phase_model.build(backend.traits), frozen_module(task, 0, False)
    network, batch = Network(model, recipe, backend).eval(), batch.map(lambda each: each.to("meta"))
    objective = Objective(recipe, phase_model.encoding, backend, frozen)
    shape = (_SAMPLES * phase_model.canvas.views, phase_model.encoding.channels, *recipe.train.image_size)
    with _as_declared(task.prepare):
        images, prepared = objective.prepared(network, torch.empty(shape, device="meta"), batch)
        if images.shape != shape or any(each.shape[:1] != (_SAMPLES,) for each in prepared.values()):
            raise ValueError("the images must keep their shape, and each further target must be [N, ...]")
    outputs = phase_model.encoding.main_part(network.outputs(images, batch))
    with _as_declared(task.loss):
        losses = objective.tasks[0].loss(outputs, objective.targets(batch) | prepared)
        if not (isinstance(losses, Tensor) and losses.requires_grad):
            raise ValueError("it must return a tensor with a gradient. Don't detach the outputs, or take their argmax")
        if losses.dim() and losses.shape != (_SAMPLES,):  # For a lone number, the second trial finds the line.
            sides = ", ".join("N" if side == _SAMPLES else str(side) for side in losses.shape)
            raise ValueError(f"it must return one loss for each sample, [N], and returns [{sides}]")
    if task.has_labels() and not task.has_own_rows:
        with _as_declared(task.predict), torch.no_grad():
            objective.rows(outputs, batch)
    return outputs, prepared, frozen is not None


class _RefusingChance(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _RANDOM.fullmatch(getattr(func, "__name__", "")):
            raise _chance(_users_line())
        return func(*args, **(kwargs or {}))


@contextmanager
def _as_declared(method: Callable[..., Any]) -> Iterator[None]:
    """Refuse random numbers, and name the method for an error that our own code finds in what it returns."""
    before = random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]
    try:
        with _RefusingChance():
            yield
    except (ValueError, TypeError, AttributeError) as error:
        if any(frame.filename in own_files() for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise PluginError(f"{_definition(method)}: {error}. See docs/own-task.md.") from error
    if before != (random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]):
        raise _chance(_definition(method))


def _chance(place: str) -> PluginError:
    return PluginError(
        f"{place} draws random numbers, which would change with the micro-batch and the number of devices. Draw them "
        "in prepare(), with batch.random(...)."
    )


def _prepare(task: Task, images: Tensor, targets: Targets, keys: Tensor) -> tuple[Tensor, Targets]:
    return task.prepare(MicroBatch(images, lambda: images, lambda: targets, keys, None))


def _sorted_values(predicted: Targets) -> list[Tensor]:
    """Equal confidences may come in any order."""
    return [each.reshape(len(each), -1).sort(1).values for each in predicted.values()]


@torch.no_grad()
def _check_each_alone(method: Callable[..., Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    for first in range(0, _SAMPLES, 2):  # Any one sample may have a loss of 0, as an image without a box may.
        _check_first_alone(method, function, tree_map(partial(torch.roll, shifts=-first, dims=0), arguments))


def _check_first_alone(method: Callable[..., Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    def run(rows: list[int]) -> list[Tensor]:
        return tree_leaves(function(*tree_map(itemgetter(rows), arguments)))

    usual = run(_BATCH)
    pairs = (pair for rows in (_OTHER_NEIGHBOURS, [0]) for pair in zip(usual, run(rows), strict=True))
    if all(one.dim() and _agree(one[:1], other[:1]) for one, other in pairs):
        return
    recordings = []
    for rows in (_BATCH, _OTHER_NEIGHBOURS, _OTHER_FIRST):
        with _Recording() as recording:
            run(rows)
        recordings.append(recording.results)
    for (line, result), (_, with_others), (_, with_first) in zip(*recordings, strict=False):
        # One number that changes with the first sample, and also with the others.
        if ((result != with_others) & (result != with_first) & (result == result)).any():
            raise PluginError(f"{line} mixes the samples of a batch. {_EACH_ALONE}")
    raise PluginError(f"{_definition(method)} depends on the other samples, or on their number. {_EACH_ALONE}")


@torch.no_grad()
def _check_empty_sample(task: Task, outputs: Tensor, targets: Targets, prepared: Targets) -> None:
    """Or each step with such a sample would be dropped, with no more than a warning."""
    paddings = {name: kind.padding for name, kind in task.targets.items() if kind.padding}
    empty = {name: torch.zeros_like(targets[name]) + torch.tensor(row) for name, row in paddings.items()}
    usual, without = (task.loss(outputs, targets | each | prepared).isfinite() for each in ({}, empty))
    if (usual & ~without).any():
        raise PluginError(
            f"{_definition(task.loss)} is not finite for a sample without any {' or '.join(empty)} in view, as a crop "
            "may leave it. Where you divide by their number, use .clamp(min=1)."
        )


class _Recording(TorchFunctionMode):
    """Keeps every tensor that the user's lines make."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[str, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, line = func(*args, **(kwargs or {})), _users_line()
        self.results += [(line, each.clone()) for each in tree_leaves(result) if line and isinstance(each, Tensor)]
        return result


def _agree(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one.double(), other.double(), 1e-4, 1e-6, equal_nan=True)


def _try_metrics(phase_model: PhaseModel, rows: np.ndarray, truth: np.ndarray) -> None:
    """Or a mistake in them would show only after an epoch, and one in the picture after the last."""
    task, names = phase_model.encoding.main, np.arange(_SAMPLES).astype(str)
    scores, blank = task.in_pixels(rows, partial(task.original_sizes, truth)), np.full(_SAMPLES, "", object)
    cases = Cases(names, np.arange(_SAMPLES), truth, blank, blank, np.zeros(_SAMPLES, int))
    evaluator = task.evaluator(phase_model.recipe.task, cases)
    name, value = next(iter(evaluator.measure(scores).items()))
    perfect = task.perfect_scores(truth) if evaluator.sign > 0 and value > 0 else None
    if perfect is not None and evaluator.measure(perfect)[name] == 0:
        raise PluginError(
            f"The metric {name} is 0 for the truth itself and {value:.3g} for random outputs, so the worst epoch "
            "would count as the best. Give its Metric lower_is_better=True."
        )
    if not isinstance(task.illustrated(Image.new("RGB", (64, 64)), truth[0], np.nan_to_num(scores[0])), Image.Image):
        raise PluginError(f"{_definition(task.picture)}: it must return a PIL image.")


def _users_line() -> str:
    frames = [frame for frame in traceback.extract_stack() if frame.filename in own_files()]
    return described(frames[-1]) if frames else ""


def _definition(method: Callable[..., Any]) -> str:
    code = inspect.unwrap(method).__code__
    return f"{code.co_filename}, line {code.co_firstlineno}, in {code.co_name}"
