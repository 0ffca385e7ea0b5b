"""A timm optimizer from the recipe's `train` section."""

import inspect
from typing import Any

import torch
from timm.optim import create_optimizer_v2, get_optimizer_class, get_optimizer_info, list_optimizers
from torch import nn

from dualtrain.backends.protocol import Traits
from dualtrain.errors import UserError, shortened, suggest
from dualtrain.recipe.schema import Train

DEVICE_OPTIONS = ("fused", "foreach", "capturable")
# Not SGD, whose fused kernel fails on a parameter that is unfrozen after the first step.
_FUSED_ON_EVERY_DEVICE = (torch.optim.Adam, torch.optim.AdamW)


def check_optimizer(train: Train) -> None:
    """Take one step on a toy model, so that a wrong name or argument is refused before any work."""
    name = train.optimizer.lower().removeprefix("lookahead_")
    known = [str(option) for option in list_optimizers()]
    if name not in known:
        raise UserError(f"train.optimizer: timm has no optimizer {train.optimizer}.{suggest(name, known)}")
    if get_optimizer_info(name).second_order:
        raise UserError(f"train.optimizer: {name} needs second derivatives, which dualtrain does not take.")
    for option in DEVICE_OPTIONS:
        if option in train.optimizer_args:
            raise UserError(f"train.optimizer_args can't set {option}: the backend chooses it.")
    for option, parameter in inspect.signature(get_optimizer_class(name, bind_defaults=False)).parameters.items():
        if isinstance(parameter.default, bool) and isinstance(text := train.optimizer_args.get(option), str):
            raise UserError(f"train.optimizer_args.{option} is {shortened(text)!r}: expected true or false.")
    toy = _toy()
    for weight in toy.parameters():
        weight.grad = torch.ones_like(weight)
    try:
        build_optimizer(toy, train.model_copy(update={"layer_decay": None}), Traits("fp32")).step()
    except Exception as error:
        raise UserError(
            f"train.optimizer {train.optimizer} can't run with train.optimizer_args {train.optimizer_args}: {error}"
        ) from error


def _toy() -> nn.Module:
    return nn.ParameterDict({"weight": torch.ones(4, 4), "bias": torch.ones(4)})


def ignored_options(train: Train) -> set[str]:
    """Those that timm takes for any optimizer, and passes on only to some."""
    defaults = build_optimizer(_toy(), train.model_copy(update={"layer_decay": None}), Traits("fp32")).defaults
    return {"momentum", "betas", "eps"} - defaults.keys()


def build_optimizer(model: nn.Module, train: Train, traits: Traits) -> torch.optim.Optimizer:
    kind = get_optimizer_class(train.optimizer.lower().removeprefix("lookahead_"), bind_defaults=False)
    options: dict[str, Any] = {
        option: value
        for option, value in traits.optimizer_options.items()
        if option in inspect.signature(kind).parameters and (option != "fused" or kind in _FUSED_ON_EVERY_DEVICE)
    }
    if train.layer_decay:
        options["layer_decay"] = train.layer_decay
    optimizer = create_optimizer_v2(
        model, train.optimizer, train.lr, train.weight_decay, **options, **train.optimizer_args
    )
    _uncompile(optimizer)
    return optimizer


def _uncompile(optimizer: torch.optim.Optimizer) -> None:
    """Kron compiles its parts for each tensor's shape. That takes minutes, and works neither on XLA nor in a trace."""
    for name, part in list(vars(optimizer).items()):
        if isinstance(part, torch.optim.Optimizer):
            _uncompile(part)
        elif inspect.isfunction(part):
            setattr(optimizer, name, inspect.unwrap(part))


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float | torch.Tensor) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"] if "lr_scale" in group else rate


def set_momentum(optimizer: torch.optim.Optimizer, momentum: float, as_data: torch.Tensor | None = None) -> None:
    """Adam's first beta is its momentum. An optimizer with neither is left alone.

    A beta is given `as_data` where that is passed: XLA would compile anew for each value of a number.
    """
    for group in optimizer.param_groups:
        if isinstance(group.get("betas"), tuple | list):
            group["betas"] = (momentum if as_data is None else as_data, *group["betas"][1:])
        elif group.get("momentum"):
            group["momentum"] = momentum
