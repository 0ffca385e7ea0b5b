"""`model.lora`: low-rank updates of frozen layers.

Not through peft, whose wrappers rename each layer's tensors. Here they keep timm's names, on which the planner's
blocks, `train.freeze`, layer decay and `model.init_from` rely.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dualtrain.errors import UserError
from dualtrain.models.heads import head_names
from dualtrain.models.patterns import matching
from dualtrain.recipe.schema import Lora

_DOWN, _UP, _SCALE = "lora_a", "lora_b", "lora_scale"


class _Updated:
    lora_a: Tensor
    lora_b: Tensor
    scale: float


class LoraLinear(_Updated, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + F.linear(F.linear(input, self.lora_a), self.lora_b * self.scale)


class LoraConv2d(_Updated, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        narrow = self._conv_forward(input, self.lora_a, None)
        return super().forward(input) + F.conv2d(narrow, (self.lora_b * self.scale)[..., None, None])


def add_lora(model: nn.Module, settings: Lora, seed: int) -> None:
    """All but the updates, the head and `also_train` is frozen. At first the model's outputs are as before."""
    names, head = [name for name, _ in model.named_parameters()], head_names(model)
    trained = head.union(matching(names, settings.also_train, "model.lora.also_train"))
    kinds = {nn.Linear: LoraLinear} | ({nn.Conv2d: LoraConv2d} if settings.layers else {})
    layers = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if type(layer) in kinds and getattr(layer, "groups", 1) == 1 and f"{name}.weight" not in trained
    }
    chosen: dict[str, Any] = {}
    for pattern in settings.layers or ["*"]:
        if not (
            own := {name: layers[name] for name in matching(names, [pattern], "model.lora.layers") if name in layers}
        ):
            raise UserError(
                f"model.lora.layers: {pattern} holds no plain linear layer or convolution outside the head."
                if settings.layers
                else "model.lora: the backbone has no linear layer. Name its convolutions in model.lora.layers."
            )
        chosen |= own
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name in trained)
    generator = torch.Generator().manual_seed(seed)
    for layer in (chosen[name] for name in layers if name in chosen):
        outputs, *inputs = layer.weight.shape
        limit = layer.weight[0].numel() ** -0.5
        layer.__class__, layer.scale = kinds[type(layer)], (settings.alpha or settings.rank) / settings.rank
        layer.lora_a = nn.Parameter(torch.empty(settings.rank, *inputs).uniform_(-limit, limit, generator=generator))
        layer.lora_b = nn.Parameter(torch.zeros(outputs, settings.rank))
        layer.register_buffer(_SCALE, torch.tensor([layer.scale]))  # So that a checkpoint can be merged by itself.
    for module in model.modules():
        # Otherwise BEiT, EVA and SwinV2 read the layer's weight, and never call it.
        if hasattr(module, "qkv_bias_separate") and isinstance(getattr(module, "qkv", None), LoraLinear):
            module.__dict__["qkv_bias_separate"] = True


def is_update(name: str) -> bool:
    return name.rpartition(".")[2] in (_DOWN, _UP, _SCALE)


def merged(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the plain model that gives the same outputs."""
    result = dict(tensors)
    for layer in [name.removesuffix(_SCALE) for name in tensors if name.endswith(f".{_SCALE}")]:
        down, up, scale = (result.pop(layer + part) for part in (_DOWN, _UP, _SCALE))
        weight = result[f"{layer}weight"]
        result[f"{layer}weight"] = weight + (up * scale @ down.flatten(1)).view(weight.shape)
    return result
