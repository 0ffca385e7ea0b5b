"""What training on the CPU asks of the process and of the model."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import nn

from dualtrain.layers.winograd import suits_this_cpu, use_winograd
from dualtrain.recipe.schema import Precision

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for mallopt.
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}
"""Where glibc's own adjustment, which any mallopt call ends, would have arrived."""


def adapt_to_cpu(model: nn.Module, precision: Precision) -> None:
    if precision == "fp32" and suits_this_cpu():
        use_winograd(model)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Otherwise each large tensor is mapped anew, and a step pays a page fault for every 4 KB that it writes."""
    _set(_KEEPING)
    try:
        yield
    finally:
        _set(_USUAL)


def _set(options: dict[int, int]) -> None:
    with suppress(AttributeError):
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
