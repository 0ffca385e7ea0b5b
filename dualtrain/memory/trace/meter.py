"""Counting the memory and the time of the operators in a trace.

`QuickFakes` is a shortcut through torch's fake tensors, which take up to 10 ms for an operator and would be most of
all planning. An operator that has been seen with the same shapes gets the same results. The commonest get theirs by
rule.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _mode_utils
from torch.utils.flop_counter import flop_registry

from dualtrain.console import warn_of_change
from dualtrain.layers.checkpointing import PRODUCTS
from dualtrain.memory.tensors import LiveBytes, tensors_in

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]
_aten = torch.ops.aten
_VIEWS = {_aten.detach.default, _aten.slice.Tensor, _aten.view.default, _aten.permute.default, _aten.t.default}
_LIKE_THEIR_INPUTS = {
    *(_aten.add.Tensor, _aten.mul.Tensor, _aten.relu.default, _aten.threshold_backward.default),
    *(_aten.silu.default, _aten.silu_backward.default, _aten.gelu.default, _aten.gelu_backward.default),
}


class _Unusual(Exception):
    pass


class QuickFakes:
    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode, self._known = mode, dict[Any, Any]()
        try:
            with mode:
                sample = self._viewed(_aten.t.default, [self._made(_told(torch.empty(2, 3, device="cpu")))], {})
            self._works = _told(sample) == ((3, 2), (1, 3), torch.get_default_dtype(), torch.device("cpu"))
        except Exception:
            self._works = False
        if not self._works:
            warn_of_change("torch", "planning takes two or three times as long")

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """To be called within the mode."""
        if self._works and func in _VIEWS and isinstance(args[0], FakeTensor) and args[0].constant is None:
            return self._viewed(func, args, kwargs)
        if not self._works or func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        try:
            key = func, _told(args), _told(tuple(kwargs.items()))
        except _Unusual:
            return func(*args, **kwargs)
        if known := self._known.get(key) or _by_rule(func, key[1], kwargs):
            made = tuple(None if each is None else self._made(each) for each in known)
            return made[0] if len(made) == 1 else made
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple) and len(result) > 1 else (result,)
        if any(each is not None for each in results) and all(each is None or _is_fresh(each, args) for each in results):
            self._known[key] = _told(results)
        return result

    def _viewed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        with fake_tensor.in_kernel_invocation_manager(self.mode):
            view = func(*args, **kwargs)
        with _mode_utils.no_dispatch():
            return FakeTensor(self.mode, view, args[0].fake_device)

    def _made(self, layout: Layout) -> Tensor:
        with _mode_utils.no_dispatch():
            return FakeTensor(self.mode, torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"), layout[3])


def _told(value: Any) -> Any:
    if isinstance(value, FakeTensor) and value.constant is None:
        return tuple(value.shape), value.stride(), value.dtype, value.fake_device
    if isinstance(value, list | tuple):
        return tuple(map(_told, value))
    if isinstance(value, Tensor | torch.Generator):
        raise _Unusual
    return (float, value) if isinstance(value, float) else value  # Or 1.0 would be taken for 1.


def _is_fresh(result: Any, args: Any) -> bool:
    if not isinstance(result, FakeTensor) or result.constant is not None or result.storage_offset():
        return False
    return all(result.untyped_storage() is not each.untyped_storage() for each in tensors_in(args))


def _by_rule(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Layout | None] | None:
    if func is _aten.empty_strided.default and kwargs.get("dtype") and kwargs.get("device") == torch.device("cpu"):
        return [(args[0], args[1], kwargs["dtype"], kwargs["device"])]
    if func is _aten.empty.memory_format and len(args[0]) == 1 and str(kwargs.get("device")) in ("cpu", "meta"):
        return [(args[0], (1,), kwargs.get("dtype") or torch.get_default_dtype(), kwargs["device"])]
    if func is _aten._to_copy.default and set(kwargs) == {"dtype"}:
        return [(*_dense(args[0])[:2], kwargs["dtype"], args[0][3])]
    if func is _aten.native_batch_norm.default:
        x = args[0]
        statistics = (x[0][1] if args[5] else 0,), (1,), torch.promote_types(x[2], torch.float32), x[3]
        return [_dense(x), statistics, statistics]
    if func is _aten.native_batch_norm_backward.default and args[2]:
        return [
            each if wanted else None for each, wanted in zip((_dense(args[1]), *[args[2]] * 2), args[-1], strict=True)
        ]
    if func in _LIKE_THEIR_INPUTS and args[0][2].is_floating_point:
        tensors = [each for each in args if isinstance(each, tuple) and len(each) == 4]
        if all((each[0], each[2]) == (args[0][0], args[0][2]) and 0 not in each[1] for each in tensors):
            return [_dense(args[0])]
    return None


def _dense(layout: Layout) -> Layout:
    """With no gaps, and its axes in the same order."""
    size, strides, step = layout[0], [0] * len(layout[0]), 1
    for axis in sorted(range(len(size)), key=lambda axis: (layout[1][axis], size[axis] > 1, -axis)):
        strides[axis], step = step, step * max(size[axis], 1)
    return size, tuple(strides), *layout[2:]


class Meter(LiveBytes):
    """Counts live bytes, and a roofline time in which each operator takes as long as its bytes or its arithmetic."""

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
