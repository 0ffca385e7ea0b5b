"""Recomputation in a traced graph.

torch's checkpoint does not run on XLA. torch_xla's gives no gradients behind a frozen stem, and keeps state in
its module and in the CPU's generator, which replicas that are threads would share.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten


def recompute(
    function: Callable[..., Any], args: Any, device: torch.device, autocast: Callable[[], AbstractContextManager[Any]]
) -> Any:
    leaves, structure = tree_flatten(args)
    slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    inputs = [leaves[index] for index in slots]
    constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    result_structure: list[Any] = []

    def run(*tensors: Tensor) -> tuple[Any, ...]:
        given = dict(zip(slots, tensors, strict=True))
        with autocast():
            result = function(*tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(constants)], structure))
        outputs, shape = tree_flatten(result)
        result_structure[:] = [shape]
        return tuple(outputs)

    # This input makes autograd call the backward pass even when no real input needs a gradient.
    anchor = torch.empty(0, requires_grad=True)
    return tree_unflatten(list(_Recomputed.apply(run, str(device), anchor, *inputs)), result_structure[0])


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, device: str, anchor: Tensor, *inputs: Tensor) -> Any:
        ctx.run, ctx.device, ctx.seed = run, device, xm.get_rng_state(device)
        ctx.save_for_backward(*inputs)
        return run(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        inputs = [tensor.detach().clone() for tensor in ctx.saved_tensors]
        copies = [None if gradient is None else gradient.clone() for gradient in gradients]
        # XLA would merge the recomputation with the first pass, or run it early, without this barrier.
        xm.optimization_barrier_([*inputs, *(gradient for gradient in copies if gradient is not None)])
        for tensor, needed in zip(inputs, ctx.needs_input_grad[3:], strict=True):
            tensor.requires_grad_(needed)
        xm.set_rng_state(ctx.seed, ctx.device)
        with torch.enable_grad():
            outputs = ctx.run(*inputs)
        pairs = [(out, grad) for out, grad in zip(outputs, copies, strict=True) if getattr(out, "requires_grad", 0)]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
        return None, None, None, *(tensor.grad for tensor in inputs)
