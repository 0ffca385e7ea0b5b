"""`train.freeze`: which parameters stay as they are."""

from collections.abc import Collection

from torch import nn

from dualtrain.errors import UserError
from dualtrain.layers.norm import mark_frozen_norms
from dualtrain.models.heads import head_names
from dualtrain.models.patterns import matching
from dualtrain.recipe.values import Freeze


def frozen_names(model: nn.Module, freeze: Freeze) -> list[str]:
    names = [name for name, _ in model.named_parameters()]
    if isinstance(freeze, list):
        frozen = matching(names, freeze, "train.freeze")
    elif freeze == "backbone":
        head = head_names(model)
        frozen = [name for name in names if name not in head]
    else:
        frozen = names[: freeze if isinstance(freeze, int) else int(freeze * len(names))]
    if len(frozen) == len(names):
        raise UserError(f"train.freeze {freeze} covers all {len(names)} parameter tensors: leave some to train.")
    return frozen


def set_frozen(model: nn.Module, names: Collection[str]) -> None:
    """These parameters are frozen from now on, and all others are trained."""
    frozen = set(names)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen and parameter.is_floating_point())
        parameter.grad = None
    mark_frozen_norms(model)
