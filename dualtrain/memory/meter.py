"""The memory and the time of the operators in a trace."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from dualtrain.backends.eager.recompute import PRODUCTS
from dualtrain.memory.live import LiveBytes, tensors_in
from dualtrain.memory.quick_fakes import QuickFakes


class Meter(LiveBytes):
    """Also adds up a roofline time: each operator takes as long as its bytes or its arithmetic."""

    def __init__(self, flops_per_byte: float, fakes: QuickFakes | None = None) -> None:
        super().__init__()
        self._fakes = fakes
        self._flops_per_byte, self.work = flops_per_byte, 0.0
        self.drew_apart = -1
        """The last time at which numbers were drawn from a generator that a recomputation would not rewind."""
        self.product_bytes, self.product_work = 0, 0.0
        """Of the results of convolutions and matrix products."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        result = self._fakes(func, args, kwargs or {}) if self._fakes else func(*args, **(kwargs or {}))
        self.add(tensors_in(result))
        if not func.is_view and func.namespace in ("aten", "dualtrain"):
            formula = flop_registry.get(func.overloadpacket)
            flops = formula(*args, **(kwargs or {}), out_val=result) if formula else 0
            if func.overloadpacket is torch.ops.aten.convolution_backward:
                flops = min(flops, 4 * args[0].numel() * args[2].shape[1:].numel())  # torch's overlooks groups.
            work = max(total_bytes((args, result)), flops / self._flops_per_byte)
            self.work += work
            if func in PRODUCTS:
                self.product_bytes += total_bytes(result)
                self.product_work += work
            if any(isinstance(each, torch.Generator) for each in (*args, *(kwargs or {}).values())):
                self.drew_apart = self.time
            for tensor in tensors_in(_written(func, args, kwargs or {})):
                self.follow(tensor).written = self.time
        return result


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.overloadpacket.__name__ in ("native_batch_norm", "cudnn_batch_norm"):  # Their schemas don't tell.
        return args[3:5] if args[5] else ()
    if not func._schema.is_mutable:
        return ()
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]


def total_bytes(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))
