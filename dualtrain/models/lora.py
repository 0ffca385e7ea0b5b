"""`model.lora`: low-rank updates of frozen layers.

Not through peft, whose wrappers rename each layer's tensors. Here they keep timm's names, on which the planner's
blocks, `train.freeze`, layer decay and `model.init_from` rely.
"""

import math
from collections.abc import Collection
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import CondConv2d
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from dualtrain.errors import UserError
from dualtrain.models.heads import head_names
from dualtrain.models.patterns import matching
from dualtrain.recipe.schema import Lora

_DOWN, _UP, _SCALE = "lora_a", "lora_b", "lora_scale"
_LINEAR = (nn.Linear, nn.MultiheadAttention)
_CONVOLUTIONS = (_ConvNd, CondConv2d)


class _Updated:
    """Mixed into a layer's own class. Whoever reads the layer's weight gets it with the update added.

    That serves any subclass, such as one that standardises its weight, and a parent that never calls the layer.
    """

    lora_a: Tensor
    lora_b: Tensor
    lora_factor: float
    _parameters: Any

    def updated(self, name: str) -> Tensor:
        weight = self._parameters[name]
        return weight + (self.lora_b * self.lora_factor @ self.lora_a.flatten(1)).view(weight.shape)


def _linear(self: Any, input: Tensor) -> Tensor:
    """This and `_convolution` go through the narrow rank, and so need no gradient of the weight's size."""
    update = F.linear(F.linear(input, self.lora_a), self.lora_b * self.lora_factor)
    return F.linear(input, self._parameters["weight"], self.bias) + update


def _convolution(self: Any, input: Tensor) -> Tensor:
    if self.groups != 1:
        return self._conv_forward(input, self.weight, self.bias)
    update = F.conv2d(self._conv_forward(input, self.lora_a, None), (self.lora_b * self.lora_factor)[..., None, None])
    return self._conv_forward(input, self._parameters["weight"], self.bias) + update


@cache
def _with_update(kind: Any) -> type:
    name = _weight_name(kind)
    members: dict[str, Any] = {name: property(lambda self: self.updated(name)), "__module__": kind.__module__}
    if quicker := {nn.Linear.forward: _linear, nn.Conv2d.forward: _convolution}.get(kind.forward):
        members["forward"] = quicker
    return type(f"Lora{kind.__name__}", (_Updated, kind), members)


def _weight_name(kind: type) -> str:
    return "in_proj_weight" if issubclass(kind, nn.MultiheadAttention) else "weight"


def add_lora(model: nn.Module, settings: Lora, seed: int) -> None:
    """All but the updates, the head and `also_train` is frozen. At first the model's outputs are as before."""
    names, head = [name for name, _ in model.named_parameters()], head_names(model)
    trained = head.union(matching(names, settings.also_train, "model.lora.also_train"))
    layers = _chosen_layers(model, settings, names, trained)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name in trained)
    generator = torch.Generator().manual_seed(seed)
    for layer in layers:
        outputs, *inputs = getattr(layer, _weight_name(type(layer))).shape
        limit = math.prod(inputs) ** -0.5
        layer.__class__ = _with_update(layer.__class__)
        layer.lora_factor = (settings.alpha or settings.rank) / settings.rank
        layer.lora_a = nn.Parameter(torch.empty(settings.rank, *inputs).uniform_(-limit, limit, generator=generator))
        layer.lora_b = nn.Parameter(torch.zeros(outputs, settings.rank))
        layer.register_buffer(_SCALE, torch.tensor([layer.lora_factor]))  # So that a checkpoint can be merged alone.
    for module in model.modules():
        # BEiT, EVA and SwinV2 then call the layer, which is quicker than reading its weight.
        if hasattr(module, "qkv_bias_separate") and isinstance(getattr(module, "qkv", None), _Updated):
            module.__dict__["qkv_bias_separate"] = True


def _chosen_layers(model: nn.Module, settings: Lora, names: list[str], trained: set[str]) -> list[Any]:
    kinds = (*_LINEAR, *_CONVOLUTIONS) if settings.layers else _LINEAR
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
    chosen: set[str] = set()
    for pattern in settings.layers or ["*"]:
        named = set(matching(names, [pattern], "model.lora.layers")) - trained
        own = {name for name, layer in layers.items() if f"{name}.{_weight_name(type(layer))}" in named}
        for name, layer in layers.items():
            has_weight = layer._parameters.get(_weight_name(type(layer))) is not None
            if not has_weight and any(each.startswith(f"{name}.") and "weight" in each for each in named):
                raise UserError(
                    f"model.lora: {name} is a {type(layer).__name__} that has no one weight to update. Leave it out of "
                    "model.lora.layers, or train it in full through model.lora.also_train."
                )
        if not own:
            raise UserError(
                f"model.lora.layers: {pattern} holds no linear layer or convolution outside the head."
                if settings.layers
                else "model.lora: the backbone has no linear layer. Name its convolutions in model.lora.layers."
            )
        chosen |= own
    return [layer for name, layer in layers.items() if name in chosen]


def keep_updates(model: nn.Module, stored: Collection[str]) -> None:
    """A run goes on with the layers that it began with: those whose updates are among its `stored` tensors.

    Final weights have the updates merged in, and so say nothing.
    """
    begun = {name.rpartition(".")[0] for name in stored if is_update(name)}
    for name, layer in model.named_modules():
        if begun and isinstance(layer, _Updated) and name not in begun:
            for part in (_DOWN, _UP, _SCALE):
                delattr(layer, part)
            layer.__class__ = type(layer).__bases__[-1]


def is_update(name: str) -> bool:
    return name.rpartition(".")[2] in (_DOWN, _UP, _SCALE)


def merged(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the plain model that gives the same outputs."""
    result = dict(tensors)
    for layer in [name.removesuffix(_SCALE) for name in tensors if name.endswith(f".{_SCALE}")]:
        down, up, scale = (result.pop(layer + part) for part in (_DOWN, _UP, _SCALE))
        name = f"{layer}weight" if f"{layer}weight" in result else f"{layer}in_proj_weight"
        result[name] = result[name] + (up * scale @ down.flatten(1)).view(result[name].shape)
    return result
