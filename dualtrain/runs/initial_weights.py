"""`model.init_from`: another run's weights, or a file's, as the start."""

import math
from pathlib import Path
from typing import Any

from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor

from dualtrain.console import say
from dualtrain.errors import UserError, quoted
from dualtrain.models.heads import TASK_HEAD, head_names
from dualtrain.models.lora import is_update
from dualtrain.runs.checkpoints import FORMAT, read_checkpoint
from dualtrain.runs.foreign_weights import model_within, read_torch_file
from dualtrain.runs.trained_weights import trained_run, validated_weights
from dualtrain.runs.weights import read_weights_file


def load_initial_weights(model: Any, address: str, classes: list[str], averaged: bool = True) -> None:
    """The backbone must match whole. The head is kept where it fits and, as far as is known, means the same."""
    path, same_classes = Path(address).expanduser(), True
    if path.is_file():
        given = _safetensors(path, averaged) if path.suffix == ".safetensors" else read_torch_file(path)
    else:
        try:
            weights = trained_run(address)
            path, given = weights.path, weights.read()
        except UserError as error:
            raise UserError(f"model.init_from names neither a weights file nor a trained run. {error}") from None
        same_classes = weights.folder.card().classes == classes
    own, head = {name: each for name, each in model.state_dict().items() if not is_update(name)}, head_names(model)
    prefix, given, beside = model_within(given, own, averaged)
    if "pos_embed" in given.keys() & own.keys() and given["pos_embed"].shape != own["pos_embed"].shape:
        given["pos_embed"] = _regridded(given["pos_embed"], model)
    stem = getattr(model, "pretrained_cfg", {}).get("first_conv")
    if (
        (name := f"{stem}.weight") in given.keys() & own.keys()
        and given[name].shape[1:2] == (3,)
        and own[name].dim() == 4
    ):
        given[name] = adapt_input_conv(own[name].shape[1], given[name])
    fitting = {name: given[name] for name in own if name in given and given[name].shape == own[name].shape}
    if missing := [name for name in own if name not in fitting.keys() | head and "num_batches_tracked" not in name]:
        raise UserError(
            f"model.init_from: {path} lacks {len(missing)} of the model's tensors, or has other shapes, such as "
            f"{missing[0]}. Set model.name and model.args as they were for it."
        )
    if not same_classes:
        per_class = (f"{TASK_HEAD}.classifier", f"{TASK_HEAD}.cosines") if hasattr(model, TASK_HEAD) else ("",)
        fitting = {name: value for name, value in fitting.items() if name not in head or not name.startswith(per_class)}
    model.load_state_dict(model.state_dict() | fitting)
    new, unused = (
        [name for name in own if name not in fitting],
        [*(name for name in given if name not in fitting), *beside],
    )
    say(
        f"Starting from {path}{', with a new classifier' * bool(head - fitting.keys())}. "
        f"Loaded {len(fitting)} of the model's {len(own)} tensors{f' from {prefix}' * bool(prefix)}."
        + f" Not loaded: {quoted(new)}." * bool(new)
        + f" Not used of the file: {quoted(unused)}." * bool(unused)
    )


def _safetensors(path: Path, averaged: bool) -> dict[str, Tensor]:
    try:
        tensors, metadata = read_weights_file(path)
        return validated_weights(read_checkpoint(path), averaged) if metadata.get("format") == FORMAT else tensors
    except ValueError as error:
        raise UserError(f"model.init_from: {path} is damaged, or is not a safetensors file: {error}.") from None


def _regridded(table: Tensor, model: Any) -> Tensor:
    """A ViT's positions from another square size. Others are left, to be refused."""
    prefix = 0 if getattr(model, "no_embed_class", False) else getattr(model, "num_prefix_tokens", 0)
    if table.dim() != 3 or math.isqrt(table.shape[1] - prefix) ** 2 != table.shape[1] - prefix:
        return table
    return resample_abs_pos_embed(table, model.patch_embed.grid_size, num_prefix_tokens=prefix)
