"""A whole pass as one CUDA graph. What differs from pass to pass is copied into tensors that stay in place."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dualtrain.backends.protocol import Backend
from dualtrain.loading.batch import Batch


class ReplayedPass:
    def __init__(self, run: Callable[[Batch, Tensor], Tensor], trained: list[nn.Parameter], backend: Backend) -> None:
        # Weakly, or the graph's memory would outlive its step until the next collection of garbage.
        self._run, self._trained, self._backend = weakref.WeakMethod(run), trained, backend
        self._gradients = [torch.zeros_like(parameter) for parameter in trained]
        self._scale = backend.constant([1.0])[0]
        self._captured: tuple[Batch, Callable[[], Tensor]] | None = None
        self._addresses: list[int] = []

    def __call__(self, batch: Batch, scale: float, seed: int) -> Tensor:
        """The result is overwritten by the next pass. The first call after `release` must begin a step."""
        if self._captured is None:
            own = batch.map(torch.clone)
            self._captured = own, self._backend.capture(partial(_call, self._run, own, self._scale))
            torch._foreach_zero_(self._gradients)
        own, replay = self._captured
        for target, source in zip(own.tensors(), batch.tensors(), strict=True):
            target.copy_(source)
        self._scale.fill_(scale)
        self._backend.seed(seed)
        return replay()

    def clear_gradients(self) -> None:
        torch._foreach_zero_(self._gradients)
        for parameter, gradient in zip(self._trained, self._gradients, strict=True):
            parameter.grad = gradient
        # An optimizer may move a weight, and the graph would go on reading the old one.
        before, self._addresses = self._addresses, [parameter.data_ptr() for parameter in self._trained]
        if before != self._addresses:
            self.release()

    def release(self) -> None:
        """Give up the graph's memory, which nothing else can use, until the next pass."""
        self._captured = None


def _call(method: Any, batch: Batch, scale: Tensor) -> Tensor:
    return method()(batch, scale)
