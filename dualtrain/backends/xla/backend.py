"""One replica on a TPU core, or on XLA's CPU device. Only replica processes import this module."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import psutil
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor, nn

from dualtrain.backends.protocol import Target, Traits
from dualtrain.backends.targets import xla_target
from dualtrain.backends.xla.loops import keep_loops_rolled
from dualtrain.backends.xla.positions import resize_positions_by_matrices
from dualtrain.backends.xla.recompute import recompute
from dualtrain.backends.xla.rehearsal import Lockstep
from dualtrain.backends.xla.replay import Replay
from dualtrain.backends.xla.upsampling import lower_upsampling_backward
from dualtrain.errors import RunError
from dualtrain.loading.batch import Batch

# The compiler's, the runtime's and the loader's words. Most come as a ValueError, without the first.
_OUT_OF_MEMORY = (
    "RESOURCE_EXHAUSTED",
    "Ran out of memory in memory space",
    "would exceed memory",
    "Attempting to allocate",
    "Attempting to reserve",
    "Out of memory allocating",
)


class XlaBackend:
    def __init__(self, traits: Traits, lockstep: Lockstep | None, interrupted: Callable[[], bool]) -> None:
        self.traits, self._lockstep, self._interrupted = traits, lockstep, interrupted
        self.device = torch_xla.device()
        if xr.device_type() != "TPU":
            lower_upsampling_backward()
        self.description = f"xla ({xr.device_type()})"
        self.rank: int = xr.global_ordinal()
        self.replicas: int = xr.world_size()

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def place(self, batch: Batch) -> Batch:
        return batch.map(lambda tensor: tensor.to(self.device))

    def constant(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(self.device)

    def seed(self, value: int) -> None:
        xm.set_rng_state(value, str(self.device))

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("xla", torch.bfloat16) if self.traits.precision == "bf16" else nullcontext()

    def recompute(self, function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any:
        return recompute(function, args, self.device, self.autocast)

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        """XLA compiles the whole step anyway."""
        return function

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A pass is one launch already."""
        return work

    def replayed(self, function: Callable[..., Tensor], state: Sequence[Tensor], title: str) -> Callable[..., Tensor]:
        return Replay(function, state, title, self.end_step, speaks=self.rank == 0)

    def search_kernels(self, search: bool) -> None:
        """The compiler chooses them."""

    def alone(self) -> NoReturn:
        raise RunError("A TPU serves one process at a time.")

    def adapt(self, model: nn.Module) -> None:
        resize_positions_by_matrices(model)
        keep_loops_rolled(model)

    def replicate(self, module: nn.Module, captured: bool = False) -> NoReturn:
        raise RunError("A traced step sums its own gradients.")

    def group(self, size: int) -> "_Group":
        slot = (torch.arange(size) == self.rank % size).to(self.device)
        return _Group(size, slot, torch.arange(self.replicas).view(-1, size).tolist())

    def silent_groups(self) -> AbstractContextManager[Any]:
        return nullcontext()  # No pass is rehearsed here.

    def sum(self, tensor: Tensor) -> Tensor:
        return xm.all_reduce(xm.REDUCE_SUM, tensor) if self.replicas > 1 else tensor

    def gather(self, tensor: Tensor) -> Tensor:
        self.end_step()  # A graph may not mix collectives with and without pinned layouts.
        if self.replicas > 1:
            tensor = xm.all_gather(tensor, pin_layout=False)
            self.end_step()
        return tensor

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return tensor.cpu

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        if self.replicas == 1:
            return
        first = self.constant([self.rank])[0] == 0
        with torch.no_grad():
            # XLA takes a lone 0 or 1, such as a new BatchNorm's count, for a constant. The graphs would then differ.
            parts = [t if t.dim() else t.cpu()[None].to(self.device) for t in tensors]
            # A TPU has no 64-bit sum; the only such tensors are counters, which fit 32 bits.
            parts = [torch.where(first, t if t.is_floating_point() else t.int(), 0) for t in parts]
            xm.all_reduce(xm.REDUCE_SUM, parts)
            for tensor, total in zip(tensors, parts, strict=True):
                tensor.copy_(total.view(tensor.shape))
        del parts
        self.end_step()

    def end_step(self) -> None:
        if self._lockstep is None:
            torch_xla.sync()
        else:
            # `sync` drops this token, and with it the graph's inputs. On the CPU, freeing a donated one can wait for
            # the graph to end, with the GIL held. So it lives until every replica has started its own.
            token = torch_xla._XLAC._get_all_reduce_token(str(self.device))
            self._lockstep.run(torch_xla.sync)
            del token

    def target(self) -> Target:
        if self._lockstep is not None:
            capacity = psutil.virtual_memory().total // self.replicas
        else:
            capacity = xm.get_memory_info(self.device)["bytes_limit"]
        return xla_target(self.description, self.traits, self.replicas, capacity)

    def limit_memory(self, budget_bytes: int) -> None:
        """The compiler lays out a graph's memory, and takes no limit."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return any(words in str(error) for words in _OUT_OF_MEMORY)

    def peak_bytes(self) -> int | None:
        return xm.get_memory_info(self.device)["peak_bytes_used"] if self._lockstep is None else None

    def energy_joules(self) -> float | None:
        return None

    def interrupted(self) -> bool:
        return self._interrupted()


@dataclass
class _Group:
    size: int
    slot: Tensor
    groups: list[list[int]]

    def sum(self, tensor: Tensor) -> Tensor:
        return xm.all_reduce(xm.REDUCE_SUM, tensor, groups=self.groups)
