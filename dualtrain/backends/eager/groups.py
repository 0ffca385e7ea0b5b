"""Ranks that share normalisation statistics."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Like torch's own process groups, these are one for the process. Each of NCCL's holds memory outside the plan.
_MEMBERS: dict[int, Any] = {}
_SILENT = threading.Event()


@dataclass
class RankGroup:
    size: int
    slot: Tensor

    @classmethod
    def join(cls, size: int, device: torch.device) -> "RankGroup":
        """A process by itself, as in a plan or a trial, fills every rank's place and exchanges nothing."""
        if not dist.is_initialized():
            return cls(size, torch.ones(size, dtype=torch.bool, device=device))
        if size < dist.get_world_size() and size not in _MEMBERS:
            _MEMBERS[size], _ = dist.new_subgroups(size)
        return cls(size, torch.arange(size, device=device) == dist.get_rank() % size)

    def sum(self, tensor: Tensor) -> Tensor:
        return (_opaque_sum if torch.compiler.is_compiling() else sum_over_ranks)(tensor, self.size)


def sum_over_ranks(tensor: Tensor, size: int) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if dist.is_initialized() and not _SILENT.is_set():
        dist.all_reduce(total, group=_MEMBERS.get(size))
    return total


@contextmanager
def silence() -> Iterator[None]:
    """Meanwhile each sum is this rank's own part."""
    _SILENT.set()
    try:
        yield
    finally:
        _SILENT.clear()


def forget_groups() -> None:
    _MEMBERS.clear()


_opaque_sum = torch.library.custom_op("dualtrain::sum_over_ranks", sum_over_ranks, mutates_args=())
"""To the compiler it is one operator, so a trial without ranks compiles the very code that the ranks run."""
_opaque_sum.register_fake(lambda tensor, size: tensor.new_empty(tensor.shape))
