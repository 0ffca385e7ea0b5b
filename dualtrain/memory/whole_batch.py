"""What makes a part of a batch behave as it would within the whole: shared statistics and shared random draws."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dualtrain.backends.eager.norm_kernels import other_axes
from dualtrain.backends.protocol import ReplicaGroup
from dualtrain.models.joined_norm import joined_norm, of_each_replica

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_FILLS = (Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_)
_FACTORIES = (torch.rand, torch.randn)
_RESHAPES = (Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.unflatten, torch.reshape)
_LIKES = (torch.rand_like, torch.randn_like)


def normalises(func: Any, kwargs: dict[str, Any]) -> bool:
    """By the batch's statistics. `torch.nn.functional` hands a mode its options by name."""
    return func is joined_norm or (func is F.batch_norm and kwargs["training"])


def drawn_shape(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...] | None:
    """None unless this is a random draw that can be made for the whole batch and then cut."""
    if func in _DROPOUTS:
        return tuple(args[0].shape) if kwargs["training"] and 0 < kwargs["p"] < 1 else None
    if func in _FACTORIES and args:
        return tuple(args[0] if isinstance(args[0], Sequence) else args)
    if func in (*_FILLS, *_LIKES) and not any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values())):
        return tuple(args[0].shape)
    return None


def widened(part: Tensor, length: int) -> Tensor:
    """An empty tensor with a longer first axis, and the same order of axes in memory."""
    order = [0, *sorted(range(1, part.dim()), key=lambda axis: -part.stride()[axis])]
    return torch.empty_permuted((length, *part.shape[1:]), order, dtype=part.dtype, device=part.device)


class Gathered(BaseException):
    """Ends a part's pass at the first norm whose statistics are unknown. No model's `except Exception` catches it."""


@dataclass
class Norm:
    """One call of a BatchNorm layer."""

    eps: float
    group: ReplicaGroup | None
    parts: list[tuple[int, Tensor]] = field(default_factory=list)
    """Each part's count of values in a channel, with its mean and variance."""
    weight: Tensor | None = None
    correction: tuple[Tensor, Tensor] | None = None
    """What the statistics add to the input's gradient, as a weight and a bias for the normalised input."""

    def gather(self, x: Tensor) -> None:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, other_axes(x), correction=0)
        self.parts.append((x.numel() // x.shape[1], torch.stack([mean, variance])))

    def settle(self) -> None:
        self.count = sum(count for count, _ in self.parts)
        shares, parts = [count / self.count for count, _ in self.parts], [moments for _, moments in self.parts]
        self.mean, self.variance = _pooled(torch.stack(parts, 1), shares)
        if self.group is not None:
            own = torch.stack([self.mean, self.variance])
            self.mean, self.variance = _pooled(
                of_each_replica(own, self.group), [1 / self.group.size] * self.group.size
            )
            self.count *= self.group.size
        self.unbiased, self.parts = self.variance * (self.count / (self.count - 1)), []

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
    """From a row of means and a row of variances for each part."""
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
    """Active while a part runs. It knows norms and draws by their order, which is the same in every pass."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.norms: list[Norm] = []
        self.probed: Norm | None = None
        """This norm takes `probes` for its weight and bias, whose gradients are the sums that it needs."""
        self._count, self._draws = count, list[Tensor]()

    def begin(self, rows: range) -> "WholeBatch":
        """With all rows, BatchNorm is left to itself, and only the draws are repeated."""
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
        if func is joined_norm:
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
