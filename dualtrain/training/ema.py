"""`train.ema`: an exponential moving average (EMA) of the weights and running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dualtrain.backends.protocol import Backend


def share_at(step: int, decay: float) -> float:
    """The decay rises to its value, so that a short run is not mostly its initial weights."""
    return 1 - min(decay, (1 + step) / (10 + step))


class ModelEma:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        state = model.state_dict(keep_vars=True)
        once = {id(tensor): name for name, tensor in state.items() if tensor.is_floating_point()}
        self._live = [state[name] for name in once.values()]
        self.tensors: dict[str, Tensor] = {name: state[name].detach().clone() for name in once.values()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        torch._foreach_lerp_(list(self.tensors.values()), self._live, share_at(step, self._decay))

    @torch.no_grad()
    def move(self, share: Tensor) -> None:
        """The same, by a share that is data."""
        for average, live in zip(self.tensors.values(), self._live, strict=True):
            average.add_((live - average) * share)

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
