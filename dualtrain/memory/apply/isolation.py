"""Running a part of a model on other tensors, without a trace of it in the model or in the calling thread."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import nn

from dualtrain.memory.apply.patching import in_order, unpatch_all
from dualtrain.memory.apply.recompute import layers_of
from dualtrain.memory.apply.snapshot import Snapshot

Result = TypeVar("Result")


@contextmanager
def isolated(modules: Sequence[nn.Module]) -> Iterator[list[nn.Module]]:
    """Gives all their layers, without any patch. Whatever is done to their attributes is undone afterwards."""
    layers = layers_of(modules)
    before = Snapshot(layers)
    try:
        for module in modules:
            unpatch_all(module)
        yield layers
    finally:
        before.restore()


def forward_of(modules: Sequence[nn.Module]) -> Callable[..., Any]:
    return modules[0].forward if len(modules) == 1 else partial(in_order, [module.forward for module in modules])


def apart(function: Callable[..., Result], *args: Any) -> Result | None:
    """Call it on a thread of its own, which has none of the caller's modes and hooks. None if it fails."""
    with quiet_fakes(), ThreadPoolExecutor(1) as pool:
        work = pool.submit(function, *args)
        return None if work.exception() else work.result()


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """torch logs a traceback for each operator that fails on fake tensors, before it raises the error too."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")

    def drop(_: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
