"""Batch chunking: running a block on a few samples at a time, so that only its inputs and outputs ever exist whole.

`WholeBatch` makes a chunk behave as it would within the batch, with the batch's statistics and random draws.

Without BatchNorm that takes one more forward pass. With it, each layer's statistics are first gathered over all chunks,
in a pass that ends at that layer. Going backward, each layer's two gradient sums are gathered, the last layer first.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dualtrain.layers.blocks import SkipPixels
from dualtrain.layers.checkpointing import held
from dualtrain.layers.norm_kernels import other_axes
from dualtrain.layers.sync_batchnorm import ReplicaGroup, of_each_replica, sync_batch_norm
from dualtrain.memory.apply.recompute import AutocastState, CheckSchedule, ForwardState, TreeTemplate, layers_of

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_FILLS = (Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_)
_FACTORIES = (torch.rand, torch.randn)
_RESHAPES = (Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.unflatten, torch.reshape)
_LIKES = (torch.rand_like, torch.randn_like)


def normalises(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call normalises by the batch's statistics. `torch.nn.functional` hands a mode its options by name."""
    return func is sync_batch_norm or (func is F.batch_norm and kwargs["training"])


def drawn_shape(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...] | None:
    """The shape of a random draw that can be made for the whole batch and then cut. None for any other call."""
    if func in _DROPOUTS:
        return tuple(args[0].shape) if kwargs["training"] and 0 < kwargs["p"] < 1 else None
    if func in _FACTORIES and args:
        return tuple(args[0] if isinstance(args[0], Sequence) else args)
    if func in (*_FILLS, *_LIKES) and not any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values())):
        return tuple(args[0].shape)
    return None


def widened(chunk: Tensor, length: int) -> Tensor:
    """An empty tensor with a longer first axis, and the same order of axes in memory."""
    order = [0, *sorted(range(1, chunk.dim()), key=lambda axis: -chunk.stride()[axis])]
    return torch.empty_permuted((length, *chunk.shape[1:]), order, dtype=chunk.dtype, device=chunk.device)


class Gathered(BaseException):
    """Ends a chunk's pass at the first norm whose statistics are unknown. No model's `except Exception` catches it."""


