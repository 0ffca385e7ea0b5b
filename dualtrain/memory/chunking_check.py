"""Whether batch chunking gives a block's plain result, for the very call that is to be chunked.

Traces on fake tensors come first: `separable` says what they look for. They can't see which sample goes where in a
`view` or a `repeat`. So code that is not timm's or torch's is also run on real numbers, whole and in chunks, and the
outputs, gradients, buffers and random draws are compared.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from dualtrain.errors import UserError
from dualtrain.memory.forward_state import has_values, layers_of
from dualtrain.memory.isolation import apart, forward_of, isolated
from dualtrain.memory.live import tensors_in
from dualtrain.memory.parts import Passes, can_cut
from dualtrain.memory.recompute_check import CheckSchedule
from dualtrain.memory.rerun import Ambience, Frame
from dualtrain.memory.separable import separable_operators
from dualtrain.memory.shapes import Shape, Tree
from dualtrain.memory.snapshot import Snapshot, swap_tensors
from dualtrain.models.blocks import is_users_code
from dualtrain.models.norm import GroupedNorm, Grouping, Moments

_SAMPLES = 3
_SIDES = (8, 32, 64)
"""The comparison shrinks images to about the first of these that the block takes."""
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-2}
"""Of a difference's norm. Code may narrow to float32 within, and there a ReLU near its kink flips now and then."""
_MOST_IN_FLOAT64 = 2**20
_MOST_VERDICTS = 256
_COMPARED: dict[Any, bool] = {}
"""By the layers' classes and their operators, so that planning's comparison serves the training steps too."""


