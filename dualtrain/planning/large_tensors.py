"""Tensors of 2^31 elements or more, which some releases of cuDNN and torch index wrongly."""

from typing import Any

import torch
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

from dualtrain.memory.tensors import tensors_in

MOST_ELEMENTS = 2**31 - 1
DEPTHWISE, MAX_POOL = "a depthwise convolution", "max-pooling"
_BROKEN_CUDNN = range(91100, 91500)  # pytorch#163171 and #168364
_aten = torch.ops.aten


def broken_operators() -> set[str]:
    """The operators that the installed libraries can't run on such tensors."""
    try:
        cudnn = torch.backends.cudnn.version()
    except RuntimeError:  # Another cuDNN was loaded than torch was built with, and it may be any.
        cudnn = _BROKEN_CUDNN[0]
    is_broken = {
        DEPTHWISE: cudnn in _BROKEN_CUDNN,
        MAX_POOL: TorchVersion(torch.__version__) < "2.10",  # pytorch#167427
    }
    return {operator for operator, broken in is_broken.items() if broken}


class LargeTensorWatch(TorchDispatchMode):
    """Notes which of those operators read or write such a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(tensor.numel() > MOST_ELEMENTS for tensor in tensors_in((args, result))):
            if func is _aten.convolution.default and args[1].shape[1] == 1 and args[-1] > 1:
                self.operators.add(DEPTHWISE)
            elif func is _aten.max_pool2d_with_indices.default:
                self.operators.add(MAX_POOL)
        return result