@dataclass
class Norm:
    """One call of a BatchNorm layer."""

    eps: float
    group: ReplicaGroup | None
    chunks: list[tuple[int, Tensor]] = field(default_factory=list)
    """Each chunk's count of values in a channel, with its mean and variance."""
    weight: Tensor | None = None
    correction: tuple[Tensor, Tensor] | None = None
    """What the statistics add to the input's gradient, as a weight and a bias for the normalised input."""

    def gather(self, x: Tensor) -> None:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, other_axes(x), correction=0)
        self.chunks.append((x.numel() // x.shape[1], torch.stack([mean, variance])))

    def settle(self) -> None:
        self.count = sum(count for count, _ in self.chunks)
        shares, chunks = [count / self.count for count, _ in self.chunks], [moments for _, moments in self.chunks]
        self.mean, self.variance = _pooled(torch.stack(chunks, 1), shares)
        if self.group is not None:
            own = torch.stack([self.mean, self.variance])
            self.mean, self.variance = _pooled(
                of_each_replica(own, self.group), [1 / self.group.size] * self.group.size
            )
            self.count *= self.group.size
        self.unbiased, self.chunks = self.variance * (self.count / (self.count - 1)), []

    def correct(self, sums: Tensor) -> None:
        """`sums` are the whole batch's gradients of the layer's weight and bias."""
        sums = sums if self.group is None else self.group.sum(sums)
        scale = (self.variance + self.eps).rsqrt() / -self.count
        weight, bias = (sums * (scale if self.weight is None else scale * self.weight)).unbind()
        self.correction = weight, bias

    def applied(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        weight, bias = (each if each is None else each.to(self.mean.dtype) for each in (weight, bias))
        return F.batch_norm(x, self.mean, self.variance, weight, bias, training=False, eps=self.eps)


def _pooled(moments: Any, shares: list[float]) -> tuple[Tensor, Tensor]:
    """From a row of means and a row of variances for each chunk."""
    means, variances = moments

    def average(rows: Tensor) -> Tensor:
        return rows.mean(0) if len(set(shares)) == 1 else rows[:-1].sum(0) * shares[0] + rows[-1] * shares[-1]

    mean = average(means)
    return mean, average(variances + (means - mean).square())


class _Corrected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x)
        return _tidy(x.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if ctx.norm.correction is None:
            return gradient, None
        return ctx.norm.applied(*ctx.saved_tensors, *ctx.norm.correction).add_(gradient), None


def _tidy(x: Tensor) -> Tensor:
    """A first axis of length 1 may have any stride. With a small one, the CPU's BatchNorm takes channels last for
    channels first, and gives wrong gradients."""
    if len(x) > 1:
        return x
    return x.as_strided(x.shape, (max(map(operator.mul, x.shape[1:], x.stride()[1:])), *x.stride()[1:]))


def _laid_out_as_in_a_batch(x: Tensor) -> Tensor:
    """One image whose tokens are reshaped to a grid would no longer count as channels last, as its batch does.

    The next layers would then give channels first, and dropout would draw its mask in another order.
    """
    if x.dim() < 4 or len(x) != 1 or x.stride(0) >= x.numel() or x.is_contiguous():
        return x
    order = sorted(range(1, x.dim()), key=lambda axis: -x.stride()[axis])
    return x.squeeze(0).permute([axis - 1 for axis in order]).unsqueeze(0).movedim(list(range(1, x.dim())), order)


class WholeBatch(TorchFunctionMode):
    """Active while a chunk runs. It knows norms and draws by their order, which is the same in every pass."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.norms: list[Norm] = []
        self.probed: Norm | None = None
        """This norm takes `probes` for its weight and bias, whose gradients are the sums that it needs."""
        self._count, self._draws = count, list[Tensor]()

    def begin(self, rows: range) -> "WholeBatch":
        """Start on a chunk's rows. With all rows, BatchNorm is left to itself, and only the draws are repeated."""
        self._rows, self._norms_seen, self._draws_seen, self.functions = rows, 0, 0, list[Any]()
        return self

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.functions.append(func)
        if normalises(func, kwargs) and len(self._rows) < self._count:
            return self._normalised(func, *args, **kwargs)
        if (shape := drawn_shape(func, args, kwargs)) is not None:
            return self._drawn(func, shape, args, kwargs)
        result = func(*args, **kwargs)
        return _laid_out_as_in_a_batch(result) if func in _RESHAPES else result

    def meet_unknown(self, norm: Norm, x: Tensor) -> None:
        norm.gather(x)
        raise Gathered

    def _normalised(self, func: Any, x: Tensor, *running: Tensor | None, **options: Any) -> Any:
        if self._norms_seen == len(self.norms):
            self.norms.append(Norm(options["eps"], options.get("group")))
        norm, weight, bias = self.norms[self._norms_seen], options["weight"], options["bias"]
        self._norms_seen += 1
        if not hasattr(norm, "mean"):
            self.meet_unknown(norm, x)
        norm.weight = weight if weight is None else weight.detach()
        if norm is self.probed:
            weight = torch.ones_like(norm.mean) if weight is None else weight.detach()
            bias = torch.zeros_like(norm.mean) if bias is None else bias.detach()
            self.probes = weight, bias = [each.to(norm.mean.dtype).requires_grad_() for each in (weight, bias)]
        output = norm.applied(_Corrected.apply(x, norm), weight, bias)
        if output.requires_grad:
            output.register_hook(_tidy)
        if func is sync_batch_norm:
            return output, norm.mean, norm.unbiased
        for buffer, value in zip(running, (norm.mean, norm.unbiased), strict=True):
            if buffer is not None and options["momentum"]:
                buffer.data.lerp_(
                    value.to(buffer.dtype), options["momentum"]
                )  # Unseen by autograd, as the kernel's is.
        return output

    def _drawn(self, func: Callable[..., Tensor], shape: tuple[int, ...], args: Sequence[Any], kwargs: Any) -> Tensor:
        each = shape[0] // len(self._rows)
        if self._draws_seen == len(self._draws):
            self._draws.append(_draw(func, (each * self._count, *shape[1:]), args, kwargs))
        own = self._draws[self._draws_seen][each * self._rows.start : each * self._rows.stop]
        self._draws_seen += 1
        if func in _DROPOUTS:
            noise = own.to(args[0].dtype).div_(1 - kwargs["p"])
            return args[0].mul_(noise) if kwargs["inplace"] else args[0] * noise
        return args[0].copy_(own) if func in _FILLS else own.clone()


def _draw(func: Callable[..., Tensor], shape: tuple[int, ...], args: Sequence[Any], kwargs: Any) -> Tensor:
    """The call that the plain model makes, so it takes the same numbers from the generator."""
    if func in _FACTORIES:
        return func(shape, **kwargs)
    like = args[0]
    if func in _DROPOUTS[1:]:  # These draw once for each channel.
        like = like[(slice(None), slice(None), *[slice(1)] * (like.dim() - 2))]
    whole = widened(like, shape[0])
    return func(whole.fill_(1), **kwargs) != 0 if func in _DROPOUTS else func(whole, *args[1:], **kwargs)


Gradients = Sequence[Tensor | None]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Passes:
    """One call of a block, from its forward pass until its backward pass."""

    mode_type = WholeBatch

    def __init__(
        self,
        function: Callable[..., Any],
        modules: Sequence[nn.Module],
        size: int,
        call: TreeTemplate,
        checks: CheckSchedule,
    ) -> None:
        """`function` must treat samples one by one, but for BatchNorm, and use no parameters but those of `modules`."""
        self._function, self._modules, self._size, self._call, self._checks = function, modules, size, call, checks
        self.functions = 0
        """A hash of the functions that a chunk's forward pass called."""

    def start(self, inputs: list[Tensor]) -> Any:
        count, size = len(inputs[0]), self._size
        self.chunks = [range(start, min(start + size, count)) for start in range(0, count, size)]
        self._autocast_state, self.whole = AutocastState.now(inputs[0].device.type), self.mode_type(count)
        self.state = ForwardState(self._modules, self._checks.checked)
        self._samples = self._checks.samples(inputs, self.state.name)
        everything = dict.fromkeys(parameter for module in self._modules for parameter in module.parameters())
        self.parameters = [parameter for parameter in everything if parameter.requires_grad]
        # The inputs are saved before the work, so that an enclosing recomputation can end there.
        learns = self.parameters or any(x.requires_grad for x in inputs)
        outputs = _InChunks.apply(self, held(inputs, attached=True) if learns else None, *inputs, *self.parameters)
        return self._results.filled(outputs)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        while not outputs:
            for index, rows in enumerate(self.chunks):
                with suppress(Gathered):
                    # Only after the first chunk is it known that this pass is the last.
                    found = self._run(_cut(inputs, rows), rows, bool(outputs) and index == 1)
                    outputs = outputs or [widened(chunk, len(inputs[0])) for chunk in found]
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
        """Run the backward pass for gradients of gradients, whose graph holds the whole batch in any case."""
        # As views, so that an input which another was computed from gets only its own share.
        inputs, outputs = [x.view_as(x) for x in inputs], list[Tensor]()
        args, kwargs = self._call.filled(inputs)
        with self.state.buffers_restored(), self._autocast_state.casting(), self.whole.begin(range(len(inputs[0]))):
            TreeTemplate(self._function(*args, **kwargs), outputs)
            for rows in self.chunks:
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
        for rows in self.chunks:
            chunks = [x.requires_grad_(wanted) for x, wanted in zip(_cut(inputs, rows), needed, strict=True)]
            sources = [*(chunk for chunk in chunks if chunk.requires_grad), *self.parameters]
            found = list(self._gradients(chunks, rows, gradients, sources.copy))
            for place in compress(range(len(inputs)), needed):
                if (chunk := found.pop(0)) is None:
                    of_inputs[place] = None  # As in the plain model: zeros would let weight decay act on unused layers.
                elif (whole := of_inputs[place]) is not None:
                    whole[rows.start : rows.stop] = chunk
            _add(totals, found)
            found = chunk = None  # type: ignore[assignment]
        return [*of_inputs, *totals]

    def _sums(self, norm: Norm, inputs: Sequence[Tensor], gradients: Gradients) -> Tensor:
        self.whole.probed, sums = norm, norm.mean.new_zeros(2, len(norm.mean))
        for rows in self.chunks:
            found = self._gradients(_cut(inputs, rows), rows, gradients, lambda: self.whole.probes)
            if found[0] is not None:
                sums += torch.stack(found)  # type: ignore[arg-type]
        self.whole.probed = None
        return sums

    def rules(self) -> AbstractContextManager[Any]:
        """A context round each pass, in which a trace can act out another device."""
        return nullcontext()

    def _gradients(
        self, chunks: list[Tensor], rows: range, gradients: Gradients, sources: Callable[[], Sequence[Tensor]]
    ) -> Gradients:
        with torch.enable_grad():
            pairs = zip(self._run(chunks, rows), gradients, strict=True)
            seeds = [
                _Seeded.apply(y, dy[rows.start : rows.stop]) for y, dy in pairs if y.requires_grad and dy is not None
            ]
        del pairs
        return torch.autograd.grad(seeds, sources(), allow_unused=True) if seeds else [None] * len(sources())

    def _run(self, chunks: Sequence[Tensor], rows: range, counts: bool = False) -> list[Tensor]:
        (args, kwargs), outputs = self._call.filled(chunks), list[Tensor]()
        # The one run that `counts` leaves its changes in the buffers.
        with nullcontext() if counts else self.state.buffers_restored(), self._autocast_state.casting(), self.rules():
            with self.whole.begin(rows):
                self._results = TreeTemplate(self._function(*args, **kwargs), outputs)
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
    """A hook on a layer or a weight within would take each chunk for the batch."""
    layers = layers_of(modules)
    inner = [layer for layer in layers if layer not in modules]
    if inner and any(getattr(nn.modules.module, f"_global{name}", None) for name in _HOOKS):
        return True
    hooks = (hook for layer in inner for name in _HOOKS for hook in getattr(layer, name).values())
    weights = (weight for layer in layers for weight in layer._parameters.values() if weight is not None)
    return not all(isinstance(hook, SkipPixels) for hook in hooks) or any(each._backward_hooks for each in weights)


class _InChunks(torch.autograd.Function):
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
    pairs = [
        (total, chunk) for total, chunk in zip(totals, found, strict=True) if total is not None and chunk is not None
    ]
    if pairs:
        torch._foreach_add_([total for total, _ in pairs], [chunk for _, chunk in pairs])
    for index, chunk in enumerate(found):
        if totals[index] is None and chunk is not None:
            totals[index] = chunk.clone() if chunk._is_view() else chunk
