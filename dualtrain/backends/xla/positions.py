"""A vision transformer's positions, resized by two constant matrices.

timm resizes them with antialiasing, which XLA hands to the CPU. A pass that leaves the device can't be replayed.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def resize_positions_by_matrices(model: nn.Module) -> None:
    """Change the models that timm has built to take several image sizes."""
    for module in model.modules():
        if getattr(module, "dynamic_img_size", False) and hasattr(type(module), "_pos_embed"):
            vars(module)["_pos_embed"] = partial(_embed_positions, module)


def _embed_positions(module: Any, *args: Any, **kwargs: Any) -> Any:
    with _ResizeByMatrices():
        return type(module)._pos_embed(module, *args, **kwargs)


class _ResizeByMatrices(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.interpolate or not kwargs.get("antialias") or not kwargs.get("size"):
            return function(*args, **kwargs)
        (grid,), options = args, (kwargs["mode"], kwargs["align_corners"])
        rows, columns = (
            _matrix(old, new, *options).to(grid.device) for old, new in zip(grid.shape[2:], kwargs["size"], strict=True)
        )
        with torch.autocast(grid.device.type, enabled=False):
            return rows @ grid @ columns.T


@cache
def _matrix(old: int, new: int, mode: str, align_corners: bool | None) -> Tensor:
    """[new, old]. Resizing is linear and treats each axis by itself, so its matrix is what it makes of the identity."""
    identity = torch.eye(old, device="cpu")[None, None]
    return F.interpolate(identity, (new, old), mode=mode, align_corners=align_corners, antialias=True)[0, 0]
