"""Plans and verdicts in `hardware.cache_dir`, under a digest of all that they depend on."""

import hashlib
import inspect
import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch

from dualtrain.backends.protocol import Target
from dualtrain.errors import UserError
from dualtrain.models.origins import as_architecture, origin_of
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.plan import PhasePlan
from dualtrain.planning.speedups import SPEEDUPS
from dualtrain.plugins import loaded_plugins, registered
from dualtrain.recipe.schema import Recipe
from dualtrain.system.cache import cache_folder

_WITHOUT_EFFECT: Any = {
    "data": True,
    "run": True,
    "model": {"pretrained", "init_from", "init_ema", "mean", "std"},
    "train": {"epochs", "lr", "weight_decay", "layer_decay", "clip_grad", "label_smoothing", "warmup_epochs"}
    | {"schedule", "schedule_per_stage", "step_at", "step_factor", "cycle_momentum", "balance", "patience"}
    | {"final_weights", "lr_scale"},
    "hardware": True,
    "augment": True,
}
"""On a pass's memory and time. What matters of the last two is added by itself."""

_SHAPING = {"custom", "blur_sigma", "elastic_shift", "erase_boxes"}
"""The keys of `augment` of which the value matters, and not only whether they are on."""

_SAME_BUDGET = 1.1
"""A card's free memory differs from run to run. With this much more, a better plan may fit."""


@cache
def versions() -> dict[str, str]:
    """dualtrain's is a digest of its source, so that a checkout which moves on counts as another."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return {
        "dualtrain": hashlib.sha256(sources).hexdigest()[:16],
        "torch": str(torch.__version__),
        "timm": timm.__version__,
    }


def own_functions(recipe: Recipe) -> list[Callable[..., Any]]:
    """The user's code that runs within a step."""
    entries = [registered("model", recipe.model.name), registered("loss", recipe.task.loss)]
    entries += [registered("optimizer", recipe.train.optimizer), registered("task", recipe.task.kind)]
    functions = [
        entry.function
        for entry in (*entries, *(registered("augmentation", name) for name in recipe.augment.custom))
        if entry
    ]
    if not entries[0]:
        constructor = timm.models.model_entrypoint(timm.models.get_arch_name(as_architecture(recipe.model).name))
        functions += [constructor] * (not constructor.__module__.startswith("timm."))
    return functions


def _source(functions: list[Callable[..., Any]]) -> list[bytes]:
    """Code from a notebook's cell has no file, and so is never taken for the same."""
    try:
        files = {Path(inspect.getfile(function)) for function in functions}
        return [file.read_bytes() for file in sorted(files.union(loaded_plugins()))] if files else []
    except (OSError, TypeError):
        return [secrets.token_bytes()]


class PlanCache:
    """The place of one phase's plan on one target. A cache that can't be read or written only costs time."""

    def __init__(self, kind: str, phase_model: PhaseModel, target: Target, budget_bytes: int) -> None:
        recipe, encoding = phase_model.recipe, phase_model.encoding
        circumstances = [
            versions(),
            recipe.model_dump(mode="json", exclude=_WITHOUT_EFFECT),
            recipe.hardware.model_dump(include={"micro_batch", "memory", *(speedup.key for speedup in SPEEDUPS)}),
            {key: bool(value) and value != "none" for key, value in recipe.augment},
            recipe.augment.model_dump(mode="json", include=_SHAPING),
            origin_of(recipe.model),
            [recipe.data.masks_labels, encoding.weighted, bool(encoding.scales)],
            _source(own_functions(recipe)),
            [phase_model.canvas, phase_model.sizes, phase_model.frozen, sorted(phase_model.stateless)],
            phase_model.features,
            [encoding.image_outputs, phase_model.target_shapes(1)],
            [encoding.input_width, [(task.kind, task.outputs) for task in encoding.tasks]],
            [(model.settings, model.size) for each in encoding.main.teachers.values() for model in each.models],
            [target.name, target.replicas, target.traits],
        ]
        self._name = f"{hashlib.sha256(repr(circumstances).encode()).hexdigest()[:32]}.json"
        self._cache_dir, self._kind, self._budget = recipe.hardware.cache_dir, kind, budget_bytes

    def read(self) -> PhasePlan | None:
        with suppress(OSError, UserError, ValueError, LookupError, TypeError):
            content = json.loads((self.folder() / self._name).read_bytes())
            plan = PhasePlan.from_json(content)
            return plan if plan.predicted_bytes <= self._budget <= _SAME_BUDGET * content["budget_bytes"] else None
        return None

    def write(self, plan: PhasePlan) -> None:
        with suppress(OSError, UserError):
            draft = self.folder() / f".{self._name}.{os.getpid()}"  # Other runs may write the same entry.
            draft.write_text(json.dumps(plan.to_json() | {"budget_bytes": self._budget}))
            draft.replace(draft.with_name(self._name))

    def folder(self) -> Path:
        return cache_folder(self._cache_dir, self._kind)
