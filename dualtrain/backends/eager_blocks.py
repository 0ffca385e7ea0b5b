"""Recomputing and compiling one block of a model, where operators run as they are called."""

import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dualtrain.backends.winograd import OPERATOR

_aten = torch.ops.aten
_PRODUCTS = {_aten.convolution.default, _aten.mm.default, _aten.addmm.default, _aten.bmm.default, OPERATOR}
# Blocks of one class share their code, and each shape and mode of it counts as a recompilation.
_COMPILED_VARIANTS = 1024


def recompute(function: Callable[..., Any], *args: Any, keep_products: bool) -> Any:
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
        if func in _PRODUCTS:
            # Only with this key enabled does the alias share the result's version counter.
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                alias = result.detach()
            self._kept.append((alias, alias._version))
        return result


class _Reuse(_Products):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            result, version = self._kept.popleft()
            if result._version == version:
                return result.detach()
        return func(*args, **(kwargs or {}))


def keep_compiled(folder: Path) -> None:
    """In place of torch's cache among the temporary files, unless the user has named one."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # torch sets it as it is imported.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def compile_block(function: Callable[..., Any]) -> Callable[..., Any]:
    # With torch's own random kernels, dropout draws the same masks as without compilation.
    compiled = torch.compile(function, dynamic=False, options={"fallback_random": True})
    limits = torch._dynamo.config.patch(
        recompile_limit=_COMPILED_VARIANTS, accumulated_recompile_limit=_COMPILED_VARIANTS
    )

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # Validation is too short to repay a compilation of its own.
            return function(*args, **kwargs)
        with limits:
            return compiled(*args, **kwargs)

    return run
