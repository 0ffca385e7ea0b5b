"""Letting a recomputation see the modes, attributes, buffers and weights that its forward pass saw."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules.batchnorm import _NormBase

from dualtrain.errors import UserError
from dualtrain.memory.snapshot import Snapshot
from dualtrain.models.norm import GroupedNorm, Moments

_LARGEST_COPY = 2**14
"""Elements. A larger buffer is a table of positions or a mask, and copying it would take the memory that is saved."""


class ForwardState:
    """The state of some modules at the start of one call."""

    def __init__(self, modules: Sequence[nn.Module], checked: bool, arguments: Iterable[Any] = ()) -> None:
        """Unless the code is `checked`, only norms are expected to change their tensors."""
        self.name = ", ".join(dict.fromkeys(type(module).__name__ for module in modules))
        self._modules, layers = modules, layers_of(modules)
        self._snapshot, self._has_drawn = Snapshot(layers, arguments), False
        weights = [each for layer in layers for each in layer._parameters.values() if each is not None]
        self._weights = [(each, each.requires_grad, _version(each)) for each in weights] if checked else []
        self._norms = [layer for layer in layers if checked and isinstance(layer, GroupedNorm)]
        self._buffers = _changeable_tensors(layers, checked)
        self._values = _copies(self._buffers)

    def end_forward(self) -> None:
        self._has_drawn = self._snapshot.has_drawn()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """What the modules change meanwhile is undone, so that a batch counts once, however often it is run."""
        with self.attributes_restored(), self.buffers_restored():
            yield

    @contextmanager
    def buffers_restored(self) -> Iterator[None]:
        """The old values go into the buffers themselves.

        So a backward pass that reads a buffer afterwards finds the present values, as it would in the plain model.
        """
        present = _copies(self._buffers)
        _assign(self._buffers, self._values)
        try:
            yield
        finally:
            _assign(self._buffers, present)

    @contextmanager
    def attributes_restored(self) -> Iterator[None]:
        """With them, which weights are frozen: a GAN's loop changes that between two passes."""
        changed = [weight for weight, trained, _ in self._weights if weight.requires_grad != trained]
        for weight in changed:
            weight.requires_grad_(not weight.requires_grad)
        try:
            with self._snapshot.restored(self._has_drawn):
                for norm in self._norms:
                    norm.moments = Moments()  # A layer that is called twice keeps those of its last call.
                yield
        finally:
            for weight in changed:
                weight.requires_grad_(not weight.requires_grad)

    def require_same_weights(self) -> None:
        """Their old values are gone, so they can't be restored."""
        for weight, _, version in self._weights:
            if _version(weight) != version:
                named = (name for each in self._modules for name, own in each.named_parameters() if own is weight)
                raise UserError(
                    f"The weight {next(named, '')} of {self.name} was changed in place between a forward pass and its "
                    "backward pass, so that block can't be recomputed. Change weights only after backward()."
                )


def layers_of(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules and all within, each once. `Module.modules` also makes their names, and takes thrice as long."""
    layers = list(dict.fromkeys(modules))
    seen = set(layers)
    for layer in layers:
        for child in layer._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                layers.append(child)
    return layers


def has_values(tensor: Tensor) -> bool:
    """Whether it can be copied or read without adding to a traced graph."""
    return not isinstance(tensor, FakeTensor) and tensor.device.type not in ("xla", "meta")


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _changeable_tensors(layers: Sequence[nn.Module], checked: bool) -> list[list[Tensor]]:
    """In groups that one kernel can copy. They are aliases whose changes autograd does not see."""
    tensors: list[Any] = []
    for layer in layers:
        if isinstance(layer, _NormBase) or (checked and not isinstance(layer, GroupedNorm)):
            tensors += layer._buffers.values()
            tensors += [value for value in vars(layer).values() if type(value) is Tensor]
    groups = defaultdict[Any, list[Tensor]](list)
    for each in tensors:
        plain = each is not None and has_values(each) and each.layout == torch.strided and not each.is_inference()
        if plain and each.numel() <= _LARGEST_COPY and each.is_contiguous() and not each.requires_grad:
            groups[each.device, each.dtype].append(each.data)
    return list(groups.values())


def _copies(groups: list[list[Tensor]]) -> list[list[Tensor]]:
    copies = [list(map(torch.empty_like, group)) for group in groups]
    _assign(copies, groups)
    return copies


def _assign(targets: list[list[Tensor]], sources: list[list[Tensor]]) -> None:
    for target, source in zip(targets, sources, strict=True):
        torch._foreach_copy_(target, source)
