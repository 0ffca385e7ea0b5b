"""How long training takes: measured on this machine, or worked out for hardware that is not here."""

import io
import math
import tempfile
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dualtrain.backends.selection import backend_name
from dualtrain.backends.targets import named_target
from dualtrain.commands.train import train
from dualtrain.console import say
from dualtrain.errors import RunError
from dualtrain.resolving.resolver import Resolved
from dualtrain.resolving.training_defaults import readable_sizes

Size = tuple[int, int]

RTX_3090_IMAGES_PER_SECOND = {"resnet18": 3482, "convnext_tiny": 819, "convnext_small": 487, "convnext_base": 339}
"""At 224 px, from timm's results/benchmark-train-amp-nhwc-pt112-cu113-rtx3090.csv."""
_RTX_3090 = (936, 71)
PEAKS = {
    "p100": (732, 19),
    "t4": (320, 65),
    "2xt4": (320, 65),
    "v100": (900, 125),
    "l4": (300, 121),
    "a100": (1555, 312),
    "a100-80gb": (2039, 312),
    "h100": (3350, 989),
    "tpu-v3-8": (450, 61),
    "tpu-v5e-1": (819, 197),
    "tpu-v5e-8": (819, 197),
    "tpu-v6e-1": (1640, 918),
    "tpu-v6e-8": (1640, 918),
}
"""The maker's GB/s of memory and 16-bit TFLOPS, for one replica."""
_GPU_EFFICIENCY, _TPU_EFFICIENCY = 0.7, 0.35
"""What a run reaches of a bare step's speed. A TPU's matrix units are of little use to depthwise convolutions."""
_SHORTEST_STEP_SECONDS = 0.05
_DECODED_PIXELS_PER_SECOND = 2 * 110e6
"""For each replica, by two cores of its host."""
_UNTIMED_STEPS, _FEWEST_TIMED_STEPS, _MOST_TIMED_STEPS, _TIMED_SECONDS = 2, 5, 100, 15


@dataclass(frozen=True)
class Timing:
    sample_seconds: float
    """Of training, for each sample."""
    start_seconds: float
    """Planning, compiling and the first steps."""


class Speeds(Protocol):
    hardware: str
    basis: str
    """What the timings rest on, as sentences."""

    def timing(self, model: str, size: Size) -> Timing: ...

    def refine(self, model: str, size: Size) -> bool:
        """Make this timing as exact as it can be. Returns whether anything new was learned."""


def _reference_seconds(model: str, size: Size) -> float:
    """For one image on an RTX 3090."""
    return math.prod(size) / 224**2 / RTX_3090_IMAGES_PER_SECOND[model.partition(".")[0]]


class PublishedSpeeds:
    """timm's published speeds, scaled to a named target."""

    def __init__(self, resolved: Resolved, name: str) -> None:
        target, dataset = named_target(name, "auto"), resolved.dataset
        ratio = min(own / reference for own, reference in zip(PEAKS[target.name], _RTX_3090, strict=True))
        efficiency = _TPU_EFFICIENCY if target.traits.lazy else _GPU_EFFICIENCY
        # Batches of this size don't fill a much faster device.
        self._speed = min(ratio, math.sqrt(ratio)) * efficiency * target.replicas
        self._views, self._start_seconds = dataset.shapes.views, 300 if target.traits.lazy else 60
        pixels = self._views * float(np.prod(readable_sizes(dataset), axis=1, dtype=float).mean())
        self._least_seconds = max(
            pixels / _DECODED_PIXELS_PER_SECOND / target.replicas,
            _SHORTEST_STEP_SECONDS / resolved.recipe.train.batch_size,
        )
        self.hardware = target.name
        self.basis = (
            f"It rests on timm's published speed on an RTX 3090, times {self._speed:.2g} for the memory bandwidth and "
            f"arithmetic of {target.name}. That was not measured and may be off by a factor of 2 or more. Without "
            "--target, init measures the machine that it runs on."
        )

    def timing(self, model: str, size: Size) -> Timing:
        seconds = self._views * _reference_seconds(model, size) / self._speed
        return Timing(max(seconds, self._least_seconds), self._start_seconds)

    def refine(self, model: str, size: Size) -> bool:
        return False


class MeasuredSpeeds:
    """Short runs on the real data, with random weights so that nothing is downloaded."""

    def __init__(self, resolved: Resolved) -> None:
        self._recipe = resolved.recipe
        self._measured: dict[tuple[str, Size], Timing] = {}
        self._settled: set[tuple[str, Size]] = set()
        self.hardware = f"this machine ({backend_name(resolved.recipe.hardware)})"
        self.basis = "It rests on training steps that were timed here, on these data, under the machine's present load."

    def timing(self, model: str, size: Size) -> Timing:
        """Scaled from the measurement that is most alike. `refine` must have made one."""
        ratios = {each: _reference_seconds(model, size) / _reference_seconds(*each) for each in self._measured}
        nearest = min(ratios, key=lambda each: (each[0] != model, abs(math.log(ratios[each]))))
        return Timing(self._measured[nearest].sample_seconds * ratios[nearest], self._measured[nearest].start_seconds)

    def refine(self, model: str, size: Size) -> bool:
        """Time about `_TIMED_SECONDS` of steps. The very first timing is short, since nothing says how long that is."""
        if (model, size) in self._settled:
            return False
        say(f"Timing {model} at {size[0]}x{size[1]} px.")
        steps = _FEWEST_TIMED_STEPS
        if self._measured:
            self._settled.add((model, size))
            step_seconds = self.timing(model, size).sample_seconds * self._recipe.train.batch_size
            steps = int(np.clip(_TIMED_SECONDS / step_seconds, _FEWEST_TIMED_STEPS, _MOST_TIMED_STEPS))
        self._measured[model, size] = self._measure(model, size, _UNTIMED_STEPS + steps)
        return True

    def _measure(self, model: str, size: Size, steps: int) -> Timing:
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            changes = {
                "model.name": model,
                "model.pretrained": False,
                "data.validation": None,
                "train.image_size": size,
                "train.epochs": 1000,
                "run": {"dir": folder, "stop_at_step": steps, "log_every": 1, "trackers": [], "report": False},
            }
            summary = train(self._recipe, changes).summary
        if summary["stop_reason"] != "stop_at_step":
            raise RunError(f"The timing was stopped ({summary['stop_reason']}), so no recipe was written.")
        start = summary["seconds"]["set-up"] + summary["seconds"]["first steps"]
        return Timing(1 / summary["images_per_second"], start)
