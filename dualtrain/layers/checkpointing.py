"""Recomputing one block of a model, where operators run as they are called."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from dualtrain.console import warn_of_change
from dualtrain.layers.winograd import OPERATOR

_aten = torch.ops.aten
PRODUCTS = {_aten.convolution.default, _aten.mm.default, _aten.addmm.default, _aten.bmm.default, OPERATOR}


def recompute(function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any:
    if keep_products and not hasattr(torch._C, "_SetExcludeDispatchKeyGuard"):
        warn_of_change("torch", "whole blocks are recomputed where their norms would do")
        keep_products = False
    if not keep_products:
        return checkpoint(function, *args, use_reentrant=False)
    keep, reuse = _Keep(), _Reuse()
    result = checkpoint(function, *args, use_reentrant=False, context_fn=lambda: (keep, reuse))
    outputs = {id(leaf.untyped_storage()) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)}
    # One that has been changed in place, or still may be, is computed again.
    reuse.usable = [x._version == version and id(x.untyped_storage()) not in outputs for x, version in keep.products]
    reuse.holder = held(list(compress((x for x, _ in keep.products), reuse.usable)))
    keep.products.clear()
    return result


class _Keep(TorchDispatchMode):
    """torch's selective checkpoint refuses a result that is changed in place, as timm's activations do."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[tuple[Tensor, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in PRODUCTS:
            # Only with this key enabled does the alias share the result's version counter.
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                alias = result.detach()
            self.products.append((alias, alias._version))
        return result


class _Reuse(TorchDispatchMode):
    usable: list[bool]
    holder: Any

    def __enter__(self) -> Any:
        saved = iter(() if self.holder is None else self.holder.grad_fn.saved_tensors)
        self._products, self.holder = deque(next(saved, None) if usable else None for usable in self.usable), None
        return super().__enter__()

    def __exit__(self, *error: Any) -> Any:
        self._products.clear()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and (result := self._products.popleft()) is not None:
            return result.detach()
        return func(*args, **(kwargs or {}))


def held(inputs: Sequence[Tensor], attached: bool = False) -> Tensor:
    """An empty tensor whose `grad_fn` has saved the inputs. So an enclosing recomputation can drop them."""
    return _Held.apply(torch.empty(0, requires_grad=True), *(x if attached else x.detach() for x in inputs))


class _Held(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        return (None,) * len(ctx.needs_input_grad)
