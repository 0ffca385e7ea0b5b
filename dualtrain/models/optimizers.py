"""A timm optimizer, or a plugin's, from the recipe's `train` section."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from timm.optim import create_optimizer_v2, get_optimizer_class, get_optimizer_info, list_optimizers
from torch import nn

from dualtrain.backends.protocol import Traits
from dualtrain.errors import UserError, shortened, suggest
from dualtrain.models.heads import head_names
from dualtrain.models.patterns import matching
from dualtrain.plugins import check_plugin, registered
from dualtrain.recipe.schema import Train

DEVICE_OPTIONS = ("fused", "foreach", "capturable")
# Not SGD, whose fused kernel fails on a parameter that is unfrozen after the first step.
_FUSED_ON_EVERY_DEVICE = (torch.optim.Adam, torch.optim.AdamW)
_CAPTURE_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")
"""Even a step on the CPU asks whether a CUDA graph is being captured, which opens a context on the first GPU."""


def check_optimizer(train: Train) -> None:
    """Take one step on a toy model, so that a wrong name or argument is refused before any work."""
    for option in DEVICE_OPTIONS:
        if option in train.optimizer_args:
            raise UserError(f"train.optimizer_args can't set {option}: the backend chooses it.")
    if registered("optimizer", train.optimizer):
        check_plugin("optimizer", train.optimizer, args=train.optimizer_args)
    else:
        _check_timms(train)
    toy = _toy()
    for weight in toy.parameters():
        weight.grad = torch.ones_like(weight)
    try:
        toy_optimizer(toy, train).step()
    except Exception as error:
        raise UserError(
            f"train.optimizer {train.optimizer} can't run with train.optimizer_args {train.optimizer_args}: {error}"
        ) from error


def _check_timms(train: Train) -> None:
    name = train.optimizer.lower().removeprefix("lookahead_")
    known = [str(option) for option in list_optimizers()]
    if name not in known:
        remedy = f"{suggest(name, known)} If it is your own, give its file with --plugin."
        raise UserError(f"train.optimizer: timm has no optimizer {train.optimizer}.{remedy}")
    if get_optimizer_info(name).second_order:
        raise UserError(f"train.optimizer: {name} needs second derivatives, which dualtrain does not take.")
    for option, parameter in inspect.signature(get_optimizer_class(name, bind_defaults=False)).parameters.items():
        if isinstance(parameter.default, bool) and isinstance(text := train.optimizer_args.get(option), str):
            raise UserError(f"train.optimizer_args.{option} is {shortened(text)!r}: expected true or false.")


def toy_optimizer(toy: nn.Module, train: Train) -> torch.optim.Optimizer:
    """The recipe's optimizer on a module that lacks the model's layers."""
    optimizer = build_optimizer(toy, train.model_copy(update={"layer_decay": None, "lr_scale": {}}), Traits("fp32"))
    for each in (optimizer, *vars(optimizer).values()):  # Lookahead holds another optimizer.
        if isinstance(each, torch.optim.Optimizer):
            vars(each).update(dict.fromkeys(_CAPTURE_CHECKS, _no_check))
    return optimizer


def _no_check() -> None:
    """Nothing is captured on the CPU."""


def _toy() -> nn.Module:
    return nn.ParameterDict({"weight": torch.ones(4, 4), "bias": torch.ones(4)})


def ignored_options(train: Train) -> set[str]:
    """The options that timm takes for any optimizer, and does not pass on to this one."""
    defaults = toy_optimizer(_toy(), train).defaults
    return {"momentum", "betas", "eps"} - defaults.keys()


def build_optimizer(model: nn.Module, train: Train, traits: Traits) -> torch.optim.Optimizer:
    own = registered("optimizer", train.optimizer)
    timm_name = train.optimizer.lower().removeprefix("lookahead_")
    kind = own.function if own else get_optimizer_class(timm_name, bind_defaults=False)
    options: dict[str, Any] = {
        option: value
        for option, value in traits.optimizer_options.items()
        if option in inspect.signature(kind).parameters and (option != "fused" or kind in _FUSED_ON_EVERY_DEVICE)
    } | train.optimizer_args
    layers: dict[str, Any] = {"layer_decay": train.layer_decay} if train.layer_decay else {}
    if own:
        groups = _groups(model, create_optimizer_v2(model, "sgd", train.lr, train.weight_decay, **layers), train)
        scales = _scales(groups)
        if not isinstance(optimizer := own.function(groups, lr=train.lr, **options), torch.optim.Optimizer):
            raise UserError(f"it returns a {type(optimizer).__name__}, not a torch.optim.Optimizer")
        if any(scales.get(key) != each for key, each in _scales(optimizer.param_groups).items()):
            raise UserError(
                f"train.optimizer: {train.optimizer} makes groups of its own, so train.lr_scale and train.layer_decay "
                "would be lost. Keep each parameter's `lr_scale` in its new group."
            )
        return optimizer
    optimizer = create_optimizer_v2(model, train.optimizer, train.lr, train.weight_decay, **layers, **options)
    if train.lr_scale:
        groups = _groups(model, optimizer, train)
        optimizer = create_optimizer_v2(groups, train.optimizer, train.lr, train.weight_decay, **options)
    _uncompile(optimizer)
    return optimizer


def _scales(groups: list[dict[str, Any]]) -> dict[int, float]:
    return {id(parameter): group.get("lr_scale", 1) for group in groups for parameter in group["params"]}


def _groups(model: nn.Module, timms: torch.optim.Optimizer, train: Train) -> list[dict[str, Any]]:
    """timm's, each split by `train.lr_scale`."""
    factors = lr_factors(model, train.lr_scale)
    by_id = {id(parameter): factors.get(name, 1) for name, parameter in model.named_parameters()}
    groups = []
    for group in timms.param_groups:
        parts = defaultdict(list)
        for parameter in group["params"]:
            parts[by_id[id(parameter)] * group.get("lr_scale", 1)].append(parameter)
        settings = {key: group[key] for key in ("weight_decay", "use_fallback") if key in group}
        groups += [{"params": parameters, "lr_scale": scale, **settings} for scale, parameters in parts.items()]
    return groups


