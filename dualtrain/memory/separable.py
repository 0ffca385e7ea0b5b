"""Whether a piece of a model treats its samples one by one, so that it may be run in parts.

It is run on fake tensors with a large prime for a batch size. Then every axis that carries samples shows by its length.
Whatever is in doubt counts as mixing them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dualtrain.memory.live import tensors_in
from dualtrain.memory.parts import is_watched
from dualtrain.memory.whole_batch import drawn_shape, normalises
from dualtrain.models.blocks import backward_nodes
from dualtrain.models.joined_norm import joined_norm

PRIME = 1009
_REARRANGING = {
    *("view", "_unsafe_view", "_reshape_alias", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "alias"),
    *("detach", "clone", "_to_copy", "copy_", "stack", "fill_", "zero_"),
}
_FILLING = ("full", "fill", "new_full", "scalar_tensor")
_CONSTANT = {
    *("zeros", "ones", "empty", "full", "expand", "repeat", "zeros_like", "ones_like", "empty_like", "full_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}


class _Mixes(BaseException):
    pass


def is_separable(function: Callable[..., Any], modules: Sequence[nn.Module], call: Callable[[int], Any]) -> bool:
    """`call` makes fake arguments and keywords of so many samples. Two sizes must give the same arithmetic."""
    if is_watched(modules) or any(isinstance(layer, nn.SyncBatchNorm) for each in modules for layer in each.modules()):
        return False
    try:
        odd, even = (_arithmetic(function, modules, count, *call(count)) for count in (PRIME, 2 * PRIME))
    except (_Mixes, Exception):
        return False
    return odd == even


def _arithmetic(function: Callable[..., Any], modules: Sequence[nn.Module], count: int, args: Any, kwargs: Any) -> Any:
    before = backward_nodes(tensors_in((args, kwargs)))
    with _Operators() as operators, _Functions():
        outputs = tensors_in(function(*args, **kwargs))
    _require(outputs and all(_leads(output) and len(output) == count for output in outputs))
    own = {id(each) for module in modules for each in module.parameters()}
    for node in backward_nodes(outputs) - before:
        # What a hand-written backward pass does across samples is not seen here.
        _require(not isinstance(node, BackwardCFunction) or "dualtrain" in type(node).__name__)
        _require(not hasattr(node, "variable") or id(node.variable) in own)
    return operators.seen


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

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if normalises(func, kwargs) or (func is F.instance_norm and kwargs["running_mean"] is None):
            _require(_sample_axes(args[0].shape) == [0])
            output = args[0].clone()
            return (output, *output.new_empty(2, output.shape[1])) if func is joined_norm else output
        if (shape := drawn_shape(func, args, kwargs)) is not None:
            like = args[0] if isinstance(args[0], Tensor) else torch.empty(shape, **kwargs)
            _require(_leads(like))
            return like.clone()
        if func is F.scaled_dot_product_attention:
            _require(not kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if outputs := tensors_in(result):
            computes = torch.Tag.pointwise in func.tags or func.overloadpacket.__name__.startswith(_FILLING)
            self.seen.append((func, [each for each in args if computes and isinstance(each, int | float)]))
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
