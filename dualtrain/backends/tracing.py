"""One replica of any target, acted out on fake CPU tensors. Fake CUDA tensors would need a driver."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.protocol import Target

_WIDENED = {
    *(F.layer_norm, F.group_norm, F.softmax, F.log_softmax, F.softplus, torch.layer_norm, torch.softmax),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("softmax", "sum", "pow", "exp", "rsqrt", "norm")),
}


class TracingBackend(EagerBackend):
    """Collectives keep their shapes and exchange nothing."""

    def __init__(self, target: Target) -> None:
        super().__init__(torch.device("cpu"), target.traits, target.name, bool)
        self._target, self._distributed = target, False
        self.rank, self.replicas = 0, target.replicas

    def seed(self, value: int) -> None:
        """Fake tensors draw no numbers, and the real generator is not this backend's to touch."""

    def autocast(self) -> AbstractContextManager[Any]:
        return self._as_target(super().autocast())

    def rules(self) -> AbstractContextManager[Any]:
        """A context in which operators keep the tensors that they would on the target, and not on a CPU."""
        return self._as_target()

    def recompute(self, function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any:
        def as_target(*args: Any) -> Any:  # The backward pass restores autocast, but not the other rules.
            with self._as_target():
                return function(*args)

        return super().recompute(as_target, *args, keep_products=keep_products)

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        return function

    def group(self, size: int) -> Any:
        return _SilentGroup(size, torch.zeros(size, dtype=torch.bool))

    def target(self) -> Target:
        return self._target

    @contextmanager
    def _as_target(self, *others: AbstractContextManager[Any]) -> Iterator[None]:
        with ExitStack() as rules:
            for rule in others:
                rules.enter_context(rule)
            if not self._target.shares_host_memory:
                rules.enter_context(_AcceleratorRules(self.traits.wide_norms))
            if not self.traits.fused_attention:
                rules.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield


@dataclass
class _SilentGroup:
    size: int
    slot: Tensor

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor.clone()


class _AcceleratorRules(TorchFunctionMode):
    def __init__(self, wide_norms: bool) -> None:
        super().__init__()
        self._wide_norms = wide_norms

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if self._wide_norms and func in _WIDENED and isinstance(args[0], Tensor) and args[0].is_floating_point():
            args = (args[0].float(), *args[1:])
        elif func is F.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)  # It would push the CPU off its fused kernel, but not a GPU.
        elif func is F.dropout and kwargs.get("training") and kwargs["p"] > 0:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # Its mask is one byte a value.
        return func(*args, **kwargs)
