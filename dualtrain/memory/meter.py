"""The memory and the time of the operators in a trace."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from dualtrain.memory.live import LiveBytes


class Meter(LiveBytes):
    """Also adds up a roofline time: each operator takes as long as its bytes or its arithmetic."""

    def __init__(self, flops_per_byte: float) -> None:
        super().__init__()
        self._flops_per_byte, self.work = flops_per_byte, 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if not func.is_view and func.namespace in ("aten", "dualtrain"):
            formula = flop_registry.get(func.overloadpacket)
            flops = formula(*args, **(kwargs or {}), out_val=result) if formula else 0
            if func.overloadpacket is torch.ops.aten.convolution_backward:
                flops = min(flops, 4 * args[0].numel() * args[2].shape[1:].numel())  # torch's overlooks groups.
            self.work += max(total_bytes((args, result)), flops / self._flops_per_byte)
        return result


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def total_bytes(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))
