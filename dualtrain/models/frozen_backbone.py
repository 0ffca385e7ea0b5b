"""Whether a frozen backbone's features can stand in for its images, and what identifies those features."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dualtrain.loading.feature_store import LARGEST_IMAGE_BYTES
from dualtrain.models.heads import head_names, task_head
from dualtrain.models.network import run_backbone, run_classifier
from dualtrain.recipe.schema import Recipe
from dualtrain.units import format_bytes

_IMAGES = 2
_LIVE_TENSORS = 3
"""A pass without gradients is taken to hold this many times the tensors of its largest operator."""


@dataclass(frozen=True)
class FrozenBackbone:
    shape: tuple[int, ...]
    """Of one image's features."""
    working_bytes: int
    """An estimate of the memory that computing them takes."""
    operators: str
    """A digest of the operators that compute them."""


def examine_backbone(model: Any, recipe: Recipe, channels: int, trains: bool) -> FrozenBackbone | str:
    """Trace a model on the meta device, and describe its backbone or say why its features can't be cached.

    The model must run just the operators that the backbone runs in eval mode, followed by those that run over cached
    features. That rules out dropout, stochastic depth and batch statistics within a backbone that `trains`.
    """
    name, images = recipe.model.name, torch.empty(_IMAGES, channels, *recipe.train.image_size, device="meta")
    headed = task_head(model) is not None
    if not headed and not (hasattr(model, "forward_head") and isinstance(_classifier(model), nn.Linear)):
        return f"{name} has no forward_head with one linear classifier"
    try:
        backbone = _Trace.of(lambda: run_backbone(model.eval(), images, features=True))
        features = backbone.result
        model.train(trains)
        rest = _Trace.of(lambda: features if headed else run_classifier(model, features, recipe.model))
        whole = _Trace.of(lambda: run_backbone(model, images))
    except (RuntimeError, TypeError, AttributeError):
        return f"{name} can't be cut before its classifier"
    if backbone.random or whole.random > rest.random:
        return (
            f"the backbone of {name} draws random numbers, as for dropout or stochastic depth "
            "(model.args.drop_path_rate=0 turns the latter off)"
        )
    if whole.operators != backbone.operators + rest.operators:
        return f"the backbone of {name} acts otherwise in training, or its classifier takes other features"
    if (size := 4 * features[0].numel()) > LARGEST_IMAGE_BYTES:
        return f"the head takes {format_bytes(size)} of features for each image"
    digest = hashlib.sha256(repr(backbone.operators).encode()).hexdigest()
    return FrozenBackbone(tuple(features.shape[1:]), _LIVE_TENSORS * backbone.largest_bytes // _IMAGES, digest)


def weights_digest(model: nn.Module) -> str:
    """A digest of the backbone's parameters and buffers, wherever they lie."""
    digest, head = hashlib.sha256(), head_names(model)
    for name, tensor in sorted(model.state_dict().items()):
        if name not in head:
            digest.update(repr([name, tensor.shape, tensor.dtype]).encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _classifier(model: Any) -> Any:
    return model.get_classifier() if hasattr(model, "get_classifier") else None


class _Trace(TorchDispatchMode):
    """The operators that a function runs, without those that only give a tensor another shape."""

    result: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[tuple[Any, ...]] = []
        self.random = self.largest_bytes = 0

    @classmethod
    def of(cls, function: Callable[[], Tensor]) -> "_Trace":
        with torch.no_grad(), cls() as trace:
            trace.result = function()
        return trace

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given, name = tree_leaves((args, kwargs)), operator.overloadpacket.__name__.rstrip("_")
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if not (operator.is_view and len(outputs) == 1 and outputs[0].numel() == given[0].numel()):
            numbers = [each for each in given if isinstance(each, int | float)]
            self.operators.append((name, numbers, [each.numel() for each in outputs]))
        # Fused attention counts as random whatever its dropout, whose rate is among the numbers.
        self.random += torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name
        activations = [each for each in (*given, *outputs) if isinstance(each, Tensor) and type(each) is Tensor]
        self.largest_bytes = max(self.largest_bytes, sum(each.nbytes for each in activations) * (not operator.is_view))
        return result
