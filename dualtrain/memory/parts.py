"""Any block, a few images at a time, so that only its inputs and outputs ever exist whole.

Without BatchNorm that takes one more forward pass. With it, each layer's statistics are first gathered over all parts,
in a pass that ends at that layer. Going backward, each layer's two gradient sums are gathered, the last layer first.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from dualtrain.backends.eager.recompute import held
from dualtrain.memory.rerun import Ambience, Frame, statistics_held, tracking_norms
from dualtrain.memory.whole_batch import Gathered, Norm, WholeBatch, widened
from dualtrain.models.blocks import SkipPixels

Gradients = Sequence[Tensor | None]


class Passes:
    """One call of a block, from its forward pass until its backward pass."""

    mode_type = WholeBatch

    def __init__(self, function: Callable[..., Any], modules: Sequence[nn.Module], size: int, call: Frame) -> None:
        self._function, self._modules, self._size, self._call = function, modules, size, call

    def start(self, inputs: list[Tensor]) -> Any:
        count, size = len(inputs[0]), self._size
        self.parts = [range(start, min(start + size, count)) for start in range(0, count, size)]
        self._ambience, self.whole = Ambience.now(inputs[0].device.type), self.mode_type(count)
        self._tracking = tracking_norms(self._modules)
        everything = dict.fromkeys(parameter for module in self._modules for parameter in module.parameters())
        self.parameters = [parameter for parameter in everything if parameter.requires_grad]
        # The inputs are saved before the work, so that an enclosing recomputation can end there.
        learns = self.parameters or any(x.requires_grad for x in inputs)
        outputs = _InParts.apply(self, held(inputs) if learns else None, *inputs, *self.parameters)
        return self._results.filled(outputs)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        while not outputs:
            for index, rows in enumerate(self.parts):
                with suppress(Gathered):
                    # Only after the first part is it known that this pass is the last.
                    found = self._run(_cut(inputs, rows), rows, bool(outputs) and index == 1)
                    outputs = outputs or [widened(part, len(inputs[0])) for part in found]
                    for whole in outputs:
                        whole[rows.start : rows.stop] = found.pop(0)
            if not outputs:
                self.whole.norms[-1].settle()
        return tuple(outputs)

    def backward(self, inputs: Sequence[Tensor], gradients: Gradients, needed: Sequence[bool]) -> list[Tensor | None]:
        for norm in reversed(self.whole.norms):
            norm.correct(self._sums(norm, inputs, gradients))
        return self.last_pass(inputs, gradients, needed)

    def last_pass(self, inputs: Sequence[Tensor], gradients: Gradients, needed: Sequence[bool]) -> list[Tensor | None]:
        of_inputs = [torch.zeros_like(x) if wanted else None for x, wanted in zip(inputs, needed, strict=True)]
        totals: list[Tensor | None] = [None] * len(self.parameters)
        for rows in self.parts:
            parts = [x.requires_grad_(wanted) for x, wanted in zip(_cut(inputs, rows), needed, strict=True)]
            sources = [*(part for part in parts if part.requires_grad), *self.parameters]
            found = list(self._gradients(parts, rows, gradients, sources.copy))
            for whole in (each for each in of_inputs if each is not None):
                if (part := found.pop(0)) is not None:
                    whole[rows.start : rows.stop] = part
            _add(totals, found)
            found = part = None  # type: ignore[assignment]
        return [*of_inputs, *totals]

    def _sums(self, norm: Norm, inputs: Sequence[Tensor], gradients: Gradients) -> Tensor:
        self.whole.probed, sums = norm, norm.mean.new_zeros(2, len(norm.mean))
        for rows in self.parts:
            found = self._gradients(_cut(inputs, rows), rows, gradients, lambda: self.whole.probes)
            if found[0] is not None:
                sums += torch.stack(found)  # type: ignore[arg-type]
        self.whole.probed = None
        return sums

    def rules(self) -> AbstractContextManager[Any]:
        """For a trace to act out another device."""
        return nullcontext()

    def _gradients(
        self, parts: list[Tensor], rows: range, gradients: Gradients, sources: Callable[[], Sequence[Tensor]]
    ) -> Gradients:
        with torch.enable_grad():
            pairs = zip(self._run(parts, rows), gradients, strict=True)
            seeds = [
                _Seeded.apply(y, dy[rows.start : rows.stop]) for y, dy in pairs if y.requires_grad and dy is not None
            ]
        del pairs
        return torch.autograd.grad(seeds, sources(), allow_unused=True) if seeds else [None] * len(sources())

    def _run(self, parts: Sequence[Tensor], rows: range, counts: bool = False) -> list[Tensor]:
        (args, kwargs), outputs = self._call.filled(parts), list[Tensor]()
        held_norms = () if counts else self._tracking
        with statistics_held(held_norms), self._ambience.casting(), self.rules(), self.whole.begin(rows):
            self._results = Frame(self._function(*args, **kwargs), outputs)
        return outputs


def in_parts(
    passes: type[Passes],
    modules: Sequence[nn.Module],
    size: int,
    function: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`function` must treat samples one by one, but for BatchNorm, and use no parameters but those of `modules`."""
    inputs: list[Tensor] = []
    call = Frame((args, kwargs), inputs)
    lengths = {len(x) if x.dim() else 0 for x in inputs}
    if len(lengths) != 1 or lengths.pop() <= size or is_watched(modules):
        return function(*args, **kwargs)
    return passes(function, modules, size, call).start(inputs)


def is_watched(modules: Sequence[nn.Module]) -> bool:
    """A hook on a layer or a weight within would take each part for the batch."""
    layers = [layer for module in modules for layer in module.modules() if layer is not module]
    hooked = any(layer._forward_hooks or layer._backward_hooks for layer in layers) or not all(
        isinstance(hook, SkipPixels) for layer in layers for hook in layer._forward_pre_hooks.values()
    )
    return hooked or any(parameter._backward_hooks for module in modules for parameter in module.parameters())


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, holder: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.holder = passes, None if holder is None else holder.grad_fn
        return passes.forward(tensors[: len(tensors) - len(passes.parameters)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        inputs = ctx.holder.saved_tensors
        return None, None, *ctx.passes.backward(inputs, gradients, ctx.needs_input_grad[2 : 2 + len(inputs)])


class _Seeded(torch.autograd.Function):
    """Starts a backward pass from an output without keeping that output."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.gradient, None


def _cut(inputs: Sequence[Tensor], rows: range) -> list[Tensor]:
    return [x.detach()[rows.start : rows.stop] for x in inputs]


def _add(totals: list[Tensor | None], found: list[Tensor | None]) -> None:
    pairs = [(total, part) for total, part in zip(totals, found, strict=True) if total is not None and part is not None]
    if pairs:
        torch._foreach_add_([total for total, _ in pairs], [part for _, part in pairs])
    for index, part in enumerate(found):
        if totals[index] is None and part is not None:
            totals[index] = part.clone() if part._is_view() else part
