"""Which modules look so much alike that one trace serves them all."""

from typing import Any

from torch import Tensor, nn

from dualtrain.models.norm import Grouping, Moments

_OF_ANY_MODULE = {*vars(nn.Module()), "forward", "forward_features", "survival_chance"} - {"training"}


def likeness(module: nn.Module) -> str:
    return repr([_of_layer(layer) for layer in module.modules()])


def _of_layer(layer: nn.Module) -> tuple[Any, ...]:
    own = {key: value for key, value in vars(layer).items() if key not in _OF_ANY_MODULE}
    return id(type(layer)), len(layer._forward_hooks), _told([own, layer._parameters, layer._buffers])


def _told(value: Any) -> Any:
    """Of a rate, it matters only whether it is zero. Functions and other objects must be the very same."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, tuple | list):
        return [_told(each) for each in value]
    if isinstance(value, dict):
        return {key: _told(each) for key, each in value.items()}
    if isinstance(value, float):
        return bool(value)
    if isinstance(value, Moments | Grouping):
        return None
    return value if isinstance(value, int | str | None) else id(value)
