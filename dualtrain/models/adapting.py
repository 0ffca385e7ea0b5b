"""Fitting a checkpoint's tensors to a model, and finding what would make its backbone compute something else.

Names, patches, positions and input channels are adapted as timm adapts its own pretrained weights. timm takes a table
of positions for square. Where the model that made the checkpoint is known, its real grid is used instead.
"""

import inspect
import math
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from timm.layers import DropPath, SpaceToDepth, resample_abs_pos_embed, resize_rel_pos_bias_table
from timm.models import adapt_input_conv
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from dualtrain.models.heads import TASK_HEAD, head_names
from dualtrain.models.lora import is_update

Tensors = dict[str, Tensor]
_FILTERS = ("checkpoint_filter_fn", "pretrained_filter_fn", "_filter_fn", "_filter_torchvision_pretrained")
"""What timm's modules call the function that their pretrained weights go through."""
_HEADS = re.compile(rf"(head|fc|classifier|pre_logits|attn_pool|global_pool|aux|{TASK_HEAD})", re.IGNORECASE)
_TOKENS = re.compile(r"(?!mask|decoder)\w*(token|pos_emb)\w*")
_COUNTER = "num_batches_tracked"
_SETTINGS = ("num_heads", "eps")
_PIXELS_TO_DEPTH = 16


@dataclass(frozen=True)
class Fit:
    """How a checkpoint's tensors suit a model."""

    tensors: Tensors
    """Those that can be loaded."""
    missing: list[str]
    """Of the model's backbone."""
    surplus: list[str]
    """Of the checkpoint's backbone. The model has no place for them."""
    unused: list[str]
    """The checkpoint's others, such as a head's or a decoder's."""

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.surplus)


def plain_state(model: nn.Module) -> Tensors:
    return {name: tensor for name, tensor in model.state_dict().items() if not is_update(name)}


def fit_tensors(model: nn.Module, given: Tensors, source: nn.Module | None = None) -> Fit:
    """The best fit. `source` has the architecture and the image size that `given` is of, if those are known.

    Tensors that fit as they are don't go through timm's filter, which may take them for another program's.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="timm")  # They are about its own use of torch.
        known = _regridded(model, given, source) if source is not None else {}
        best = _compared(model, given := given | known)
        if best.faults:
            attempts = [_filtered(model, given) | known, given | _regridded(model, given, None) | known]
            best = min([best, *(_compared(model, attempt) for attempt in attempts)], key=lambda fit: fit.faults)
    return best


def other_settings(model: nn.Module, source: nn.Module) -> list[str]:
    """Describe where the two backbones differ in a way that no tensor shows."""
    found, theirs = [], dict(source.named_modules())
    for name, layer in model.named_modules():
        if (other := theirs.get(name)) is None or not name or _HEADS.match(name):
            continue
        for key in _SETTINGS:
            now, before = (getattr(each, key, None) for each in (layer, other))
            if isinstance(now, int | float) and isinstance(before, int | float) and now != before:
                found.append(f"{name}.{key} is {now} and was {before}")
        kinds = [type(each).__name__ for each in (layer, other)]
        if kinds[0] != kinds[1] and _is_activation(name, layer) and _is_activation(name, other):
            found.append(f"{name} is {kinds[0]} and was {kinds[1]}")
    return found


def _is_activation(name: str, layer: nn.Module) -> bool:
    is_random = isinstance(layer, _DropoutNd | DropPath)
    named = "act" in name.rpartition(".")[2] or type(layer).__module__.endswith(("activation", "activations"))
    return named and not is_random and not layer.state_dict()


def _compared(model: nn.Module, given: Tensors) -> Fit:
    own, head = plain_state(model), head_names(model)
    given = given | _with_channels(model, given, own)
    tensors = {name: given[name] for name in own if name in given and given[name].shape == own[name].shape}
    missing = [name for name in own if name not in tensors and name not in head and not name.endswith(_COUNTER)]
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    others = [name for name in given if name not in own and name not in computed and not name.endswith(_COUNTER)]
    surplus = [name for name in others if _lies_in_backbone(model, name, head)]
    return Fit(tensors, missing, surplus, [name for name in given if name not in tensors and name not in surplus])


def _lies_in_backbone(model: nn.Module, name: str, head: set[str]) -> bool:
    """It does if the model has the part that the name starts with, even as an empty place, or if it names a token."""
    first, _, rest = name.partition(".")
    classifiers = _listed(getattr(model, "pretrained_cfg", {}).get("classifier"))
    if _HEADS.match(first) or any(name.startswith(f"{each}.") for each in classifiers):
        return False
    if any(name.startswith(f"{each.rpartition('.')[0]}.") for each in head):
        return False
    part = getattr(model, first, None)
    if isinstance(part, nn.Module) and rest and (hasattr(part, "pretrained_cfg") or first in ("model", "backbone")):
        return _lies_in_backbone(part, rest, set())  # A plugin's model around a backbone.
    return hasattr(model, first) or (not rest and bool(_TOKENS.fullmatch(first)))


def _listed(names: str | tuple[str, ...] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _timm_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The model itself or, of a plugin's, those within it. Each comes with the prefix of its tensors."""
    if type(module).__module__.startswith("timm.models."):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _timm_models(child, f"{prefix}{name}.")


