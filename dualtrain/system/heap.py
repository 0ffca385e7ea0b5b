"""Explicit garbage collection, and freed memory handed back."""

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


@contextmanager
def returnable_tables() -> Iterator[None]:
    """Meanwhile Arrow allocates from glibc. Its own allocator keeps four times an index's size after reading it."""
    before = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(before)


def release_memory() -> None:
    gc.collect()
    return_pages()


def return_pages() -> None:
    """Hand freed pages back to the system, which glibc otherwise keeps per thread."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def release_settled() -> None:
    """Within `settled_heap`, also collect those of set-up's objects that have become garbage."""
    gc.unfreeze()
    release_memory()
    gc.freeze()
