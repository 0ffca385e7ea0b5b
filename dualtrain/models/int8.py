"""`train.int8_activations`: what the backward pass needs is kept in 8 bits. Gradients become approximate."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MIN_VALUES_PER_SCALE = 32


class _Packed(NamedTuple):
    values: Tensor
    scales: Tensor


def int8_activations() -> AbstractContextManager[Any]:
    """Surrounds one forward pass."""
    packed: dict[int, tuple[weakref.ref[Tensor], int, _Packed]] = {}

    def pack(tensor: Tensor) -> Tensor | _Packed:
        if not _is_activation(tensor):
            return tensor.detach()
        # Neighbouring layers often save the same tensor.
        known = packed.get(id(tensor))
        if known is None or known[0]() is not tensor or known[1] != tensor._version:
            known = packed[id(tensor)] = (weakref.ref(tensor), tensor._version, _quantise(tensor.detach()))
        return known[2]

    class Hooks(torch.autograd.graph.saved_tensors_hooks):
        def __exit__(self, *details: object) -> None:
            packed.clear()  # Or nothing would be freed before the backward pass ends.
            super().__exit__(*details)

    return Hooks(pack, lambda saved: saved.values * saved.scales if isinstance(saved, _Packed) else saved)


def finds_activations(forward: Callable[[], object]) -> bool:
    """Whether this pass saves any that is large enough to be packed."""
    found: list[bool] = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: found.append(_is_activation(tensor)), lambda saved: saved
    ):
        forward()
    return any(found)


def _is_activation(tensor: Tensor) -> bool:
    if tensor.grad_fn is None or tensor.dim() < 3 or tensor.shape[2:].numel() < _MIN_VALUES_PER_SCALE:
        return False
    is_cast_weight = all(hasattr(parent, "variable") for parent, _ in tensor.grad_fn.next_functions)
    return tensor.is_floating_point() and not is_cast_weight


def _quantise(tensor: Tensor) -> _Packed:
    """One scale per sample and channel, so that the micro-batch has no effect on it."""
    largest = torch.linalg.vector_norm(tensor, float("inf"), list(range(2, tensor.dim())), keepdim=True)
    scales = (largest / 127).clamp(min=torch.finfo(tensor.dtype).tiny)
    # Nothing rounds to zero, or ReLU's backward pass would take a small output for a dead one.
    steps = (tensor / scales).abs_().round_().clamp_(1, 127).to(torch.int8)
    return _Packed(steps.mul_(tensor.sign().to(torch.int8)), scales)