def _filtered(model: nn.Module, given: Tensors) -> Tensors:
    for prefix, part in _timm_models(model):
        functions = vars(sys.modules[type(part).__module__])
        if (function := next((functions[name] for name in _FILTERS if name in functions), None)) is None:
            continue
        accepted = inspect.signature(function).parameters
        options = {"model": part, "adapt_layer_scale": True, **_interpolation(part)}
        inside = {name.removeprefix(prefix): each for name, each in given.items() if name.startswith(prefix)}
        with suppress(Exception):  # It is made for certain layouts, and fails on others in any way.
            adapted = function(inside, **{key: value for key, value in options.items() if key in accepted})
            given = {name: each for name, each in given.items() if not name.startswith(prefix)}
            given |= {prefix + name: each for name, each in adapted.items()}
    return given


def _interpolation(model: nn.Module) -> dict[str, Any]:
    """FlexiViT was trained with another than the usual one."""
    is_flexible = "flexi" in getattr(model, "pretrained_cfg", {}).get("architecture", "")
    return {"interpolation": "bilinear", "antialias": False} if is_flexible else {}


def _regridded(model: nn.Module, given: Tensors, source: nn.Module | None) -> Tensors:
    """The tables of positions for the model's grid. Without a `source`, those of another shape that can be square."""
    found = {}
    for name, own in plain_state(model).items():
        path, _, kind = name.rpartition(".")
        resample = _RESAMPLERS.get(kind)
        if resample is None or name not in given or (source is None and given[name].shape == own.shape):
            continue
        with suppress(AttributeError, RuntimeError, ValueError, TypeError, AssertionError):  # It is then missing.
            before = None if source is None else source.get_submodule(path)
            found[name] = resample(given[name], own, model.get_submodule(path), before)
    return found


def _absolute(embedder: str, table: Tensor, own: Tensor, owner: nn.Module, before: nn.Module | None) -> Tensor:
    grid = list(getattr(owner, embedder).grid_size)
    prefix = own.shape[1] - math.prod(grid)
    old = [math.isqrt(table.shape[1] - prefix)] * 2 if before is None else list(getattr(before, embedder).grid_size)
    if table.dim() != 3 or table.shape[1] != prefix + math.prod(old):
        raise ValueError("The table is not of that grid.")
    return table if old == grid else resample_abs_pos_embed(table, grid, old, prefix, **_interpolation(owner))


def _relative(table: Tensor, own: Tensor, owner: Any, before: Any) -> Tensor:
    old = None if before is None else tuple(before.window_size)
    if old == tuple(owner.window_size):
        return table
    oblong = {"old_window_size": old} if old and old[0] != old[1] else {}
    return resize_rel_pos_bias_table(table, owner.window_size, own.shape, **oblong)


_RESAMPLERS: dict[str, Any] = {
    "pos_embed": partial(_absolute, "patch_embed"),
    "patch_pos": partial(_absolute, "pixel_embed"),
    "relative_position_bias_table": _relative,
}


def _with_channels(model: nn.Module, given: Tensors, own: Tensors) -> Tensors:
    """The first convolutions' weights for the model's number of channels."""
    stems = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)][:1]
    for prefix, part in _timm_models(model):
        stems += [prefix + name for name in _listed(getattr(part, "pretrained_cfg", {}).get("first_conv"))]
    depth = _PIXELS_TO_DEPTH if any(isinstance(layer, SpaceToDepth) for layer in model.modules()) else 1
    found = {}
    for name in {f"{stem}.weight" for stem in stems} & given.keys() & own.keys():
        if given[name].dim() == own[name].dim() == 4 and given[name].shape[1] != own[name].shape[1]:
            channels, before = own[name].shape[1] // depth, given[name].shape[1] // depth
            # An older timm adapts only from 3 channels.
            with suppress(NotImplementedError, TypeError, ValueError):
                found[name] = adapt_input_conv(channels, given[name], *([] if before == 3 else [before]))
    return found
