"""Recomputing one block of a model, where operators run as they are called."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dualtrain.backends.eager.winograd import OPERATOR
from dualtrain.console import warn_of_change

_aten = torch.ops.aten
PRODUCTS = {_aten.convolution.default, _aten.mm.default, _aten.addmm.default, _aten.bmm.default, OPERATOR}


def recompute(function: Callable[..., Any], *args: Any, keep_products: bool) -> Any:
    if keep_products and not hasattr(torch._C, "_SetExcludeDispatchKeyGuard"):
        warn_of_change("torch", "whole blocks are recomputed where their norms would do")
        keep_products = False
    if not keep_products:
        return checkpoint(function, *args, use_reentrant=False)
    kept: deque[tuple[Tensor, int]] = deque()
    return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: (_Keep(kept), _Reuse(kept)))


class _Products(TorchDispatchMode):
    """torch's selective checkpoint refuses a result that is changed in place, as timm's activations do."""

    def __init__(self, kept: deque[tuple[Tensor, int]]) -> None:
        super().__init__()
        self._kept = kept


class _Keep(_Products):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in PRODUCTS:
            # Only with this key enabled does the alias share the result's version counter.
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                alias = result.detach()
            self._kept.append((alias, alias._version))
        return result


class _Reuse(_Products):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS:
            result, version = self._kept.popleft()
            if result._version == version:
                return result.detach()
        return func(*args, **(kwargs or {}))
