"""The stored results as Markdown tables, and the targets that they miss."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.defaults.sets import SETS, Scale

CONTESTANTS = ("release", "fastai", "defaults")
FAMILIES = (
    "resnet18.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_tiny.fb_in22k_ft_in1k",
    "vit_small_patch14_dinov2.lvd142m",
)
FAMILY_EPOCHS = 4
RATE_FACTORS = {"x0.3": 0.3, "x3": 3}
_MOST_ERROR_SHARE, _MOST_PADDING = 0.5, 0.05


class Results:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def path(self, name: str, contestant: str, seed: int) -> Path:
        return self._folder / f"{name}.{contestant}.{seed}.json"

    def get(self, name: str, contestant: str, seed: int) -> dict[str, Any] | None:
        path = self.path(name, contestant, seed)
        return json.loads(path.read_bytes()) if path.exists() else None


def contest(results: Results, seeds: int) -> Iterator[str]:
    """Print each set's mean error, with the range of its seeds."""
    print(f"| Set | {' | '.join(CONTESTANTS)} | TFLOP of each | Padding then and now |\n{'|---' * 6}|")
    errors: dict[str, dict[str, float]] = {each: {} for each in CONTESTANTS}
    for name in SETS:
        cells, firsts = [], {}
        for contestant in CONTESTANTS:
            runs = [run for seed in range(seeds) if (run := results.get(name, contestant, seed))]
            if len(runs) < seeds:
                yield f"{name}: {contestant} has run with {len(runs)} of {seeds} seeds."
            if each := [run["error"] for run in runs]:
                errors[contestant][name], firsts[contestant] = mean(each), runs[0]
            cells.append(f"{mean(each):.3f} ({min(each):.3f} to {max(each):.3f})" if each else "")
        cells.append(", ".join(f"{run['flops'] / 1e12:.2f}" for run in firsts.values()))
        cells.append(", ".join(f"{run['padding']:.1%}" for run in firsts.values() if "padding" in run))
        print(f"| {name} | {' | '.join(cells)} |")
        if errors["defaults"].get(name, 0) > errors["release"].get(name, 1):
            yield f"{name}: the defaults are worse than the release's."
        if firsts.get("defaults", {}).get("padding", 0) > _MOST_PADDING:
            yield f"{name}: over {_MOST_PADDING:.0%} of the input is padding."
    for rival, most in (("release", _MOST_ERROR_SHARE), ("fastai", 1)):
        if shared := errors["defaults"].keys() & errors[rival].keys():
            own, other = (mean(errors[each][name] for name in shared) for each in ("defaults", rival))
            print(
                f"\nMean error on {len(shared)} sets: {own:.3f}, which is {own / other:.2f} of {rival}'s {other:.3f}."
            )
            if own > most * other:
                yield f"The defaults make over {most} times the errors of {rival}."


def families(results: Results, names: list[str], scale: Scale) -> Iterator[str]:
    """Print each model's error at three learning rates. Noise is the standard error of a share of the test images."""
    print(f"\n| Set | Model | 0.3 times the rate | The chosen rate | 3 times the rate | Noise |\n{'|---' * 6}|")
    for name in names:
        for model in FAMILIES:
            runs = [results.get(name, f"{model}-{label}", 0) for label in ("x0.3", "x1", "x3")]
            if len(errors := [run["error"] for run in runs if run]) < len(runs):
                yield f"{name}: {model} has not run at all three rates."
                continue
            noise = math.sqrt(min(errors) * (1 - min(errors)) / scale.test)
            print(f"| {name} | {model} | {' | '.join(f'{each:.3f}' for each in (*errors, noise))} |")
            if errors[1] > min(errors) + noise:
                yield f"{name}: the rate that is chosen for {model} is not within noise of the best."
