"""Explicit garbage collection. docs/resuming.md has the measurement behind each measure."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa


@contextmanager
def settled_heap() -> Iterator[None]:
    """Keep set-up's objects out of later collections, each of which would stall one replica and so all."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_memory() -> None:
    """Collect garbage and hand freed pages back to the system, which glibc otherwise keeps per thread."""
    gc.collect()
    pa.default_memory_pool().release_unused()  # Reading the index leaves as much again in Arrow's own allocator.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def release_settled() -> None:
    """Within `settled_heap`, also collect those of set-up's objects that have become garbage."""
    gc.unfreeze()
    release_memory()
    gc.freeze()
