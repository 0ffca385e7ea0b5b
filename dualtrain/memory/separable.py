"""Whether a piece of a model treats its samples one by one, so that it may be run in parts.

It is run on fake tensors with a large prime for a batch size. Then every axis that carries samples shows by its length.
Whatever is in doubt counts as mixing them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dualtrain.memory.forward_state import layers_of
from dualtrain.memory.live import tensors_in
from dualtrain.memory.parts import is_watched
from dualtrain.memory.snapshot import Purity
from dualtrain.memory.whole_batch import drawn_shape, normalises
from dualtrain.models.blocks import backward_nodes
from dualtrain.models.joined_norm import joined_norm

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
    """Its operators, each with its result's axes that carry samples. None if it mixes them, or changes its state.

    `call` makes fake arguments and keywords of so many samples. Two multiples of the prime, and all the `counts`, must
    take the same path through the code, with the same constants.
    """
    layers = layers_of(modules)
    if is_watched(modules) or any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
        return None
    purity = Purity(layers)
    try:
        odd, even = (_traced(function, modules, count, *call(count)) for count in (PRIME, 2 * PRIME))
        others = [_traced(function, modules, count, *call(count)) for count in counts]
    except (_Mixes, Exception):
        return None
    same = odd.operators == even.operators and all(each.path == odd.path for each in (even, *others))
    return odd.operators if same and purity.holds() else None


class _Trace(NamedTuple):
    operators: list[Any]
    path: list[Any]
    """What must not depend on the batch's size. The operators may: a `reshape` of one sample can be a view."""


def _traced(function: Callable[..., Any], modules: Sequence[nn.Module], count: int, args: Any, kwargs: Any) -> _Trace:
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
            return (output, *output.new_empty(2, output.shape[1])) if func is joined_norm else output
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
