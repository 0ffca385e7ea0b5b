"""What must be the same, or must not happen twice, when a piece of a model is run again."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Ambience:
    """The thread's settings under which a call was made."""

    device: str
    autocast: torch.dtype | None
    gradients: bool

    @classmethod
    def now(cls, device: str) -> "Ambience":
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return cls(device, torch.get_autocast_dtype(device) if casts else None, torch.is_grad_enabled())

    def casting(self) -> AbstractContextManager[Any]:
        """Without autocast's cache, in which a pass without gradients would leave weights that get none."""
        if not torch.amp.is_autocast_available(self.device):
            return nullcontext()
        return torch.autocast(self.device, self.autocast, self.autocast is not None, cache_enabled=False)


@contextmanager
def casts_uncached() -> Iterator[None]:
    """Autocast would keep a 16-bit copy of each weight until the whole forward pass ends."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def tracking_norms(modules: Iterable[nn.Module]) -> list[Any]:
    """The layers within that move their own running statistics."""
    layers = (layer for module in modules for layer in module.modules())
    return list(dict.fromkeys(layer for layer in layers if is_tracking(layer)))


def is_tracking(layer: nn.Module) -> bool:
    return hasattr(layer, "track_running_stats") and hasattr(layer, "momentum")


@contextmanager
def statistics_held(norms: Sequence[Any]) -> Iterator[None]:
    """A batch counts once, however often it is run."""
    before = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, (momentum, count) in zip(norms, before, strict=True):
            norm.momentum, norm.num_batches_tracked = momentum, count
