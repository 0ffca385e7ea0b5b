"""What a step of the flagship recipes costs a TPU's host, and which tensors a TPU would pad. It needs no TPU.

    .venv-xla/bin/python -m benchmarks.xla_host [mammography] [whales]

This process is rank 0 of 8 on XLA's CPU device, under the plan for a v5e-8, and its collectives have one member.
The graphs really run, on small images and with an eighth of the channels: tracing and launching cost the same at any
size. The uploads and the search for padding have the recipe's size. Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["PJRT_DEVICE"] = "CPU"

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from timm.models._efficientnet_builder import round_channels

import dualtrain
from benchmarks.padding import padded_tensors
from dualtrain.backends.targets import named_target
from dualtrain.backends.xla.backend import XlaBackend
from dualtrain.backends.xla.replay import LONGEST_UNCHECKED
from dualtrain.loading.batch import Batch
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.noise import with_noise
from dualtrain.memory.apply.policy import apply_policy
from dualtrain.models.network import place_model
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.plan import PhasePlan
from dualtrain.planning.planner import choose_phase
from dualtrain.training.schedule import Pace
from dualtrain.training.startup import new_state
from dualtrain.training.traced_step import TracedStep

# The classes, the channels of a packed image, and the most CPU seconds that a step may cost.
RECIPES = {"mammography": (2, 1, 0.06), "whales": (15_000, 3, 0.15)}
TARGET, PACKED_SIDE, SMALL_SIDE, STEPS = named_target("tpu-v5e-8", "bf16"), 1024, 32, 15


class FirstOfEight(XlaBackend):
    def __init__(self) -> None:
        super().__init__(TARGET.traits, None, bool)
        self.replicas = TARGET.replicas

    def group(self, size: int) -> Any:
        group = super().group(size)
        group.groups = [[0]]
        return group

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return xm.all_reduce(xm.REDUCE_SUM, tensor, groups=[[0]])


def examined(name: str, side: int | None = None) -> PhaseModel:
    classes, channels, _ = RECIPES[name]
    changes = {"model.pretrained": False} | ({"train.image_size": side} if side else {})
    recipe = dualtrain.load_recipe(Path(__file__).parents[1] / "configs" / f"{name}.yaml", changes)
    return PhaseModel.examine(recipe, classes, Canvas(channels, side or PACKED_SIDE, side or PACKED_SIDE))


def built(phase_model: PhaseModel, plan: PhasePlan, backend: XlaBackend) -> tuple[TracedStep, Batch]:
    state = new_state(place_model(phase_model.build(backend.traits), backend), [phase_model], backend)
    apply_policy(state.model, plan.policy, backend)
    grouping = phase_model.layout(backend.replicas).grouping(plan.micro_batch, backend)
    batch = with_noise(phase_model.blank_batch(plan.micro_batch, backend.staging))
    return TracedStep(state, phase_model, backend, grouping, plan.accumulation), batch


def padded_beyond_the_model(step: TracedStep, batch: Batch) -> dict[str, int]:
    """The model's own are those of its backbone alone, on the same images."""
    hlo, device = torch_xla._XLAC._get_xla_tensors_hlo, torch_xla.device()
    step.network.train()
    whole = padded_tensors(hlo([step.one_pass(*batch.tensors()), step.sums]))
    model, images = step.network.model, step.network.images(batch)
    with torch.autocast("xla", torch.bfloat16):
        model.forward_features(torch.zeros(images.shape, dtype=images.dtype).to(device)).sum().backward()
    own = padded_tensors(hlo([each.grad for each in model.parameters() if each.grad is not None]))
    torch_xla._XLAC._clear_pending_irs(str(device))
    return {shape: size for shape, size in whole.items() if shape not in own or "gather" in shape}


def seconds(work: Callable[[], object], clock: Callable[[], float]) -> float:
    started = clock()
    work()
    spent = clock() - started
    xm.wait_device_ops()
    return spent


def measure(name: str, backend: XlaBackend) -> bool:
    real = examined(name)
    plan = choose_phase(real, TARGET)
    step, batch = built(real, plan, backend)
    upload = statistics.median(seconds(lambda: backend.place(batch), time.process_time) for _ in range(STEPS))
    padded = padded_beyond_the_model(step, backend.place(batch))
    with mock.patch(
        "timm.models.efficientnet.round_channels", lambda *given, **named: max(8, round_channels(*given, **named) // 8)
    ):
        step, small = built(examined(name, SMALL_SIDE), plan, backend)

    def one_step() -> None:
        step(lambda: (backend.place(small) for _ in range(plan.accumulation)), Pace(1e-4), lambda: [0.0] * 4)

    # The CPU device computes on other threads, so this one's time is the host's.
    times = [seconds(one_step, time.thread_time) for _ in range(STEPS)]
    usual, checking = statistics.median(times[8:]), times[7]  # Step 8 is traced anew, and compiles nothing.
    total = usual + plan.accumulation * (upload + (checking - usual) / LONGEST_UNCHECKED)
    figures = " | ".join(f"{value:.3f}" for value in (checking, usual, upload * plan.accumulation, total))
    print(f"| {name} | {plan.describe()} | {figures} | {RECIPES[name][2]} | {', '.join(padded) or 'none'} |")
    return total <= RECIPES[name][2] and not padded


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    backend = FirstOfEight()
    print("| Recipe | Plan | Traced step, s | Replayed step | Uploads | Mean in all | Target | Padded tensors |")
    print("|---" * 8 + "|")
    with torch.autograd.set_multithreading_enabled(False):  # Or the backward pass would be traced on another thread.
        met = [measure(name, backend) for name in parser.parse_args().recipes]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
