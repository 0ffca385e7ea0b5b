"""The arguments and the autocast settings of a call, kept so that it can be made again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from dualtrain.memory.live import tensors_in
from dualtrain.models.blocks import backward_nodes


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


class Frame:
    """Arguments or results without their tensors. One that is given twice stays one, since attention looks for that."""

    def __init__(self, tree: Any, tensors: list[Tensor]) -> None:
        """Appends the distinct tensors to the empty list."""
        leaves, self._structure = tree_flatten(tree)
        tensors += dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Tensor))
        places = {tensor: place for place, tensor in enumerate(tensors)}
        self._leaves = [(places[leaf], None) if isinstance(leaf, Tensor) else (None, leaf) for leaf in leaves]

    @property
    def objects(self) -> list[Any]:
        """All that is not a tensor."""
        return [leaf for place, leaf in self._leaves if place is None]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return tree_unflatten(
            [leaf if place is None else tensors[place] for place, leaf in self._leaves], self._structure
        )


@contextmanager
def casts_uncached() -> Iterator[None]:
    """Autocast would keep a 16-bit copy of each weight until the whole forward pass ends."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


class OwnCheckpoints(Exception):
    """The model recomputes by itself, in its backward pass, where no saving could keep its masks and statistics."""


def without_checkpoints(forward: Callable[[], Any]) -> Any:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(OwnCheckpoints.__name__):
            result = forward()
    except RuntimeError as error:
        if OwnCheckpoints.__name__ in str(error):
            raise OwnCheckpoints from None
        raise
    if any(node.name().startswith("CheckpointFunction") for node in backward_nodes(tensors_in(result))):
        raise OwnCheckpoints
    return result
