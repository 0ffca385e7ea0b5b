"""What each kernel of a pass moves and computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_aten = torch.ops.aten
_NO_KERNEL = ("empty", "_unsafe_view", "as_strided_", "lift_fresh")
_ONLY_WRITES = ("zeros", "ones", "full", "zero_", "fill_", "bernoulli_", "copy_", "gather_stats")
"""Their first argument gives a shape or a type, or is overwritten."""


@dataclass(frozen=True)
class Kernel:
    name: str
    moved_bytes: int
    matrix_flops: int = 0
    plain_flops: int = 0
    """A depthwise convolution's, which no matrix unit helps with."""
    part: str = "model"

    @property
    def is_product(self) -> bool:
        return bool(self.matrix_flops or self.plain_flops)


def tensor_bytes(tree: Any) -> int:
    """An expanded axis is read once."""
    total = 0
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            sizes = [size for size, stride in zip(leaf.shape, leaf.stride(), strict=True) if stride or not size]
            total += torch.Size(sizes).numel() * leaf.element_size()
    return total


def library_kernels(operator: Any, args: Any, kwargs: Any, result: Any) -> list[Kernel]:
    """An operator of torch's reads its inputs and writes its outputs once, but for the cases named here."""
    name, packet = operator.overloadpacket.__name__, operator.overloadpacket
    if operator.is_view or operator.namespace == "prim" or any(word in name for word in _NO_KERNEL):
        return []
    if packet is _aten.convolution:
        return [_convolution(name, result, *args[:2])]
    if packet is _aten.convolution_backward:  # One kernel for each gradient.
        of_input, of_weight, of_bias = args[-1]
        bias = [Kernel("sum", tensor_bytes(args[0]))] * of_bias
        return [_convolution(name, *args[:3])] * (of_input + of_weight) + bias
    moved = tensor_bytes((args[any(word in name for word in _ONLY_WRITES) :], kwargs, result))
    if packet in (_aten.native_batch_norm, _aten.native_batch_norm_backward):
        # The sums over the batch come first, and the inputs are then read again.
        backward = packet is _aten.native_batch_norm_backward
        if backward or args[5]:
            return [Kernel(name, tensor_bytes(args[: 1 + backward])), Kernel(name, moved)]
    formula = flop_registry.get(packet)
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    if "flash_attention_for_cpu" in name and not flops:  # It stands for a GPU's fused attention.
        query, key = args[1:3] if "backward" in name else args[:2]
        flops = (10 if "backward" in name else 4) * query.numel() * key.shape[-2]
    return [Kernel(name, moved, flops)]


def _convolution(name: str, output: Tensor, images: Tensor, weight: Tensor) -> Kernel:
    moved, flops = tensor_bytes((output, images, weight)), 2 * output.numel() * weight.shape[1:].numel()
    return Kernel(name, moved, plain_flops=flops) if weight.shape[1] == 1 else Kernel(name, moved, flops)


class Counter(TorchDispatchMode):
    """Lists the kernels of the operators that run while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self._part = "model"

    def add(self, kernels: list[Kernel]) -> None:
        self.kernels += [Kernel(**vars(kernel) | {"part": self._part}) for kernel in kernels]

    @contextmanager
    def counting_as(self, part: str) -> Iterator[None]:
        before, self._part = self._part, part
        yield
        self._part = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.add(library_kernels(func, args, kwargs or {}, result))
        return result