def can_chunk(
    modules: Sequence[nn.Module],
    arguments: Tree,
    ambience: Ambience,
    size: int,
    *,
    compare: bool,
    rules: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> bool:
    """Whether the modules may take `arguments` `size` samples at a time. `rules` act out another device."""
    count = arguments.samples
    operators = apart(_traced, modules, arguments, ambience, {1, size, count % size or size, count}, rules)
    if operators is None or not (compare and any(map(is_users_code, modules))):
        return operators is not None
    key = (*map(type, layers_of(modules)), *operators)
    if key not in _COMPARED:
        _COMPARED[key] = bool(apart(_agrees, modules, arguments))
    return _COMPARED[key]


class Chunked:
    """A block's `forward`, a few samples at a time wherever that is exact."""

    def __init__(
        self, modules: Sequence[nn.Module], size: int, function: Callable[..., Any], whole: Any, checked: bool
    ) -> None:
        """`whole` recomputes the batch at once. Code that is `checked` may act otherwise than when it was planned."""
        self._modules, self._size, self._function, self._whole = modules, size, function, whole
        self._schedule = CheckSchedule(checked)
        self._verdicts: dict[int, bool] = {}
        self._functions: dict[int, int] = {}
        """These two are by circumstances: whether chunks are exact, and a hash of the functions that a chunk calls."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Tensor] = []
        call = Frame((args, kwargs), inputs)
        if not can_cut(self._modules, inputs, self._size):
            return self._function(*args, **kwargs)
        passes = Passes(self._function, self._modules, self._size, call, self._schedule)
        if not self._schedule.checked or not has_values(inputs[0]):
            return passes.start(inputs)
        if (arguments := Tree.of((args, kwargs))) is None:
            return self._whole(*args, **kwargs)
        ambience = Ambience.now(inputs[0].device.type)
        check = partial(can_chunk, self._modules, arguments, ambience, self._size, compare=True)
        key = hash((Snapshot(layers_of(self._modules)).fingerprint(), arguments, ambience))
        if key not in self._verdicts:
            if len(self._verdicts) == _MOST_VERDICTS:
                self._verdicts, self._functions = {}, {}
            self._verdicts[key] = check()
        if not self._verdicts[key]:
            return self._whole(*args, **kwargs)
        result = passes.start(inputs)
        if self._functions.setdefault(key, passes.functions) != passes.functions:
            if not check():
                raise UserError(
                    f"{passes.state.name} now mixes the samples of a batch, which it did not when its memory was "
                    "planned, and the cause is not among its attributes. Plan again with the model as it is now."
                )
            self._functions[key] = passes.functions
        return result


def _traced(modules: Sequence[nn.Module], arguments: Tree, ambience: Ambience, counts: set[int], rules: Any) -> Any:
    with isolated(modules) as layers:
        others = [value for layer in layers for value in (*vars(layer).values(), *layer._buffers.values())]
        if any(tensor.requires_grad for tensor in tensors_in(others) if not isinstance(tensor, nn.Parameter)):
            return None  # Only arguments and weights get their gradients through chunks.
        with FakeTensorMode(allow_non_fake_inputs=True), ambience.casting(), rules():
            swap_tensors(layers, lambda tensor: Shape.of(tensor).empty())
            return separable_operators(forward_of(modules), modules, arguments.with_samples, counts)


def _agrees(modules: Sequence[nn.Module], arguments: Tree) -> bool:
    """On the smallest input that the plain block takes. Some code, and some devices, take no float64."""
    for shapes in _smaller_inputs(arguments.shapes):
        is_large = sum(math.prod(shape.size) for shape in shapes) > _MOST_IN_FLOAT64
        for dtype in (torch.float32, torch.float64)[:: 1 if is_large else -1]:
            try:
                plain = _results(modules, arguments, shapes, dtype, chunked=False)
            except Exception:
                continue
            chunked = _results(modules, arguments, shapes, dtype, chunked=True)
            return all(_is_close(*pair, _TOLERANCES[dtype]) for pair in zip(chunked, plain, strict=True))
    return False


def _smaller_inputs(shapes: list[Shape]) -> Iterator[list[Shape]]:
    """Height and width are the last two axes, or with channels last the two before, and tokens lie along the second."""
    for side in _SIDES:
        for axes in ({4: (2, 3), 5: (2, 3, 4), 3: (1,)}, {4: (1, 2), 5: (1, 2, 3), 3: (2,)}):
            lengths = [shape.size[axis] for shape in shapes for axis in axes.get(len(shape.size), ())]
            if (factor := 2 ** (max(lengths, default=0) // side).bit_length() // 2) > 1:
                yield [_shrunk(shape, axes.get(len(shape.size), ()), factor, _SAMPLES) for shape in shapes]
    yield [_shrunk(shape, (), 1, 2) for shape in shapes]


def _shrunk(shape: Shape, axes: tuple[int, ...], factor: int, samples: int) -> Shape:
    size = [-(-length // factor) if axis in axes else length for axis, length in enumerate(shape.size)]
    return replace(shape, size=(samples, *size[1:]))


def _results(
    modules: Sequence[nn.Module], arguments: Tree, shapes: list[Shape], dtype: torch.dtype, chunked: bool
) -> list[list[Tensor]]:
    """The outputs, the inputs' and the weights' gradients, the buffers, and the generator's next numbers.

    The weights are drawn, since a last layer that starts at zero would hide all that comes before it.
    """
    device, generator = shapes[0].device, torch.Generator().manual_seed(0)

    def drawn(like: Tensor | Shape, size: Sequence[int], scale: float = 1) -> Tensor:
        values = torch.empty(tuple(size), dtype=torch.float32).uniform_(-scale, scale, generator=generator)
        if like.dtype.is_floating_point:
            return values.to(device, dtype)
        return (values > -0.5).to(device, like.dtype)

    def twin(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            if tensor.dim() > 1:
                return drawn(tensor, tensor.shape, (3 * len(tensor) / tensor.numel()) ** 0.5)
            return drawn(tensor, tensor.shape, 0.5) + 0.7
        own = tensor.detach().clone() if has_values(tensor) else torch.ones(tensor.shape, dtype=tensor.dtype)
        return own.to(dtype) if own.is_floating_point() else own

    gpus = [device.index] if device.type == "cuda" else []
    with isolated(modules) as layers, torch.random.fork_rng(gpus):
        swap_tensors(layers, twin)
        for norm in (layer for layer in layers if isinstance(layer, GroupedNorm)):
            norm.grouping, norm.moments = Grouping(), Moments()  # The other replicas take no part in this.
        inputs = [_laid_out(drawn(shape, shape.size), shape).requires_grad_(shape.requires_grad) for shape in shapes]
        (args, kwargs), given = arguments.filled(x.clone() for x in inputs), list[Tensor]()
        if chunked:
            passes = Passes(forward_of(modules), modules, 1, Frame((args, kwargs), given), CheckSchedule(True))
            outputs = tensors_in(passes.start(given))
        else:
            outputs = tensors_in(forward_of(modules)(*args, **kwargs))
        weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
        if losses := [(y * drawn(y, y.shape)).sum() for y in outputs if y.requires_grad]:
            torch.autograd.backward(losses)
        gradients = [[x.grad for x in tensors if x.grad is not None] for tensors in (inputs, weights)]
        buffers = [buffer for layer in layers for buffer in layer.buffers(recurse=False)]
        return [[y.detach() for y in outputs], *gradients, buffers, [torch.rand(4, device=device)]]


def _laid_out(tensor: Tensor, shape: Shape) -> Tensor:
    """With its axes in the same order in memory, which is the order in which dropout draws."""
    order = [0, *sorted(range(1, tensor.dim()), key=lambda axis: -shape.stride[axis])]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _is_close(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    """All together, since a bias before a norm has a gradient of nothing but rounding."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    pairs = [[each.cpu().double().nan_to_num(0, 0, 0) for each in pair] for pair in zip(found, expected, strict=True)]
    error, norm = sum((a - b).square().sum() for a, b in pairs), sum(b.square().sum() for _, b in pairs)
    return bool(error <= tolerance**2 * norm)
