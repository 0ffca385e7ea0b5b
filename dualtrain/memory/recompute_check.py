"""Checking on real numbers that a recomputation gives what its forward pass gave.

`ForwardState` restores what modules hold. A block may also read a global variable, or a weight that was changed through
`.data`. So a few values of each activation are kept from the forward pass, and compared.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from dualtrain.console import warn_of_change
from dualtrain.errors import UserError
from dualtrain.memory.forward_state import has_values

_VALUES_AN_AXIS = 3
_CHECKED_ON_A_GPU = 2
"""Comparing makes the host wait for the device. So only this many passes are checked there."""


class CheckSchedule:
    """Which calls of one block are checked: on a CPU all, and elsewhere those before its second backward pass ends."""

    def __init__(self, checked: bool) -> None:
        self.checked, self.recomputations = checked, 0

    def samples(self, inputs: list[Tensor], name: str) -> "Samples | None":
        """For a call that is about to start, if it is to be checked."""
        if not (self.checked and inputs and has_values(inputs[0])):
            return None
        if inputs[0].is_cpu:
            return Samples(self, name)
        capturing = inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
        return Samples(self, name) if self.recomputations < _CHECKED_ON_A_GPU and not capturing else None


class Samples:
    """A few values of each of some tensors of one forward pass."""

    def __init__(self, schedule: CheckSchedule, name: str) -> None:
        self._schedule, self._name, self._kept = schedule, name, dict[Any, Tensor]()
        self._is_counted = False

    def keep(self, key: Any, tensor: Tensor) -> None:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if type(tensor) is Tensor and tensor.is_floating_point() and is_dense and tensor.numel():
            self._kept[key] = _sample(tensor).clone()

    def compare(self, key: Any, tensor: Tensor) -> None:
        self._schedule.recomputations += not self._is_counted
        self._is_counted = True
        if key in self._kept and not _agree(_sample(tensor), self._kept[key]):
            raise UserError(
                f"Recomputing {self._name} gives other values than its forward pass did, so its gradients would be "
                "wrong. Something that it reads changed before the backward pass: a global variable, a weight through "
                ".data, or a large buffer. Change that only after backward(), or keep it in an attribute of the block."
            )

    @contextmanager
    def of_saved_tensors(self, recomputing: bool) -> Iterator[None]:
        """Keep, or compare, what autograd saves. Enter it within torch's checkpoint, whose hooks it calls."""
        if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
            warn_of_change("torch", "recomputed activations are not compared with those of the forward pass")
            yield
            return
        (pack, unpack), count = torch._C._autograd._top_saved_tensors_default_hooks(False), 0

        def sampled(tensor: Tensor) -> Any:
            nonlocal count
            count += 1
            # Weights and buffers show in the activations. A GPU's kernels save scratch space that is partly unwritten.
            if tensor.requires_grad or (tensor.is_cpu and tensor.dim() > 1):
                (self.compare if recomputing else self.keep)(count, tensor)
            return pack(tensor)

        with torch.autograd.graph.saved_tensors_hooks(sampled, unpack):
            yield


def _sample(tensor: Tensor) -> Tensor:
    """A view of a few places along each axis, away from the borders, where padding may leave zeros."""
    size, stride, offset = _grid(tensor.shape, tensor.stride())
    return tensor.detach().as_strided(size, stride, tensor.storage_offset() + offset)


@lru_cache(4096)
def _grid(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[list[int], list[int], int]:
    places = [range(step // 2, length, step) for length in shape for step in [-(-length // _VALUES_AN_AXIS) or 1]]
    pairs = list(zip(places, strides, strict=True))
    offset = sum(along.start * stride for along, stride in pairs)
    return list(map(len, places)), [along.step * stride for along, stride in pairs], offset


def _agree(found: Tensor, kept: Tensor) -> bool:
    if found.shape != kept.shape or found.dtype != kept.dtype:
        return False
    if torch.equal(found, kept):
        return True
    # Another kernel may have run, as one does where no gradient is needed.
    device = kept.device.type
    narrowest = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else kept.dtype
    tolerance = max(torch.finfo(narrowest).eps, torch.finfo(kept.dtype).eps) ** 0.5
    largest = float(kept.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, kept, rtol=0, atol=tolerance * largest, equal_nan=True)
