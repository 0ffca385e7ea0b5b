"""Adam, AdamW and SGD on a few long vectors. Tensor by tensor, an update's graph is larger than the model's."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def parted(vector: Tensor, like: list[Any]) -> list[Tensor]:
    parts = vector.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def can_be_flat(optimizer: torch.optim.Optimizer) -> bool:
    unusual = any(group.get(key) for group in optimizer.param_groups for key in ("amsgrad", "maximize", "dampening"))
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and not unusual


@dataclass(frozen=True)
class _Bundle:
    """Parameters with the same settings and the same number of steps behind them."""

    group: dict[str, Any]
    parameters: list[nn.Parameter]
    state: dict[str, Tensor]


class FlatOptimizer:
    """An optimizer's update on a few long vectors. It holds the trained parameters' state until it is closed."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._bundles = optimizer, list[_Bundle]()
        for group in optimizer.param_groups:
            by_step = defaultdict(list)
            for parameter in filter(lambda each: each.requires_grad, group["params"]):
                by_step[float(optimizer.state.get(parameter, {}).get("step", 0))].append(parameter)
            self._bundles += [self._bundled(group, parameters, step) for step, parameters in by_step.items()]
        self.parameters = [parameter for bundle in self._bundles for parameter in bundle.parameters]
        """In the order that `step` takes."""

    def tensors(self) -> list[Tensor]:
        return [tensor for bundle in self._bundles for tensor in bundle.state.values()]

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: Tensor, momentum: Tensor | None, applies: Tensor, held: Tensor | None) -> None:
        """Nothing changes unless `applies`. Where `held` is true, the weight alone stays."""
        sizes = [sum(parameter.numel() for parameter in bundle.parameters) for bundle in self._bundles]
        moving = [applies] * len(sizes) if held is None else (applies & ~held).split(sizes)
        for bundle, part, moves in zip(self._bundles, gradient.split(sizes), moving, strict=True):
            weights, rule = joined(bundle.parameters), _adam if "betas" in bundle.group else _sgd
            moved, state = rule(
                bundle.group, bundle.state, weights, part, lr * bundle.group.get("lr_scale", 1), momentum
            )
            for name, value in state.items():
                bundle.state[name].copy_(torch.where(applies, value, bundle.state[name]))
            for parameter, value in zip(
                bundle.parameters, parted(torch.where(moves, moved, weights), bundle.parameters), strict=True
            ):
                parameter.copy_(value)

    def state_on_the_host(self) -> dict[Tensor, dict[str, Tensor]]:
        """The state on the host, as the optimizer itself would hold it."""
        entries: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        for bundle in self._bundles:
            for name, vector in bundle.state.items():
                values = vector.cpu()
                parts = [values[0]] * len(bundle.parameters) if name == "step" else parted(values, bundle.parameters)
                for parameter, part in zip(bundle.parameters, parts, strict=True):
                    entries[parameter][name] = part
        return entries

    def close(self) -> None:
        self._optimizer.state.update(self.state_on_the_host())

    def _bundled(self, group: dict[str, Any], parameters: list[nn.Parameter], step: float) -> _Bundle:
        """Joined on the host, where that compiles nothing."""
        names = ["momentum_buffer"] if group.get("momentum") else []
        names += ["exp_avg", "exp_avg_sq"] if "betas" in group else []
        entries = [self._optimizer.state.pop(parameter, {}) for parameter in parameters]
        state = {"step": torch.tensor([step])} if "betas" in group else {}
        for name in names:
            state[name] = joined(
                torch.zeros(parameter.shape, dtype=parameter.dtype) if entry.get(name) is None else entry[name].cpu()
                for parameter, entry in zip(parameters, entries, strict=True)
            )
        return _Bundle(group, parameters, {name: vector.to(parameters[0].device) for name, vector in state.items()})


_Moved = tuple[Tensor, dict[str, Tensor]]


def _adam(
    group: dict[str, Any],
    state: dict[str, Tensor],
    weights: Tensor,
    gradient: Tensor,
    lr: Tensor,
    momentum: Tensor | None,
) -> _Moved:
    first, second = group["betas"][0] if momentum is None else momentum, group["betas"][1]
    if group.get("decoupled_weight_decay"):
        weights = weights * (1 - lr * group["weight_decay"])
    else:
        gradient = gradient + weights * group["weight_decay"]
    step = state["step"] + 1
    mean = state["exp_avg"] + (gradient - state["exp_avg"]) * (1 - first)
    square = state["exp_avg_sq"] * second + gradient.square() * (1 - second)
    # In fp32, 1 - 0.999 ** step would have only four digits.
    spread = (square / -(step * math.log(second or 1e-30)).expm1()).sqrt() + group["eps"]
    return weights - mean / spread * (lr / (1 - first**step)), {"step": step, "exp_avg": mean, "exp_avg_sq": square}


def _sgd(
    group: dict[str, Any],
    state: dict[str, Tensor],
    weights: Tensor,
    gradient: Tensor,
    lr: Tensor,
    momentum: Tensor | None,
) -> _Moved:
    gradient = gradient + weights * group["weight_decay"]
    if not state:
        return weights - lr * gradient, {}
    kept = group["momentum"] if momentum is None else momentum
    velocity = state["momentum_buffer"] * kept + gradient
    return weights - lr * (gradient + velocity * kept if group["nesterov"] else velocity), {"momentum_buffer": velocity}
