"""Compiling one block of a model with Inductor."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from dualtrain.console import warn_of_change

_FUSING = {
    # With torch's own random kernels, dropout draws the same masks as without compilation.
    "fallback_random": True,
    # Or a norm's output is stored in fp32 on its way to the activation, which costs all that fusing gains.
    "realize_reads_threshold": 16,
    "realize_opcount_threshold": 100,
    "realize_acc_reads_threshold": 32,
}
_CHANNELS_LAST = {"force_layout_optimization": True}
"""Or a depthwise convolution's backward pass copies its tensors to the other layout."""
_KEEPING_LESS = {
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
}
"""Not `aggressive_recomputation`, under which the backward pass may draw a random mask anew."""
_TRACING = {
    # Blocks of one class share their code, and each shape and mode of it counts as a recompilation.
    "recompile_limit": 1024,
    "accumulated_recompile_limit": 1024,
    # Under DDP a large block would be split in the forward pass, and not when it is recomputed.
    "optimize_ddp": False,
}


@dataclass(frozen=True)
class Inductor:
    """Blocks that look alike share their compiled code, as long as they are given equal ones of these."""

    channels_last: bool
    recomputes_norms: bool

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from torch._functorch import config as autograd_config
        from torch._inductor import config

        options = _known(config, _FUSING | (_CHANNELS_LAST if self.channels_last else {}))
        with autograd_config.patch(_known(autograd_config, _KEEPING_LESS if self.recomputes_norms else {})):
            return self.build(graph, inputs, options)

    def build(self, graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
        return torch._inductor.compile(graph, inputs, options)


def compile_block(function: Callable[..., Any], compiler: Inductor) -> Callable[..., Any]:
    compiled: Callable[..., Any]
    if isinstance(function, MethodType) and function.__func__ is torch.nn.Sequential.forward:
        # torch 2.8 tells its own methods apart by their identity, and would compile each one anew.
        compiled = partial(torch.compile(_forward_of, dynamic=False, backend=compiler), function.__self__)
    else:
        compiled = torch.compile(function, dynamic=False, backend=compiler)
    # Made once, since each patch leaves a context variable behind.
    settings = torch._dynamo.config.patch(_known(torch._dynamo.config, _TRACING))

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # Validation is too short to repay a compilation of its own.
            return function(*args, **kwargs)
        with settings:
            return compiled(*args, **kwargs)

    return run


def _forward_of(layers: Any, inputs: Any) -> Any:
    return torch.nn.Sequential.forward(layers, inputs)


def keep_compiled(folder: Path) -> None:
    """Keep compiled code in `folder` and not among the temporary files, unless the user has named a cache."""
    try:
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir
    except ImportError:
        return warn_of_change("torch", "compiled code is kept in torch's own cache, not in hardware.cache_dir")
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # torch sets it as it is imported.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def _known(config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """An option that this torch lacks costs speed alone."""
    return {name: value for name, value in options.items() if hasattr(config, name)}
