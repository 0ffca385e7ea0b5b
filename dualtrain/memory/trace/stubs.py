"""Stubs, which take a traced segment's place in a pass: the same bytes and work, with none of its operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dualtrain.layers.checkpointing import held
from dualtrain.memory.tensors import Shape
from dualtrain.memory.trace.meter import Meter
from dualtrain.memory.trace.segments import SegmentCost


@dataclass(frozen=True)
class Stub:
    cost: SegmentCost
    meter: Meter
    in_batch_chunks: bool
    fake: bool
    """Otherwise the code between the segments reads the values."""
    around_backward: Callable[[bool], None]
    """Told True as its backward pass starts, and False as that ends."""

    def __call__(self, inputs: list[Tensor]) -> Any:
        if not self.cost.learns:
            return self.cost.results.filled(self.outputs()[0])
        anchor = held(inputs) if self.in_batch_chunks else torch.empty(0, requires_grad=True)
        return self.cost.results.filled(_Acted.apply(self, anchor, *inputs))

    def outputs(self) -> tuple[list[Tensor], Tensor]:
        """Make the segment's outputs, and a tensor of as many bytes as the segment keeps."""
        meter, cost = self.meter, self.cost
        peak, work = max(meter.peak, meter.current + cost.forward_peak), meter.work + cost.forward_work
        made = [self.made(shape) for shape in cost.results.shapes]
        ballast = torch.empty(cost.kept_bytes, dtype=torch.uint8, device="meta")
        meter.peak, meter.work = peak, work
        return made, ballast

    def made(self, shape: Shape) -> Tensor:
        if self.fake:
            return shape.empty()
        return shape.empty().normal_(std=0.01) if shape.dtype.is_floating_point else shape.empty().zero_()


class _Acted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, act: Stub, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, ballast = act.outputs()
        ctx.act, ctx.shapes = act, [Shape.of(x) for x in inputs]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, s in zip(outputs, act.cost.results.shapes, strict=True) if not s.requires_grad)
        )
        if act.in_batch_chunks:
            ctx.holder, ctx.ballast = anchor.grad_fn, ballast
        else:
            kept = (x for x, holds in zip((*inputs, *outputs), act.cost.holds, strict=True) if holds)
            ctx.save_for_backward(ballast, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> Any:
        act = ctx.act
        meter, cost, _saved = act.meter, act.cost, (ctx.holder if act.in_batch_chunks else ctx).saved_tensors
        act.around_backward(True)
        peak = meter.current + max(0, cost.backward_peak - cost.backward_start)
        work = meter.work + cost.work - cost.forward_work
        gradients = [act.made(shape) if shape.requires_grad else None for shape in ctx.shapes]
        meter.current += cost.gradient_bytes
        meter.peak, meter.work, ctx.ballast = peak, work, None
        act.around_backward(False)
        return None, None, *gradients
