"""`train.ema`: a moving average of the weights and running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dualtrain.backends.protocol import Backend


class Average:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        state = model.state_dict(keep_vars=True)
        once = {id(tensor): name for name, tensor in state.items() if tensor.is_floating_point()}
        self._live = [state[name] for name in once.values()]
        self.tensors: dict[str, Tensor] = {name: state[name].detach().clone() for name in once.values()}

    @torch.no_grad()
    def update(self, step: int, backend: Backend) -> None:
        """The decay rises to its value, so that a short run is not mostly its initial weights."""
        share = 1 - min(self._decay, (1 + step) / (10 + step))
        if not backend.traits.lazy:
            torch._foreach_lerp_(list(self.tensors.values()), self._live, share)
            return
        as_data = backend.constant([share])[0]
        for average, live in zip(self.tensors.values(), self._live, strict=True):
            average.add_((live - average) * as_data)

    @contextmanager
    def applied(self, backend: Backend) -> Iterator[None]:
        """The model holds the average meanwhile."""
        self._swap(backend)
        yield
        self._swap(backend)

    @torch.no_grad()
    def _swap(self, backend: Backend) -> None:
        for average, live in zip(self.tensors.values(), self._live, strict=True):
            held = live.clone()
            live.copy_(average)
            average.copy_(held)
        del held
        backend.end_step()
