"""A timm model from the recipe's `model` section."""

import threading
from functools import partial
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, split_model_name_tag
from torch import Tensor, nn

from dualtrain.errors import RunError, UserError, suggest
from dualtrain.models.heads import TASK_HEAD, TaskHead
from dualtrain.recipe.schema import Model

# These would contradict the recipe, or make timm open a file that the recipe names.
_RESERVED_ARGUMENTS = (
    "num_classes",
    "in_chans",
    "img_size",
    "features_only",
    "checkpoint_path",
    "cache_dir",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "scriptable",
    "device",
    "dtype",
)
# Initialisation draws from the process's one CPU generator, and replicas may be threads.
_GENERATOR_LOCK = threading.Lock()
_WIDEST_CPU_VECTOR_FLOATS = 16


def check_model(settings: Model) -> None:
    architecture, _ = split_model_name_tag(settings.name)
    if not timm.is_model(architecture):
        raise UserError(f"model.name: timm has no model {settings.name}.{suggest(architecture, timm.list_models())}")
    try:
        config = get_pretrained_cfg(settings.name)
    except RuntimeError:
        known = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise UserError(f"model.name: timm has no weights {settings.name}. It has: {known}.") from None
    if settings.pretrained and not (config and config.has_weights):
        raise UserError(f"timm has no weights for {settings.name}: set model.pretrained=false.")
    for name in _RESERVED_ARGUMENTS:
        if name in settings.args:
            raise UserError(f"model.args can't set {name}: remove it.")


def build_model(
    settings: Model,
    classes: int,
    image_size: tuple[int, int],
    *,
    seed: int = 0,
    pretrained: bool = False,
    pooled: bool = False,
) -> nn.Module:
    """The model on torch's default device, with initial weights that follow from `seed` alone.

    A `pooled` one takes several views of a sample.
    """
    config = get_pretrained_cfg(settings.name)
    arguments: dict[str, Any] = {"num_classes": 0 if pooled else classes, **settings.args}
    if config is not None and config.fixed_input_size:
        arguments["img_size"] = image_size
    with _GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = timm.create_model(settings.name, pretrained=pretrained, **arguments)
        except Exception as error:
            # The same model has been built without weights by now, so with them only the download can fail.
            if pretrained:
                raise RunError(
                    f"Could not load the weights of {settings.name}: {error}\n"
                    "Check the network, or set model.pretrained=false."
                ) from error
            raise UserError(
                f"timm can't build {settings.name} with train.image_size {list(image_size)} and model.args "
                f"{settings.args}: {type(error).__name__}: {error}"
            ) from error
        if pooled:
            features: Any = getattr(model, "head_hidden_size", model.num_features)
            model.add_module(TASK_HEAD, TaskHead(features, classes, settings.view_pool))
    _unstride_narrow_convolutions(model)
    return model


def _unstride_narrow_convolutions(model: nn.Module) -> None:
    """Skip pixels before, not in, a 1x1 convolution of few channels, as in RepVGG's stem. The result is the same.

    With a stride and channels last, oneDNN's backward pass writes past its buffer and the process aborts.
    """
    for layer in model.modules():
        if type(layer) is not nn.Conv2d or (layer.kernel_size, layer.padding) != ((1, 1), (0, 0)):
            continue
        if layer.stride != (1, 1) and layer.in_channels < _WIDEST_CPU_VECTOR_FLOATS:
            layer.register_forward_pre_hook(partial(_skip_pixels, layer.stride))
            layer.stride = (1, 1)


def _skip_pixels(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0][..., :: stride[0], :: stride[1]],)
