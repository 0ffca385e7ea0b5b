"""A plan: how this hardware does what the recipe asks."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dualtrain.backends.protocol import Target
from dualtrain.memory.apply.policy import CheckpointPolicy
from dualtrain.recipe.schema import Hardware
from dualtrain.units import format_bytes

FORMAT, VERSION = "dualtrain-plan", 5
_SETTINGS = {"micro_batch", "memory", "compile", "cuda_graph", "autotune", "trial"}


@dataclass(frozen=True)
class PhasePlan:
    micro_batch: int
    accumulation: int
    """Gradient accumulation: the passes that each replica adds up for one step."""
    tensor_bytes: int
    """The peak of all live tensors on one device."""
    predicted_bytes: int
    """With the target's overhead."""
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    batch_bytes: int
    extra_compute: float
    """What recomputation adds to a step's time, as an estimated share."""
    policy: CheckpointPolicy
    compiled: bool = False
    graphed: bool = False
    autotuned: bool = False
    pass_work: int = 0
    """One pass's time, in units of moving one byte. 0 if it is not known."""
    trial: dict[str, Any] | None = None
    """The verdict of the device, if speed-ups were tried on it."""
    fill_batch: int = 0
    """The images in each pass that fills the feature cache. 0 without a cache."""

    @property
    def state_bytes(self) -> int:
        return self.weight_bytes + self.optimizer_bytes

    @property
    def activation_bytes(self) -> int:
        return self.tensor_bytes - self.state_bytes - self.gradient_bytes - self.batch_bytes

    def describe(self) -> str:
        return (
            f"micro-batch {self.micro_batch} x {self.accumulation}, {format_bytes(self.predicted_bytes)} a device, "
            f"recomputing {self.policy.describe()}" + self.describe_speedups()
        )

    def describe_speedups(self) -> str:
        return (
            ", compiled" * self.compiled + ", as a CUDA graph" * self.graphed + ", with cuDNN's search" * self.autotuned
        )

    def to_json(self) -> dict[str, Any]:
        return {"savings" if name == "policy" else name: value for name, value in asdict(self).items()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "PhasePlan":
        values = {name: content[name] for name in cls.__dataclass_fields__ if name in content}
        saved = content["savings"]
        runs = tuple((tuple(names), strategy) for names, strategy in saved["runs"])
        values["policy"] = CheckpointPolicy(saved["blocks"], runs, saved["images_at_once"])
        return cls(**values)


@dataclass(frozen=True)
class Plan:
    target: Target
    hardware: Hardware
    budget_bytes: int
    host_bytes: int
    """An estimate, for all replicas."""
    stages: list[PhasePlan]
    outlines: list[dict[str, Any]]
    """For each stage, what the recipe asks of it."""

    @property
    def stage(self) -> PhasePlan:
        """The one that takes most memory."""
        return max(self.stages, key=lambda stage: stage.predicted_bytes)

    def to_json(self) -> dict[str, Any]:
        """The content of plan.json."""
        stages = [
            outline
            | stage.to_json()
            | {"activation_bytes": stage.activation_bytes, "overhead_bytes": stage.predicted_bytes - stage.tensor_bytes}
            for outline, stage in zip(self.outlines, self.stages, strict=True)
        ]
        return {
            **_circumstances(self.target, self.hardware),
            "budget_bytes": self.budget_bytes,
            "host_bytes": self.host_bytes,
            "stages": stages,
        }


def saved_phases(path: Path, target: Target, budget_bytes: int, hardware: Hardware) -> list[PhasePlan] | None:
    """The plan in a run's plan.json, if it has this version, was made for this hardware and still fits."""
    try:
        content = json.loads(path.read_bytes())
        same = all(content[key] == value for key, value in _circumstances(target, hardware).items())
        plans = [PhasePlan.from_json(stage) for stage in content["stages"]]
    except (ValueError, LookupError, TypeError):
        return None
    return plans if same and all(plan.predicted_bytes <= budget_bytes for plan in plans) else None


def _circumstances(target: Target, hardware: Hardware) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "target": target.name,
        "replicas": target.replicas,
        "precision": target.traits.precision,
        "settings": hardware.model_dump(include=_SETTINGS),
    }