def lr_factors(model: nn.Module, scales: dict[str, float]) -> dict[str, float]:
    """Each parameter's learning rate factor. Of overlapping patterns, the one with the fewest tensors counts."""
    if not scales:
        return {}
    names, head = [name for name, _ in model.named_parameters()], head_names(model)
    parts = {"head": [name for name in names if name in head], "backbone": [name for name in names if name not in head]}
    found = {pattern: parts.get(pattern) or matching(names, [pattern], "train.lr_scale") for pattern in sorted(scales)}
    return {
        name: scales[pattern]
        for pattern in sorted(found, key=lambda each: -len(found[each]))
        for name in found[pattern]
    }


def _uncompile(optimizer: torch.optim.Optimizer) -> None:
    """Kron compiles its parts for each tensor's shape. That takes minutes, and works neither on XLA nor in a trace."""
    for name, part in list(vars(optimizer).items()):
        if isinstance(part, torch.optim.Optimizer):
            _uncompile(part)
        elif inspect.isfunction(part):
            setattr(optimizer, name, inspect.unwrap(part))


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float | torch.Tensor) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"] if "lr_scale" in group else lr


def set_momentum(optimizer: torch.optim.Optimizer, momentum: float, as_data: torch.Tensor | None = None) -> None:
    """Adam's first beta is its momentum. An optimizer with neither is left alone.

    A beta is given `as_data` where that is passed: XLA would compile anew for each value of a number.
    """
    for group in optimizer.param_groups:
        if isinstance(group.get("betas"), tuple | list):
            group["betas"] = (momentum if as_data is None else as_data, *group["betas"][1:])
        elif group.get("momentum"):
            group["momentum"] = momentum
