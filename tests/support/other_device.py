"""A second device that computes on the CPU. As with CUDA, its tensors neither mix with the CPU's nor become arrays.

As an entry module it runs the commands of `tests.support.devices` there, and posts their results. It needs a process
of its own, since torch can't forget a device.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.processes.mailbox import post
from dualtrain.backends.targets import cuda_traits
from dualtrain.memory.apply import isolation
from tests.support import devices

NAME = "elsewhere"
aten = torch.ops.aten
_TAKE_INDICES_FROM_THE_CPU = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=f"{NAME}:0", **layout)
        tensor.held = held
        return tensor

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return compute(func, args, kwargs or {})


def compute(func, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    is_here = any(isinstance(each, Elsewhere) for each in tensors)
    goes_here = kwargs["device"].type == NAME if kwargs.get("device") else is_here
    if not (is_here or goes_here):
        return func(*args, **kwargs)
    checked = [args[0], *args[2:3]] if func in _TAKE_INDICES_FROM_THE_CPU else tensors
    left = [each for each in checked if not isinstance(each, Elsewhere) and each.dim()]
    if is_here and left and func is not aten.copy_.default:
        raise AssertionError(f"{func} got a tensor on {left[0].device} beside one on {NAME}")
    held, options = tree_map_only(Elsewhere, lambda each: each.held, (args, kwargs))
    result = func(*held, **options | ({"device": torch.device("cpu")} if goes_here and "device" in options else {}))
    result = tree_map_only(torch.Tensor, Elsewhere, result) if goes_here else result
    return return_and_correct_aliasing(func, args, kwargs, result) if isinstance(args[0], Elsewhere) else result


class Operators(TorchDispatchMode):
    """Sees those that make a tensor there, too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if active_fake_mode() or FakeTensor in types:
            return func(*args, **(kwargs or {}))
        return compute(func, args, kwargs or {})


class FromPython(TorchFunctionMode):
    """torch copies Python's numbers to a device past all dispatch modes."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device"):
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function is torch.Tensor.new_tensor:
            return torch.tensor(*args[1:], dtype=kwargs.get("dtype", args[0].dtype)).to(args[0].device)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], list):
            return args[0][torch.tensor(args[1])]
        return function(*args, **kwargs)


class OtherBackend(EagerBackend):
    def __init__(self):
        super().__init__(torch.device(NAME, 0), cuda_traits("fp32", 7), NAME, bool)

    def place(self, batch):
        return batch.map(lambda tensor: tensor.to(self.device))

    def constant(self, values):
        return super().constant(values).to(self.device)


def refuses_a_tensor_that_was_left_behind():
    there = torch.ones(2, device=NAME)
    with pytest.raises(AssertionError, match="beside one on"):
        there + torch.ones(2)
    with pytest.raises((RuntimeError, TypeError)):
        there.numpy()


if __name__ == "__main__":
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
    vars(getattr(torch, NAME)).update(
        get_amp_supported_dtype=lambda: [torch.float16],
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        device=lambda _: nullcontext(),
    )
    patch, places = pytest.MonkeyPatch(), [Path(each) for each in sys.argv[1:]]
    launcher = SimpleNamespace(launch=lambda replica: replica(OtherBackend()))
    for command in ("predict", "embed"):
        patch.setattr(f"dualtrain.commands.{command}.choose_launcher", lambda _: launcher)
    for command in ("load", "explain"):
        patch.setattr(f"dualtrain.commands.{command}.backend_apart", lambda *_: OtherBackend())
    # The planner tries chunks on a thread of its own, where the device must exist too.
    patch.setattr(
        isolation, "ThreadPoolExecutor", partial(ThreadPoolExecutor, initializer=lambda: Operators().__enter__())
    )
    with FromPython(), Operators():
        refuses_a_tensor_that_was_left_behind()
        results = devices.results_on(*places, NAME, backend="auto")
    post(places[-1], "results", results)
