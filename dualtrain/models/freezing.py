"""`train.freeze`: which parameters stay as they are."""

from collections.abc import Collection

from torch import nn

from dualtrain.errors import UserError, suggest
from dualtrain.models.heads import task_head
from dualtrain.recipe.values import Freeze


def frozen_names(model: nn.Module, freeze: Freeze) -> list[str]:
    names = [name for name, _ in model.named_parameters()]
    if isinstance(freeze, list):
        frozen = _below(names, freeze)
    elif freeze == "backbone":
        head = task_head(model) or model.get_classifier()  # type: ignore[operator]
        trained = {id(p) for part in (head if isinstance(head, tuple) else [head]) for p in part.parameters()}
        frozen = [name for name, parameter in model.named_parameters() if id(parameter) not in trained]
    else:
        frozen = names[: freeze if isinstance(freeze, int) else int(freeze * len(names))]
    if len(frozen) == len(names):
        raise UserError(f"train.freeze {freeze} covers all {len(names)} parameter tensors: leave some to train.")
    return frozen


def freeze_parameters(model: nn.Module, names: Collection[str]) -> None:
    for name in names:
        model.get_parameter(name).requires_grad_(False)


def _below(names: list[str], modules: list[str]) -> list[str]:
    known = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
    for module in modules:
        if module not in known:
            top = ", ".join(dict.fromkeys(name.split(".")[0] for name in names))
            raise UserError(f"train.freeze: the model has no {module}. Its parts are {top}.{suggest(module, known)}")
    return [name for name in names if f"{name}.".startswith(tuple(f"{module}." for module in modules))]
