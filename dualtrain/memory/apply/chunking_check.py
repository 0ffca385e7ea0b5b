"""Checking that batch chunking gives a block's plain result, for the very call that is to be chunked.

The block is first traced on fake tensors, with a large prime for a batch size. Then every axis that carries samples
shows by its length. Whatever is in doubt counts as mixing the samples.

A trace can't see which sample goes where in a `view` or a `repeat`. So code that is not timm's or torch's is also run
on real numbers, whole and in chunks, and the outputs, gradients, buffers and random draws are compared.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dualtrain.errors import UserError
from dualtrain.layers.blocks import backward_nodes, is_users_code
from dualtrain.layers.norm import GroupedNorm, Grouping, Moments
from dualtrain.layers.sync_batchnorm import sync_batch_norm
from dualtrain.memory.apply.batch_chunking import Passes, can_cut, drawn_shape, is_watched, normalises
from dualtrain.memory.apply.isolation import apart, forward_of, isolated
from dualtrain.memory.apply.recompute import AutocastState, CheckSchedule, TreeTemplate, has_values, layers_of
from dualtrain.memory.apply.snapshot import Purity, Snapshot, swap_tensors
from dualtrain.memory.tensors import Shape, Tree, tensors_in

PRIME = 1009
_REARRANGING = {
    *("view", "_unsafe_view", "_reshape_alias", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "alias"),
    *("detach", "clone", "_to_copy", "copy_", "stack", "fill_", "zero_"),
}
_TAKING_SIZES = {
    *("view", "reshape", "unflatten", "expand", "broadcast_to", "repeat", "repeat_interleave", "tile", "as_strided"),
    *("zeros", "ones", "empty", "full", "rand", "randn"),
}
_GRADIENT_HOOKS = (Tensor.register_hook, Tensor.retain_grad)
"""These would see one chunk's gradient."""
_FILLING = ("full", "fill", "new_full", "scalar_tensor")
_CONSTANT = {
    *("zeros", "ones", "empty", "full", "expand", "repeat", "zeros_like", "ones_like", "empty_like", "full_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}


class _Mixes(BaseException):
    pass


def separable_operators(
    function: Callable[..., Any], modules: Sequence[nn.Module], call: Callable[[int], Any], counts: Iterable[int] = ()
) -> list[Any] | None:
    """List a function's operators, each with the axes of its result that carry samples.

    None if it mixes the samples, or changes its state.

    `call` makes fake arguments and keywords of so many samples. Two multiples of the prime, and all the `counts`, must
    take the same path through the code, with the same constants.
    """
    layers = layers_of(modules)
    if is_watched(modules) or any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
        return None
    purity = Purity(layers)
    try:
        odd, even = (_trace_operators(function, modules, count, *call(count)) for count in (PRIME, 2 * PRIME))
        others = [_trace_operators(function, modules, count, *call(count)) for count in counts]
    except (_Mixes, Exception):
        return None
    same = odd.operators == even.operators and all(each.path == odd.path for each in (even, *others))
    return odd.operators if same and purity.holds() else None


class _Trace(NamedTuple):
    operators: list[Any]
    path: list[Any]
    """What must not depend on the batch's size. The operators may: a `reshape` of one sample can be a view."""


def _trace_operators(
    function: Callable[..., Any], modules: Sequence[nn.Module], count: int, args: Any, kwargs: Any
) -> _Trace:
    before, strict = backward_nodes(tensors_in((args, kwargs))), count % PRIME == 0
    with _Operators(strict) as operators, _Functions(strict) as functions:
        outputs = tensors_in(function(*args, **kwargs))
    _require(outputs and all(len(output) == count and (_leads(output) or not strict) for output in outputs))
    own = {id(each) for module in modules for each in module.parameters()}
    for node in backward_nodes(outputs) - before:
        # What a hand-written backward pass does across samples is not seen here.
        _require(not isinstance(node, BackwardCFunction) or "dualtrain" in type(node).__name__)
        _require(not hasattr(node, "variable") or id(node.variable) in own)
    shapes = [output.shape[1:] for output in outputs]
    return _Trace(
        [*operators.seen, *functions.seen], [functions.seen, functions.constants, operators.constants, shapes]
    )


def _sample_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length and length % PRIME == 0]


def _leads(tensor: Tensor) -> bool:
    """In memory too, since a dropout mask is drawn in that order."""
    strides = [stride for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1]
    return _sample_axes(tensor.shape) == [0] and strides[0] == max(strides)


def _require(condition: object) -> None:
    if not condition:
        raise _Mixes


class _Functions(TorchFunctionMode):
    """Takes out what `WholeBatch` takes care of. Any norm or draw that is left then shows among the operators."""

    def __init__(self, strict: bool) -> None:
        """Only where it is `strict` do the samples' axes show by their length."""
        super().__init__()
        self._strict, self.seen, self.constants = strict, list[Any](), list[float]()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        _require(func not in _GRADIENT_HOOKS)
        result = self._result(func, args, kwargs)
        if func is Tensor.__setitem__ or tensors_in(result):
            given = tree_leaves((args, kwargs))
            takes_sizes = getattr(func, "__name__", "").removeprefix("new_") in _TAKING_SIZES
            self.seen.append((func, *(each for each in given if isinstance(each, int | str) and not takes_sizes)))
            self.constants += [each for each in given if isinstance(each, float)]
        return result

    def _result(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if normalises(func, kwargs) or (func is F.instance_norm and kwargs["running_mean"] is None):
            _require(not self._strict or _sample_axes(args[0].shape) == [0])
            output = args[0].clone()
            return (output, *output.new_empty(2, output.shape[1])) if func is sync_batch_norm else output
        if (shape := drawn_shape(func, args, kwargs)) is not None:
            like = args[0] if isinstance(args[0], Tensor) else torch.empty(shape, **kwargs)
            _require(not self._strict or _leads(like))
            return like.clone()
        if func is F.scaled_dot_product_attention:
            _require(not kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, strict: bool) -> None:
        super().__init__()
        self._strict, self.seen, self.constants = strict, list[Any](), list[float]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if outputs := tensors_in(result):
            if torch.Tag.pointwise in func.tags or func.overloadpacket.__name__.startswith(_FILLING):
                self.constants += [each for each in args if isinstance(each, int | float)]
            if self._strict:
                self.seen.append((func, *_sample_axes(outputs[0].shape)))
                names = [argument.name for argument in func._schema.arguments]
                defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
                _check(func, defaults | dict(zip(names, args, strict=False)) | (kwargs or {}), outputs[0])
        return result


def _check(func: Any, given: dict[str, Any], output: Tensor) -> None:
    name, inputs = func.overloadpacket.__name__, [x for x in tensors_in(given) if _sample_axes(x.shape)]
    if torch.Tag.nondeterministic_seeded in func.tags:
        _require("attention" in name and not given.get("dropout_p"))
    _require("batch_norm" not in name or "no_training" in name or given.get("training") is False)
    _require(not output.numel() or output.numel() % PRIME**2)
    if name in _CONSTANT or not (inputs or _sample_axes(output.shape)):
        return
    _require(inputs and _sample_axes(output.shape) and func.namespace in ("aten", "dualtrain"))
    if name in _REARRANGING or (name == "slice" and output.shape == inputs[0].shape):
        return
    if torch.Tag.pointwise in func.tags:
        return
    if key := next((key for key in ("dim", "dims") if key in given), None):
        axes = [given[key]] if isinstance(given[key], int) else given[key]
        _require(axes and not any({axis % x.dim() for axis in axes} & {*_sample_axes(x.shape)} for x in inputs))
        return
    _require(all(_sample_axes(x.shape) == [0] for x in inputs) and not any(given.get("weight") is x for x in inputs))
    if "indices" in given and _sample_axes(given.get("self", torch.empty(0)).shape):
        _require(isinstance(given["indices"], list) and given["indices"][0] is None)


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
    autocast_state: AutocastState,
    size: int,
    *,
    compare: bool,
    rules: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> bool:
    """Whether the modules may take `arguments` `size` samples at a time. `rules` act out another device."""
    count = arguments.samples
    operators = apart(_traced, modules, arguments, autocast_state, {1, size, count % size or size, count}, rules)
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
        call = TreeTemplate((args, kwargs), inputs)
        if not can_cut(self._modules, inputs, self._size):
            return self._function(*args, **kwargs)
        passes = Passes(self._function, self._modules, self._size, call, self._schedule)
        if not self._schedule.checked or not has_values(inputs[0]):
            return passes.start(inputs)
        if (arguments := Tree.of((args, kwargs))) is None:
            return self._whole(*args, **kwargs)
        autocast_state = AutocastState.now(inputs[0].device.type)
        check = partial(can_chunk, self._modules, arguments, autocast_state, self._size, compare=True)
        key = hash((Snapshot(layers_of(self._modules)).fingerprint(), arguments, autocast_state))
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


def _traced(
    modules: Sequence[nn.Module], arguments: Tree, autocast_state: AutocastState, counts: set[int], rules: Any
) -> Any:
    with isolated(modules) as layers:
        others = [value for layer in layers for value in (*vars(layer).values(), *layer._buffers.values())]
        if any(tensor.requires_grad for tensor in tensors_in(others) if not isinstance(tensor, nn.Parameter)):
            return None  # Only arguments and weights get their gradients through chunks.
        with FakeTensorMode(allow_non_fake_inputs=True), autocast_state.casting(), rules():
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
        own = (
            tensor.detach().clone()
            if has_values(tensor)
            else torch.ones(tensor.shape, dtype=tensor.dtype, device=device)
        )
        return own.to(dtype) if own.is_floating_point() else own

    gpus = [device.index] if device.type == "cuda" else []
    with isolated(modules) as layers, torch.random.fork_rng(gpus):
        swap_tensors(layers, twin)
        for norm in (layer for layer in layers if isinstance(layer, GroupedNorm)):
            norm.grouping, norm.moments = Grouping(), Moments()  # The other replicas take no part in this.
        inputs = [_laid_out(drawn(shape, shape.size), shape).requires_grad_(shape.requires_grad) for shape in shapes]
        (args, kwargs), given = arguments.filled(x.clone() for x in inputs), list[Tensor]()
        if chunked:
            passes = Passes(forward_of(modules), modules, 1, TreeTemplate((args, kwargs), given), CheckSchedule(True))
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
