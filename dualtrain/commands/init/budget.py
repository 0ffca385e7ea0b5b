"""`init --hours`: the model, the sizes and the epochs that make the most of a given time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dualtrain.commands.init.speeds import MeasuredSpeeds, PublishedSpeeds, Size, Speeds
from dualtrain.errors import UserError
from dualtrain.resolving.resolver import Resolved
from dualtrain.resolving.training_defaults import BACKBONE, input_size, readable_sizes
from dualtrain.training.job import Job
from dualtrain.units import format_seconds

_LARGER_MODELS = ("convnext_base.fb_in22k_ft_in1k", "convnext_small.fb_in22k_ft_in1k")
_SAMPLES_FOR_LARGER_MODELS = 5000
_LAST_RESORT = "resnet18.a1_in1k"
_SMALLEST_SIDE, _SMALLEST_STAGED_SIDE, _SIDE_STEP = 96, 192, 32
_MOST_EPOCHS = 20
_USED_SHARE = 0.8
"""Of the hours, so that a run which takes a quarter longer than estimated still finishes."""
_VALIDATION_SHARE = 0.3
"""What scoring an image costs beside training on it."""
_FIXED_SECONDS, _EPOCH_SECONDS = 20, 1
"""For starting Python and writing the results and the report, and for each epoch's checkpoint."""
_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Candidate:
    model: str
    sizes: tuple[Size, ...]
    """One, or those of two stages."""
    fewest_epochs: int
    """With time for fewer, a cheaper candidate is the better one."""


@dataclass(frozen=True)
class Choice:
    model: str
    stages: list[tuple[int, Size]]
    """The epochs and the image size of each."""
    seconds: float


@dataclass(frozen=True)
class Budget:
    choice: Choice
    estimate: str
    """For people: how long the run should take, and what that rests on."""


def fit_to_hours(resolved: Resolved, hours: float, target: str | None) -> Budget:
    """Choose for a named target or, without one, for this machine."""
    speeds: Speeds = MeasuredSpeeds(resolved) if target is None else PublishedSpeeds(resolved, target)
    work, candidates = _Work.of(resolved), list(_candidates(resolved))
    speeds.refine(BACKBONE, candidates[-1].sizes[0])  # The smallest size is quick to time on any machine.
    seconds = hours * 3600 * _USED_SHARE
    choice = _best(candidates, work, speeds, seconds)
    for _ in range(_MOST_ROUNDS):
        if sum(speeds.refine(choice.model, size) for _, size in choice.stages) == 0:
            break
        choice = _best(candidates, work, speeds, seconds)
    if choice.seconds > seconds:
        raise UserError(
            f"--hours {hours:g} is too short on {speeds.hardware}, even for one epoch of a small model. Give at least "
            f"{math.ceil(choice.seconds / _USED_SHARE / 36) / 100:g}."
        )
    course = ", then ".join(
        f"{epochs} epoch{'s' if epochs > 1 else ''} at {height}x{width} px "
        f"({1 / speeds.timing(choice.model, (height, width)).sample_seconds:,.1f} samples/s)"
        for epochs, (height, width) in choice.stages
    )
    return Budget(
        choice,
        f"Estimate: {format_seconds(choice.seconds)} on {speeds.hardware}, with set-up and validation, for one fold of "
        f"{work.trained:,} samples. {choice.model} trains for {course}. {speeds.basis}",
    )


def _candidates(resolved: Resolved) -> Iterator[Candidate]:
    """The best first. Resolution is given up before the backbone is, since a smaller one saves a GPU little."""
    recipe, sizes = resolved.recipe, readable_sizes(resolved.dataset)
    full = recipe.train.image_size
    if len(resolved.dataset) >= _SAMPLES_FOR_LARGER_MODELS:
        yield from (Candidate(model, (full,), 12) for model in _LARGER_MODELS)
    yield Candidate(BACKBONE, (full,), 6)
    for side in range(max(full), min(max(full), _SMALLEST_SIDE) - 1, -_SIDE_STEP):
        size = input_size(recipe, sizes, side)
        if side >= _SMALLEST_STAGED_SIDE:
            yield Candidate(BACKBONE, (input_size(recipe, sizes, side * 2 // 3), size), 5)
        else:
            yield Candidate(BACKBONE, (size,), 4)
    yield Candidate(BACKBONE, (size,), 2)
    yield Candidate(_LAST_RESORT, (size,), 1)


@dataclass(frozen=True)
class _Work:
    """What an epoch goes through."""

    trained: int
    validated: float
    """In samples of a training step's size. Validation may take all the images of a bag."""
    decay_share: float

    @classmethod
    def of(cls, resolved: Resolved) -> "_Work":
        labels, shapes, train = Job.of_data(resolved).labels, resolved.dataset.shapes, resolved.recipe.train
        validated = len(labels.validation)
        if shapes.bag and shapes.bag.scores_all:
            lengths = shapes.bag.lengths[labels.validation]
            validated = int((-(-lengths // shapes.views)).sum())
        return cls(len(labels.training) // train.batch_size * train.batch_size, validated, train.decay_share)

    def choice(self, candidate: Candidate, epochs: int, speeds: Speeds) -> Choice:
        """Of two stages, the second lasts as long as the learning rate decays."""
        last = math.ceil(round(epochs * self.decay_share, 6))
        stages = list(zip([epochs - last, last] if candidate.sizes[1:] else [epochs], candidate.sizes, strict=True))
        samples, seconds = self.trained + _VALIDATION_SHARE * self.validated, float(_FIXED_SECONDS)
        for count, size in stages:
            timing = speeds.timing(candidate.model, size)
            seconds += timing.start_seconds + count * (samples * timing.sample_seconds + _EPOCH_SECONDS)
        return Choice(candidate.model, stages, seconds)


def _best(candidates: list[Candidate], work: _Work, speeds: Speeds, seconds: float) -> Choice:
    """The first candidate that fits, with as many epochs as fit. If none does, the cheapest."""
    for candidate in candidates:
        for epochs in range(_MOST_EPOCHS, candidate.fewest_epochs - 1, -1):
            if (choice := work.choice(candidate, epochs, speeds)).seconds <= seconds:
                return choice
    return choice
