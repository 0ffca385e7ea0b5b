"""The plans of many timm families for a T4, and the CPU seconds that each takes to make.

    .venv/bin/python -m benchmarks.fitting.plans [model ...] [--check]

All are 16-bit, with AdamW, batch 32, `norm_batch` 8 and nothing frozen. Each is made in a fresh process, whose imports
count. `--check` also runs real steps at a small size. Exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dualtrain
from benchmarks.fitting import exactness
from benchmarks.fitting.families import MODELS
from dualtrain.backends.targets import named_target
from dualtrain.loading.decoding import Canvas
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.plan import PhasePlan
from dualtrain.planning.planner import closest_phase

T4, IMPORT_SECONDS = named_target("t4", "auto"), time.process_time()
MOST_SECONDS, MOST_BYTES, SHARE = 20, 2e9, 0.9
# The model, the size, the images of a sample, the budget, and the most tensor bytes.
SINGLE_CASES = [
    ("efficientnet_b2", 1024, 1, 0, 0.8e9),
    ("efficientnet_b2", 4096, 1, T4.capacity_bytes, T4.tensor_budget(T4.capacity_bytes)),
    ("densenet121", 1536, 1, T4.capacity_bytes, T4.tensor_budget(T4.capacity_bytes)),
    ("convnext_tiny", 512, 256, T4.capacity_bytes, T4.tensor_budget(T4.capacity_bytes)),
]


def examined(name: str, size: int, views: int = 1, *overrides: str) -> PhaseModel:
    train = {"image_size": size, "batch_size": 32, "norm_batch": 8}
    content = {"data": {"path": "not-packed"}, "model": {"name": name, "pretrained": False}, "train": train}
    return PhaseModel.examine(dualtrain.load_recipe(content, overrides), 2, Canvas(3, size, size, views=views))


def timed_plan(name: str, size: int, views: int, budget: int) -> tuple[PhasePlan | str, float]:
    try:
        plan: PhasePlan | str = closest_phase(examined(name, size, views), T4, budget)
    except dualtrain.UserError as error:
        plan = str(error)
    return plan, IMPORT_SECONDS + time.process_time()


def apart(work: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(work, args)


def cells(plan: PhasePlan | str, seconds: float) -> str:
    figures = f"{plan} | " if isinstance(plan, str) else f"{plan.tensor_bytes / 1e9:.2f} | {plan.extra_compute:.1f}"
    return f"{figures} | {seconds:.0f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--check", action="store_true")
    given = parser.parse_args()
    small, fitting, holds = [], [], []
    print("| Model | Smallest at 1024 px, GB | Extra work | s | For a T4 at 2048 px, GB | Extra work | s |", end="")
    print(" Gradients' error | Predicted over real bytes |" * given.check)
    for name in given.models or MODELS.values():
        (least, seconds), (large, more) = (
            apart(timed_plan, name, 1024, 1, 0),
            apart(timed_plan, name, 2048, 1, T4.capacity_bytes),
        )
        small.append(not isinstance(least, str) and least.tensor_bytes <= MOST_BYTES)
        fitting.append(not isinstance(large, str) and large.predicted_bytes <= T4.capacity_bytes)
        holds.append(max(seconds, more) <= MOST_SECONDS)
        row = f"| {name} | {cells(least, seconds)} | {cells(large, more)} |"
        if given.check:
            error, ratio = apart(
                exactness.check, partial(examined, name), None if isinstance(least, str) else least.policy
            )
            holds.append(error < 1e-8 and abs(ratio - 1) <= 0.05)
            row += f" {error:.0e} | {ratio:.3f} |"
        print(row, flush=True)
    print(f"{sum(small)} of {len(small)} need at most 2 GB, and {sum(fitting)} fit a T4 at 2048 px.")
    for name, size, views, budget, most in [] if given.models else SINGLE_CASES:
        plan, seconds = apart(timed_plan, name, size, views, budget)
        holds.append(not isinstance(plan, str) and plan.tensor_bytes <= most and seconds <= MOST_SECONDS)
        print(f"| {name}, {views} x {size} px | {cells(plan, seconds)} |", flush=True)
    return int(not all(holds) or min(sum(small), sum(fitting)) < SHARE * len(small))


if __name__ == "__main__":
    sys.exit(main())
