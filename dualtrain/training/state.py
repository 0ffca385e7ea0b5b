"""All that a run needs to go on, and its form as named tensors beside JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.models.lora import is_update
from dualtrain.models.optimizers import DEVICE_OPTIONS
from dualtrain.runs.checkpoints import Snapshot
from dualtrain.training.ema import ModelEma
from dualtrain.training.flat_optimizer import FlatOptimizer


@dataclass
class Progress:
    """The host's side of the state."""

    step: int = 0
    loss_scale: float = 2.0**16
    steps_at_scale: int = 0
    dropped_steps: int = 0
    dropped_in_a_row: int = 0
    first_loss: float | None = None
    high_in_a_row: int = 0
    """Steps whose loss was far above the first's."""
    failed_validations: int = 0
    """In a row, with predictions that were not finite."""
    largest_grad_norm: float | None = 0.0
    """None if some steps' is not known."""
    unreadable_in_epoch: int = 0
    unreadable_reads: int = 0
    unlogged_loss: float = 0.0
    unlogged_steps: int = 0
    validated_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    best_score: float | None = None
    """The first metric, negated if lower is better."""
    best_by_part: list[float | None] = field(default_factory=list)
    """For each part of the validation samples, the best such score on the other parts."""
    epochs_since_best: int = 0
    timed_images: int = 0
    timed_seconds: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    """Where the time went."""
    energy_joules: float | None = None

    def spend(self, purpose: str, seconds: float) -> None:
        self.seconds[purpose] = self.seconds.get(purpose, 0) + seconds

    @property
    def images_per_second(self) -> float | None:
        return self.timed_images / self.timed_seconds if self.timed_seconds else None


@dataclass
class State:
    model: nn.Module
    """Unwrapped, under timm's names."""
    optimizer: torch.optim.Optimizer
    progress: Progress = field(default_factory=Progress)
    average: ModelEma | None = None
    frozen: nn.Module | None = None
    """The task's own. No checkpoint holds it."""
    flat: FlatOptimizer | None = None
    """It holds a part of the optimizer's state meanwhile."""
    held_out_scores: np.ndarray | None = None
    """With `train.final_weights=best`: each validation sample's scores at the epoch that the other parts chose."""

    def tensors(self) -> Iterator[Tensor]:
        """Everything that a step changes."""
        yield from (parameter for parameter in self.model.parameters() if parameter.requires_grad)
        yield from self.model.buffers()
        yield from self.optimizer_tensors()

    def optimizer_tensors(self) -> Iterator[Tensor]:
        yield from self.average.tensors.values() if self.average else ()
        for entry in self.optimizer.state.values():
            yield from (value for value in entry.values() if isinstance(value, Tensor))

    def weights(self, averaged: bool = False) -> dict[str, Tensor]:
        tensors = self.model.state_dict() | (self.average.tensors if averaged and self.average else {})
        return {name: _host_copy(tensor) for name, tensor in tensors.items()}

    def snapshot(self) -> Snapshot:
        tensors = {f"model/{name}": tensor for name, tensor in self.weights().items()}
        if self.average:
            tensors |= {f"average/{name}": _host_copy(tensor) for name, tensor in self.average.tensors.items()}
        content = self.optimizer.state_dict()
        if self.flat:
            places = {parameter: place for place, parameter in enumerate(self._optimized())}
            content["state"] |= {places[parameter]: entry for parameter, entry in self.flat.state_on_the_host().items()}
        # Of the groups only counters are state: settings come from the recipe and the backend.
        content["param_groups"] = [
            {key: value for key, value in group.items() if "step" in key and key not in DEVICE_OPTIONS}
            for group in content["param_groups"]
        ]
        outline = {"progress": asdict(self.progress), "optimizer": _flatten(content, "optimizer", tensors)}
        return Snapshot(tensors, outline).with_scores(self.held_out_scores)

    def restore_weights(self, snapshot: Snapshot) -> None:
        # Final weights have LoRA's updates merged in. The model's own are then still those that add nothing.
        updates = {name: tensor for name, tensor in self.model.state_dict().items() if is_update(name)}
        tensors = {f"{part}/{name}": each for part in ("model", "average") for name, each in updates.items()}
        tensors |= snapshot.tensors
        self.model.load_state_dict({name: tensors[f"model/{name}"] for name in self.model.state_dict()})
        for name, tensor in self.average.tensors.items() if self.average else ():
            tensor.copy_(tensors[f"average/{name}"])

    def restore(self, snapshot: Snapshot) -> None:
        self.progress = Progress(**snapshot.outline["progress"])
        self.held_out_scores = snapshot.scores
        self.restore_weights(snapshot)
        if snapshot.outline["optimizer"] is None:  # A finished run's weights, which take no further step.
            return
        content = _rebuild(snapshot.outline["optimizer"], snapshot.tensors)
        groups = self.optimizer.state_dict()["param_groups"]
        content["param_groups"] = [now | saved for now, saved in zip(groups, content["param_groups"], strict=True)]
        for index, parameter in enumerate(self._optimized()):
            entry = content["state"].get(index, {})
            for key, value in entry.items():
                if isinstance(value, Tensor) and value.dim() == 4 and value.shape == parameter.shape:
                    # Fused kernels pair elements by address, so the layout must be the parameter's.
                    entry[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        self.optimizer.load_state_dict(content)

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`, whose tensors move into `tensors`."""
    if isinstance(value, Tensor):
        tensors[path] = _host_copy(value)
        return {"tensor": path}
    if isinstance(value, dict):
        return {"dict": [[key, _flatten(item, f"{path}/{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_flatten(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value


def _rebuild(outline: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(outline, list):
        return [_rebuild(item, tensors) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "tensor" in outline:
        return tensors[outline["tensor"]]
    if "tuple" in outline:
        return tuple(_rebuild(outline["tuple"], tensors))
    return {key: _rebuild(item, tensors) for key, item in outline["dict"]}
