"""What a compiled block keeps and costs, estimated without compiling it, which would take minutes.

Inductor leaves convolutions, matrix products and attention to libraries, and fuses all that lies between them. So only
their operands and results exist in memory. `python -m benchmarks.traffic` sets this beside Inductor's real buffers.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from dualtrain.layers.checkpointing import PRODUCTS, recompute
from dualtrain.memory.tensors import tensors_in
from dualtrain.memory.trace.meter import Meter, total_bytes

_FORWARD_PASSES, _BACKWARD_PASSES = 3, 5
"""Over each product's result, by the norm and activation that follow it."""
_GRADIENTS_AT_ONCE = 2
"""Of the size of a block's largest tensor. Recomputing norms adds their two results."""


@dataclass
class SimulatedDevice:
    """The device that a trace acts out. As a `Recomputer`, it estimates what compiling does."""

    flops_per_byte: float = 100.0
    """The arithmetic that takes as long as moving one byte."""
    lazy: bool = False
    """Whether a graph compiler takes the whole pass, as on XLA."""
    rules: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A context in which operators keep the tensors that they would on that device."""
    meter: Meter = field(default_factory=lambda: Meter(1))
    """That of the trace which is running."""

    def recompute(self, function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any:
        def by_the_rules(*args: Any) -> Any:  # The backward pass restores autocast, but not the other rules.
            with self.rules():
                return function(*args)

        return recompute(by_the_rules, *args, keep_products=keep_products)

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        block = getattr(function, "__self__", None)
        if not isinstance(block, nn.Module):
            return function  # Input handling, which keeps nothing either way.

        def run(*args: Any, **kwargs: Any) -> Any:
            call = _Call(lambda: function(*args, **kwargs), self.meter, recompute_norms)
            inputs = [*tensors_in((args, kwargs)), *block.parameters()]
            outputs = iter(_Fused.apply(call, *inputs))
            return tree_unflatten([next(outputs) if leaf is Tensor else leaf for leaf in call.leaves], call.structure)

        return run


@dataclass
class _Call:
    work: Callable[[], Any]
    meter: Meter
    recomputes_norms: bool
    leaves: list[Any] = field(default_factory=list)
    structure: Any = None
    """These two describe the result."""


class _Products(TorchDispatchMode):
    def __init__(self, call: _Call) -> None:
        super().__init__()
        self._call, self.kept = call, list[Tensor]()
        self.work, self.operand_bytes, self.result_bytes, self.largest_bytes = 0.0, 0, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, name = self._call.meter.work, func.overloadpacket.__name__
        result = func(*args, **(kwargs or {}))
        if func in PRODUCTS or "attention" in name:
            self.work += self._call.meter.work - before
            self.operand_bytes += total_bytes(args)
            self.result_bytes += total_bytes(result)
            self.largest_bytes = max(self.largest_bytes, *map(total_bytes, tensors_in((args, result))))
            self.kept += tensors_in(result if self._call.recomputes_norms else (args, result))
        elif name in ("native_dropout", "max_pool2d_with_indices"):
            self.kept.append(result[1].new_empty(result[1].shape, dtype=torch.int8))
        elif name == "bernoulli_":
            self.kept.append(result)
        return result


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        before = call.meter.work
        with _Products(call) as products:
            leaves, call.structure = tree_flatten(call.work())
        call.leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        outputs = tensors_in(leaves)
        masks = [output.new_empty(output.shape, dtype=torch.bool) for output in outputs]  # Those of a last ReLU.
        # Without their version counters, since in place of a fused kernel the block has changed some in place.
        ctx.save_for_backward(*(tensor.data for tensor in (*inputs, *products.kept, *masks)))
        ctx.inputs, ctx.meter = len(inputs), call.meter
        between = products.result_bytes or total_bytes(outputs)
        call.meter.work = before + products.work + _FORWARD_PASSES * between
        ctx.work = 2 * products.work + _BACKWARD_PASSES * between + call.recomputes_norms * products.operand_bytes
        largest = max(products.largest_bytes, total_bytes(outputs))
        ctx.scratch_bytes = (_GRADIENTS_AT_ONCE + 2 * call.recomputes_norms) * largest
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved, before = ctx.saved_tensors, ctx.meter.work
        torch.empty(ctx.scratch_bytes, dtype=torch.uint8)
        wanted = zip(saved[: ctx.inputs], ctx.needs_input_grad[1:], strict=True)
        gradients = [torch.empty_like(tensor) if needed else None for tensor, needed in wanted]
        ctx.meter.work = before + ctx.work
        return None, *gradients
