"""The speed-ups of a pass (torch.compile, a CUDA graph and cuDNN's search), and when each can't be used."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from dualtrain.backends.protocol import Target
from dualtrain.errors import UserError
from dualtrain.memory.apply.policy import CheckpointPolicy
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.plan import PhasePlan


@dataclass(frozen=True)
class Speedup:
    key: str
    """In the recipe's `hardware`."""
    field: str
    """In a stage's plan."""
    title: str

    def setting(self, phase_model: PhaseModel) -> bool | str:
        return getattr(phase_model.recipe.hardware, self.key)


COMPILE = Speedup("compile", "compiled", "compiling")
GRAPH = Speedup("cuda_graph", "graphed", "a CUDA graph")
SEARCH = Speedup("autotune", "autotuned", "cuDNN's search")
SPEEDUPS = (COMPILE, GRAPH, SEARCH)
"""In the order in which they are tried. cuDNN's quicker kernels show only once launches no longer limit the card."""


def obstacle(
    speedup: Speedup, phase_model: PhaseModel, target: Target, micro_batch: int, recomputes: bool = False
) -> str | None:
    traits = target.traits
    if phase_model.features:
        return "only the head runs, over cached features"
    if speedup is COMPILE:
        if not traits.compiles:
            return "XLA compiles every step anyway" if traits.lazy else f"{target.name} is below compute capability 7"
        return "train.int8_activations can't be compiled" if phase_model.recipe.train.int8_activations else None
    if not traits.gpu:
        return "it needs a GPU"
    if speedup is GRAPH and micro_batch < (phase_model.layout(target.replicas).norm_batch or 0):
        return "the replicas exchange BatchNorm statistics within a pass"
    if speedup is GRAPH and recomputes and torch.__version__ < "2.10":  # It can't rewind random numbers in a graph.
        return "the plan recomputes, which needs torch 2.10 in a graph"
    return None


def demanded(phase_model: PhaseModel, target: Target, micro_batch: int, recomputes: bool = False) -> dict[str, Any]:
    """Map each speed-up's field to whether the recipe turns it on and it can be used."""
    if COMPILE.setting(phase_model) is True and target.traits.gpu and not target.traits.compiles:
        raise UserError(f"hardware.compile is true, and {obstacle(COMPILE, phase_model, target, 0)}: set it to auto.")
    return {
        speedup.field: speedup.setting(phase_model) is True
        and not obstacle(speedup, phase_model, target, micro_batch, recomputes)
        for speedup in SPEEDUPS
    }


def unmet_demands(phase_models: list[PhaseModel], target: Target, plans: list[PhasePlan]) -> list[str]:
    """Describe the speed-ups that are set and can't be used. That is no error, so a recipe runs anywhere."""
    reasons = [
        (speedup.key, obstacle(speedup, phase_model, target, plan.micro_batch, plan.policy != CheckpointPolicy()))
        for phase_model, plan in zip(phase_models, plans, strict=True)
        for speedup in SPEEDUPS
        if speedup.setting(phase_model) is True
    ]
    return [f"hardware.{key} has no effect here, since {reason}." for key, reason in dict.fromkeys(reasons) if reason]


def with_hardware(phase_model: PhaseModel, **keys: Any) -> PhaseModel:
    recipe = phase_model.recipe
    return replace(phase_model, recipe=recipe.model_copy(update={"hardware": recipe.hardware.model_copy(update=keys)}))
