"""Any block, a few images at a time, so that only its inputs and outputs ever exist whole.

Without BatchNorm that takes one more forward pass. With it, each layer's statistics are first gathered over all parts,
in a pass that ends at that layer. Going backward, each layer's two gradient sums are gathered, the last layer first.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from dualtrain.backends.eager.recompute import held
from dualtrain.memory.forward_state import ForwardState, layers_of
from dualtrain.memory.recompute_check import CheckSchedule
from dualtrain.memory.rerun import Ambience, Frame
from dualtrain.memory.whole_batch import Gathered, Norm, WholeBatch, widened
from dualtrain.models.blocks import SkipPixels

Gradients = Sequence[Tensor | None]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Passes:
    """One call of a block, from its forward pass until its backward pass."""

    mode_type = WholeBatch

    def __init__(
        self, function: Callable[..., Any], modules: Sequence[nn.Module], size: int, call: Frame, checks: CheckSchedule
    ) -> None:
        """`function` must treat samples one by one, but for BatchNorm, and use no parameters but those of `modules`."""
        self._function, self._modules, self._size, self._call, self._checks = function, modules, size, call, checks
        self.functions = 0
        """A hash of the functions that a chunk's forward pass called."""

    def start(self, inputs: list[Tensor]) -> Any:
        count, size = len(inputs[0]), self._size
        self.parts = [range(start, min(start + size, count)) for start in range(0, count, size)]
        self._ambience, self.whole = Ambience.now(inputs[0].device.type), self.mode_type(count)
        self.state = ForwardState(self._modules, self._checks.checked)
        self._samples = self._checks.samples(inputs, self.state.name)
        everything = dict.fromkeys(parameter for module in self._modules for parameter in module.parameters())
        self.parameters = [parameter for parameter in everything if parameter.requires_grad]
        # The inputs are saved before the work, so that an enclosing recomputation can end there.
        learns = self.parameters or any(x.requires_grad for x in inputs)
        outputs = _InParts.apply(self, held(inputs, attached=True) if learns else None, *inputs, *self.parameters)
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
        self.functions = hash(tuple(self.whole.functions))
        return tuple(outputs)

    def backward(self, inputs: Sequence[Tensor], gradients: Gradients, needed: Sequence[bool]) -> list[Tensor | None]:
        for norm in reversed(self.whole.norms):
            norm.correct(self._sums(norm, inputs, gradients))
        return self.last_pass(inputs, gradients, needed)

    def backward_with_graph(self, inputs: Sequence[Tensor], gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        """For gradients of gradients, as a gradient penalty takes. Their graph holds the whole batch in any case."""
        # As views, so that an input which another was computed from gets only its own share.
        inputs, outputs = [x.view_as(x) for x in inputs], list[Tensor]()
        args, kwargs = self._call.filled(inputs)
        with self.state.buffers_restored(), self._ambience.casting(), self.whole.begin(range(len(inputs[0]))):
            Frame(self._function(*args, **kwargs), outputs)
            for rows in self.parts:
                self._check(rows, [y[rows.start : rows.stop] for y in outputs], first=False)
        pairs = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if y.requires_grad and dy is not None]
        sources = [*compress(inputs, needed), *self.parameters]
        found = iter(
            torch.autograd.grad(
                [y for y, _ in pairs], sources, [dy for _, dy in pairs], create_graph=True, allow_unused=True
            )
            if pairs
            else [None] * len(sources)
        )
        return [*(next(found) if wanted else None for wanted in needed), *found]

    def last_pass(self, inputs: Sequence[Tensor], gradients: Gradients, needed: Sequence[bool]) -> list[Tensor | None]:
        of_inputs = [torch.zeros_like(x) if wanted else None for x, wanted in zip(inputs, needed, strict=True)]
        totals: list[Tensor | None] = [None] * len(self.parameters)
        for rows in self.parts:
            parts = [x.requires_grad_(wanted) for x, wanted in zip(_cut(inputs, rows), needed, strict=True)]
            sources = [*(part for part in parts if part.requires_grad), *self.parameters]
            found = list(self._gradients(parts, rows, gradients, sources.copy))
            for place in compress(range(len(inputs)), needed):
                if (part := found.pop(0)) is None:
                    of_inputs[place] = None  # As in the plain model: zeros would let weight decay act on unused layers.
                elif (whole := of_inputs[place]) is not None:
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
        # The one run that `counts` leaves its changes in the buffers.
        with nullcontext() if counts else self.state.buffers_restored(), self._ambience.casting(), self.rules():
            with self.whole.begin(rows):
                self._results = Frame(self._function(*args, **kwargs), outputs)
            self._check(rows, outputs, first=not self.functions)
        return outputs

    def _check(self, rows: range, outputs: list[Tensor], first: bool) -> None:
        if self._samples:
            for place, output in enumerate(outputs):
                (self._samples.keep if first else self._samples.compare)((rows, place), output)


def can_cut(modules: Sequence[nn.Module], inputs: Sequence[Tensor], size: int) -> bool:
    """Whether all the inputs have the same number of samples, which is more than `size`, and no hook looks on."""
    lengths = {len(x) if x.dim() else 0 for x in inputs}
    return len(lengths) == 1 and lengths.pop() > size and not is_watched(modules)


def is_watched(modules: Sequence[nn.Module]) -> bool:
    """A hook on a layer or a weight within would take each part for the batch."""
    layers = layers_of(modules)
    inner = [layer for layer in layers if layer not in modules]
    if inner and any(getattr(nn.modules.module, f"_global{name}", None) for name in _HOOKS):
        return True
    hooks = (hook for layer in inner for name in _HOOKS for hook in getattr(layer, name).values())
    weights = (weight for layer in layers for weight in layer._parameters.values() if weight is not None)
    return not all(isinstance(hook, SkipPixels) for hook in hooks) or any(each._backward_hooks for each in weights)


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, holder: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.holder = passes, None if holder is None else holder.grad_fn
        return passes.forward(tensors[: len(tensors) - len(passes.parameters)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        inputs, passes = ctx.holder.saved_tensors, ctx.passes
        passes.state.require_same_weights()
        backward = passes.backward_with_graph if torch.is_grad_enabled() else passes.backward
        with passes.state.attributes_restored():
            return None, None, *backward(inputs, gradients, ctx.needs_input_grad[2 : 2 + len(inputs)])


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
