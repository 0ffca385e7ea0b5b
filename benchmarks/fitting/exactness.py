"""Real steps of a family on the CPU, at a small size: is its checkpointing exact, and are its bytes as predicted?"""

from collections.abc import Callable

import torch
from torch import Tensor

import dualtrain
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits
from dualtrain.layers.norm import Grouping, RunningStatistics
from dualtrain.memory.apply.policy import CheckpointPolicy, apply_policy
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.planner import closest_phase
from tests.support.peak import allocated_peak
from tests.support.steps import real_steps

BACKEND = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)
Examine = Callable[..., PhaseModel]


def check(examined: Examine, large: CheckpointPolicy | None) -> tuple[float, float]:
    """At a small size the weights outweigh all, so the `large` images' plan, which saves far more, is tried too."""
    phase_model = _smallest_size(examined, (128, 256), "train.batch_size=8")
    plan = closest_phase(phase_model, BACKEND.target(), 0)
    ratio = plan.tensor_bytes / allocated_peak(lambda: real_steps(phase_model, plan, BACKEND))
    try:
        phase_model = _smallest_size(examined, (64, 128, 256), "model.drop_path=0.2", "model.dropout=0.2")
    except dualtrain.UserError:
        phase_model = _smallest_size(examined, (64, 128, 256))
    plain = _one_pass(phase_model, CheckpointPolicy())
    return max(_error(_one_pass(phase_model, policy), plain) for policy in (plan.policy, large) if policy), ratio


def _smallest_size(examined: Examine, sizes: tuple[int, ...], *overrides: str) -> PhaseModel:
    try:
        return examined(sizes[0], 1, *overrides)
    except dualtrain.UserError:
        if len(sizes) == 1:
            raise
        return _smallest_size(examined, sizes[1:], *overrides)


def _one_pass(phase_model: PhaseModel, policy: CheckpointPolicy) -> list[Tensor]:
    """Gradients and buffers in float64. Weights are shaken, since many blocks start with a scale of zero."""
    torch.manual_seed(0)
    model = phase_model.build(BACKEND.traits).double().train()
    for parameter in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        parameter.data += 0.1 * torch.randn_like(parameter)
    apply_policy(model, policy, BACKEND)
    statistics = RunningStatistics(model, Grouping())
    model(torch.randn(3, 3, *phase_model.recipe.train.image_size, dtype=torch.float64)).square().sum().backward()
    if moments := statistics.collect():
        statistics.update(torch.cat(moments))
    return [*(p.grad for p in model.parameters() if p.grad is not None), *(b.double() for b in model.buffers())]


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    """As a share of each tensor's size. One that is zero but for rounding counts as a small share of the largest."""
    floor = 1e-4 * max(float(tensor.abs().max()) for tensor in expected)
    pairs = zip(found, expected, strict=True)
    return max(float((one - other).abs().max()) / max(float(other.abs().max()), floor) for one, other in pairs)
