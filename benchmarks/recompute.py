"""dualtrain's plan for a tight budget against timm's `set_grad_checkpointing`, side by side.

    python benchmarks/recompute.py              # on a GPU: EfficientNet-B2, 1024 px, 4.7 GB
    python benchmarks/recompute.py --size 256   # on a CPU: the budget scales with the area and the precision

Both take steps of AdamW on batches of 8 that are already in memory, in turns. dualtrain's time includes its
uploads and resampling. Exits with 1 unless it is at least 1.1 times as fast.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import timm
import torch

import dualtrain
from dualtrain.backends.protocol import Backend
from dualtrain.backends.selection import choose_launcher
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.noise import with_noise
from dualtrain.models.network import place_model
from dualtrain.models.optimizers import build_optimizer
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.planner import choose_phase
from dualtrain.training.fitting import FittedStep
from dualtrain.training.schedule import Pace
from dualtrain.training.state import State

MODEL, MICRO_BATCH, BUDGET_BYTES, TARGET = "efficientnet_b2", 8, 4.7e9, 1.1


def phase_model_of(options: argparse.Namespace, memory: str) -> PhaseModel:
    content = {
        "data": {"path": "unused"},
        "model": {"name": MODEL, "pretrained": False},
        "train": {"image_size": options.size, "batch_size": MICRO_BATCH * options.passes, "norm_batch": MICRO_BATCH},
        "hardware": {"memory": memory, "compile": options.compile},
    }
    return PhaseModel.examine(dualtrain.load_recipe(content), 2, Canvas(3, options.size, options.size))


def dualtrain_step(options: argparse.Namespace, backend: Backend) -> Callable[[], object]:
    budget = BUDGET_BYTES
    if options.size != 1024 or backend.traits.precision == "fp32":
        # Weights and optimizer stay as they are; the rest of the budget scales as the activations do.
        plain = choose_phase(phase_model_of(options, "auto"), backend.target())
        fixed = plain.state_bytes + plain.gradient_bytes
        budget = fixed + (budget - fixed) * (options.size / 1024) ** 2 * (1 + (backend.traits.precision == "fp32"))
    phase_model = phase_model_of(options, f"{budget:.0f}B")
    model = place_model(phase_model.build(backend.traits), backend)
    state = State(model, build_optimizer(model, phase_model.recipe.train, backend.traits))
    step = FittedStep(phase_model, state, backend, backend.target(), choose_phase(phase_model, backend.target()))
    print(f"{backend.description}, budget {budget / 1e9:.2f} GB: {step.plan.describe()}")
    batch = with_noise(phase_model.blank_batch(MICRO_BATCH, backend.staging))
    return lambda: step(lambda _, passes: map(backend.place, [batch] * passes), Pace(1e-5))


def timm_step(options: argparse.Namespace, backend: Backend) -> Callable[[], object]:
    model = timm.create_model(MODEL, num_classes=2).to(backend.device, memory_format=torch.channels_last)
    model.set_grad_checkpointing()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    shape = (MICRO_BATCH, 3, options.size, options.size)
    images = torch.randn(shape, device=backend.device).contiguous(memory_format=torch.channels_last)
    labels = torch.arange(MICRO_BATCH, device=backend.device) % 2

    def step() -> None:
        for _ in range(options.passes):
            with backend.autocast():
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(options: argparse.Namespace, backend: Backend) -> float:
    steps = {"dualtrain": dualtrain_step(options, backend)}
    backend.limit_memory(backend.target().capacity_bytes)  # Two models share the device from here on.
    steps["timm checkpointing"] = timm_step(options, backend)
    speeds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.repeats + 1):
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            backend.constant([0]).item()  # Waits for the device.
            speeds[name].append(MICRO_BATCH * options.passes / (time.perf_counter() - started))
    for name, (_, *timed) in speeds.items():
        print(f"{name}: {statistics.median(timed):.2f} images/s ({min(timed):.2f} to {max(timed):.2f})")
    ours, theirs = (statistics.median(each[1:]) for each in speeds.values())
    return ours / theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--passes", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    ratio = choose_launcher(phase_model_of(options, "auto").recipe.hardware).launch(partial(compare, options))
    print(f"Ratio {ratio:.3f}, target {TARGET}")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
