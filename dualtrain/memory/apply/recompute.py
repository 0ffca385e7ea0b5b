"""Running a forward pass again, exactly as it ran the first time.

`TreeTemplate` and `AutocastState` keep a call's arguments and autocast settings. `ForwardState` lets the
recomputation see the modes, attributes, buffers and weights that its forward pass saw. A block may also read a global
variable, or a weight that was changed through `.data`. So `Samples` keeps a few values of each activation from the
forward pass, and compares them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_flatten, tree_unflatten

from dualtrain.console import warn_of_change
from dualtrain.errors import UserError
from dualtrain.layers.blocks import backward_nodes
from dualtrain.layers.norm import GroupedNorm, Moments
from dualtrain.memory.apply.snapshot import Snapshot
from dualtrain.memory.tensors import tensors_in


@dataclass(frozen=True)
class AutocastState:
    """The thread's settings under which a call was made."""

    device: str
    autocast: torch.dtype | None
    gradients: bool

    @classmethod
    def now(cls, device: str) -> "AutocastState":
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return cls(device, torch.get_autocast_dtype(device) if casts else None, torch.is_grad_enabled())

    def casting(self) -> AbstractContextManager[Any]:
        """Restore the autocast setting without its cache, in which a pass without gradients would leave weights."""
        if not torch.amp.is_autocast_available(self.device):
            return nullcontext()
        return torch.autocast(self.device, self.autocast, self.autocast is not None, cache_enabled=False)


class TreeTemplate:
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
    """The model recomputes by itself, in its backward pass, where we can't keep its masks and statistics."""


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
        """Restore the modules' attributes, and which weights are frozen: a GAN's loop changes that between passes."""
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


_VALUES_AN_AXIS = 3
_CHECKED_ON_A_GPU = 2
"""Comparing makes the host wait for the device. So only this many passes are checked there."""


class CheckSchedule:
    """Which calls of one block are checked: on a CPU all, and elsewhere those before its second backward pass ends."""

    def __init__(self, checked: bool) -> None:
        self.checked, self.recomputations = checked, 0

    def samples(self, inputs: list[Tensor], name: str) -> "Samples | None":
        """The `Samples` for a call that is about to start, or None if it is not to be checked."""
        if not (self.checked and inputs and has_values(inputs[0])):
            return None
        if inputs[0].is_cpu:
            return Samples(self, name)
        capturing = inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
        return Samples(self, name) if self.recomputations < _CHECKED_ON_A_GPU and not capturing else None


class Samples:
    """A few values of each of some tensors of one forward pass."""

    def __init__(self, schedule: CheckSchedule, name: str) -> None:
        self._schedule, self._name, self._kept = schedule, name, dict[Any, Tensor]()
        self._is_counted = False

    def keep(self, key: Any, tensor: Tensor) -> None:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if type(tensor) is Tensor and tensor.is_floating_point() and is_dense and tensor.numel():
            self._kept[key] = _sample(tensor).clone()

    def compare(self, key: Any, tensor: Tensor) -> None:
        self._schedule.recomputations += not self._is_counted
        self._is_counted = True
        if key in self._kept and not _agree(_sample(tensor), self._kept[key]):
            raise UserError(
                f"Recomputing {self._name} gives other values than its forward pass did, so its gradients would be "
                "wrong. Something that it reads changed before the backward pass: a global variable, a weight through "
                ".data, or a large buffer. Change that only after backward(), or keep it in an attribute of the block."
            )

    @contextmanager
    def of_saved_tensors(self, recomputing: bool) -> Iterator[None]:
        """Keep, or compare, what autograd saves. Enter it within torch's checkpoint, whose hooks it calls."""
        if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
            warn_of_change("torch", "recomputed activations are not compared with those of the forward pass")
            yield
            return
        (pack, unpack), count = torch._C._autograd._top_saved_tensors_default_hooks(False), 0

        def sampled(tensor: Tensor) -> Any:
            nonlocal count
            count += 1
            # Weights and buffers show in the activations. A GPU's kernels save scratch space that is partly unwritten.
            if tensor.requires_grad or (tensor.is_cpu and tensor.dim() > 1):
                (self.compare if recomputing else self.keep)(count, tensor)
            return pack(tensor)

        with torch.autograd.graph.saved_tensors_hooks(sampled, unpack):
            yield


def _sample(tensor: Tensor) -> Tensor:
    """A view of a few places along each axis, away from the borders, where padding may leave zeros."""
    size, stride, offset = _grid(tensor.shape, tensor.stride())
    return tensor.detach().as_strided(size, stride, tensor.storage_offset() + offset)


@lru_cache(4096)
def _grid(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[list[int], list[int], int]:
    places = [range(step // 2, length, step) for length in shape for step in [-(-length // _VALUES_AN_AXIS) or 1]]
    pairs = list(zip(places, strides, strict=True))
    offset = sum(along.start * stride for along, stride in pairs)
    return list(map(len, places)), [along.step * stride for along, stride in pairs], offset


def _agree(found: Tensor, kept: Tensor) -> bool:
    if found.shape != kept.shape or found.dtype != kept.dtype:
        return False
    if torch.equal(found, kept):
        return True
    # Another kernel may have run, as one does where no gradient is needed.
    device = kept.device.type
    narrowest = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else kept.dtype
    tolerance = max(torch.finfo(narrowest).eps, torch.finfo(kept.dtype).eps) ** 0.5
    largest = float(kept.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, kept, rtol=0, atol=tolerance * largest, equal_nan=True)
