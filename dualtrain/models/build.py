"""A timm model from the recipe's `model` section."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, split_model_name_tag
from torch import nn

from dualtrain.errors import RunError, UserError, one_line, suggest
from dualtrain.layers.blocks import SkipPixels
from dualtrain.models.heads import (
    AUXILIARY_DECODER,
    DECODER,
    TASK_HEAD,
    FeatureInfo,
    ModelInterface,
    TaskHead,
    needs_task_head,
)
from dualtrain.models.origins import RESERVED_ARGUMENTS, as_architecture, is_stored, timm_name
from dualtrain.plugins import check_plugin, registered
from dualtrain.recipe.schema import Model, Recipe
from dualtrain.transforms.preprocessor import set_normalisation

# Initialisation draws from the process's one CPU generator, and replicas may be threads.
_GENERATOR_LOCK = threading.RLock()
_WIDEST_CPU_VECTOR_FLOATS = 16


def check_model(settings: Model) -> None:
    if registered("model", settings.name):
        return check_plugin("model", settings.name, args=settings.args)
    if is_stored(settings.name):
        return check_model(as_architecture(settings).model_copy(update={"pretrained": False}))
    if "/" in settings.name:
        raise UserError(
            f"model.name: write hf-hub:{settings.name} for the Hub, or local-dir:{settings.name} for a folder."
        )
    architecture, _ = split_model_name_tag(settings.name)
    if not timm.is_model(architecture):
        remedy = suggest(architecture, timm.list_models()) + " If it is your own, give its file with --plugin."
        raise UserError(f"model.name: timm has no model {settings.name}.{remedy}")
    try:
        config = get_pretrained_cfg(settings.name)
    except RuntimeError:
        known = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise UserError(f"model.name: timm has no weights {settings.name}. It has: {known}.") from None
    if settings.pretrained and not settings.init_from and not (config and config.has_weights):
        raise UserError(f"timm has no weights for {settings.name}: set model.pretrained=false.")
    for name in RESERVED_ARGUMENTS:
        if name in settings.args:
            raise UserError(f"model.args can't set {name}: remove it.")


def model_arguments(
    settings: Model, encoding: ModelInterface, sizes: Sequence[tuple[int, int]], views: int
) -> dict[str, Any]:
    """What timm's or the plugin's function is called with."""
    headed = needs_task_head(settings, encoding, views)
    rates = {"drop_rate": 0 if headed else settings.dropout, "drop_path_rate": settings.drop_path}
    arguments: dict[str, Any] = {name: rate for name, rate in rates.items() if rate}
    arguments |= {"num_classes": 0 if headed or encoding.has_decoder else encoding.outputs, **settings.args}
    if encoding.channels != 3:
        arguments["in_chans"] = encoding.channels
    config = None if registered("model", settings.name) else get_pretrained_cfg(settings.name)
    if config is not None and config.fixed_input_size:
        arguments["img_size"] = sizes[-1]
        if len(set(sizes)) > 1:
            arguments["dynamic_img_size"] = True
    return arguments


def timm_arguments(recipe: Recipe, encoding: ModelInterface, views: int) -> dict[str, Any] | None:
    """The arguments for `timm.create_model`, or None unless that gives the whole of the trained model."""
    if registered("model", recipe.model.name) or needs_task_head(recipe.model, encoding, views):
        return None
    if encoding.has_decoder or encoding.has_auxiliary_decoder:
        return None
    sizes = [recipe.stage_recipes()[-1].train.image_size]
    settings = as_architecture(recipe.model)
    scales = own_scales(recipe.model if encoding.scales else settings, encoding)
    overlay = (
        {"pretrained_cfg_overlay": {key: scales[key] for key in ("mean", "std") if key in scales}} if scales else {}
    )
    return {"model_name": settings.name, **model_arguments(settings, encoding, sizes, views), **overlay}


def own_scales(settings: Model, encoding: ModelInterface) -> dict[str, list[float]]:
    """What the data and the recipe change of the model's `pretrained_cfg`."""
    given, count = {key: each for key in ("mean", "std") if (each := getattr(settings, key))}, encoding.channels
    if any(len(each) not in (1, count) for each in given.values()):
        raise UserError(f"model.mean and model.std must each be one number, or one for each of the {count} channels.")
    return (encoding.scales or {}) | {key: each * (count // len(each)) for key, each in given.items()}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Modules that are built meanwhile get initial weights that follow from the seed alone."""
    with _GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_model(
    settings: Model,
    encoding: ModelInterface,
    sizes: Sequence[tuple[int, int]],
    *,
    seed: int = 0,
    pretrained: bool = False,
    views: int = 1,
) -> nn.Module:
    """The model on torch's default device, with initial weights that follow from `seed` alone.

    It is made for the last of the image `sizes`, and takes the others too if it can.
    """
    headed, own = needs_task_head(settings, encoding, views), registered("model", settings.name)
    if headed and encoding.has_decoder:
        raise UserError("This task has a head of its own. Remove data.views, data.inputs and the keys of model's head.")
    plain = as_architecture(settings)
    arguments = model_arguments(plain, encoding, sizes, views)
    create = own.function if own else partial(timm.create_model, timm_name(settings.name) if pretrained else plain.name)
    with seeded(seed):
        try:
            model: Any = create(pretrained=pretrained, **arguments)
            if not isinstance(model, nn.Module):
                raise TypeError(f"it returns a {type(model).__name__}, not an nn.Module")
            if encoding.has_decoder:
                model.add_module(DECODER, _decoder(model, settings, encoding))
            elif headed:
                hidden = getattr(model, "head_hidden_size", model.num_features)
                features: Any = model.num_features if settings.pool == "gem" else hidden
                model.add_module(TASK_HEAD, TaskHead(features, settings, encoding))
            if encoding.has_auxiliary_decoder:
                model.add_module(AUXILIARY_DECODER, _decoder(model, settings, encoding))
        except UserError:
            raise
        except Exception as error:
            # The same model has been built without weights by now, so with them only the download can fail.
            if pretrained:
                raise RunError(
                    f"Could not load the weights of {settings.name}: {error}\n"
                    "Check the network, or set model.init_from or model.pretrained=false."
                ) from error
            raise UserError(
                f"{'The plugin' if own else 'timm'} can't build {settings.name} with train.image_size "
                f"{' and '.join(str(list(size)) for size in dict.fromkeys(sizes))} and model.args {settings.args}: "
                f"{type(error).__name__}: {error}"
                + (
                    f". The images have {encoding.channels} channels, so it must take in_chans."
                    * ("in_chans" in str(error))
                )
                + (". This model takes only one size, in all stages." if "dynamic_img_size" in str(error) else "")
            ) from error
    if scales := own_scales(settings if encoding.scales else plain, encoding):
        set_normalisation(model, scales)
    _unstride_narrow_convolutions(model)
    return model


def _decoder(model: Any, settings: Model, encoding: ModelInterface) -> nn.Module:
    if not (hasattr(model, "forward_intermediates") and hasattr(model, "feature_info")):
        raise UserError(
            f"This task needs feature maps, and {settings.name} has no forward_intermediates. Choose another model."
        )
    channels, strides = ([each[key] for each in model.feature_info] for key in ("num_chs", "reduction"))
    try:
        decoder = encoding.decoder(FeatureInfo(channels, strides, encoding.channels, settings))
        if not isinstance(decoder, nn.Module):
            raise TypeError(f"it returns a {type(decoder).__name__}, not an nn.Module")
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"The task can't build its head on {settings.name}: {one_line(error)}.") from error
    wanted = [place % len(channels) for place in getattr(decoder, "wanted", range(len(channels)))]
    vars(decoder)["wanted"] = sorted(set(wanted))
    return decoder


def resize_model(model: Any, name: str, size: tuple[int, int], channels: int = 3) -> None:
    """Make a trained model take another size. A transformer's positions are interpolated."""
    try:
        if hasattr(model, "set_input_size"):
            model.set_input_size(img_size=size)
        with torch.no_grad():
            copy.deepcopy(model).eval().to("meta")(torch.empty(1, channels, *size, device="meta"))
    except NotImplementedError:
        pass  # An operator that can't be tried without values.
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise UserError(f"--image-size: {name} can't take {size[0]}x{size[1]} px: {one_line(error)}.") from error


def _unstride_narrow_convolutions(model: nn.Module) -> None:
    """Skip pixels before, not in, a 1x1 convolution of few channels, as in RepVGG's stem. The result is the same.

    With a stride and channels last, oneDNN's backward pass writes past its buffer and the process aborts.
    """
    for layer in model.modules():
        if type(layer) is not nn.Conv2d or (layer.kernel_size, layer.padding) != ((1, 1), (0, 0)):
            continue
        if layer.stride != (1, 1) and layer.in_channels < _WIDEST_CPU_VECTOR_FLOATS:
            layer.register_forward_pre_hook(SkipPixels(layer.stride))
            layer.stride = (1, 1)
