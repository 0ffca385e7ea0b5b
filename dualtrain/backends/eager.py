"""CUDA with NCCL and the CPU with gloo, alone or under `accelerate launch` and `torchrun`."""

import atexit
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dualtrain.backends.protocol import DTYPES, Backend, Result, Traits
from dualtrain.backends.signals import stop_requests
from dualtrain.data.batch import Batch
from dualtrain.errors import RunError, UserError
from dualtrain.recipe.schema import Precision


@dataclass(frozen=True)
class EagerLauncher:
    """The processes already exist, so launching is joining them."""

    kind: str
    precision: Literal["auto", Precision]

    def launch(self, replica: Callable[[Backend], Result]) -> Result:
        with stop_requests() as stop, ExitStack() as settings:
            device = self._join()
            backend: Backend
            if device.type == "cuda":
                from dualtrain.backends.cuda import CudaBackend, tuned_for

                backend = CudaBackend(device, self.precision, stop.is_set)
                settings.enter_context(tuned_for(backend.traits.precision))
            else:
                backend = EagerBackend(device, cpu_traits(self.precision), "cpu", stop.is_set)
            with _lost_rank_as_error():
                return replica(backend)

    def _join(self) -> torch.device:
        if "LOCAL_RANK" not in os.environ and "RANK" not in os.environ:
            return torch.device("cuda", torch.cuda.current_device()) if self.kind == "cuda" else torch.device("cpu")
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.kind == "cuda" and ranks_here > torch.cuda.device_count():
            raise UserError(f"{ranks_here} processes were launched for {torch.cuda.device_count()} GPUs: use fewer.")
        from accelerate import PartialState

        state = PartialState(cpu=self.kind == "cpu", backend="gloo" if self.kind == "cpu" else "nccl")
        atexit.register(state.destroy_process_group)
        return state.device if self.kind == "cuda" else torch.device("cpu")


@contextmanager
def _lost_rank_as_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        raise RunError(
            f"Rank {dist.get_rank()} lost contact with another rank, whose own output gives the cause. "
            f"The same command resumes the run. ({str(error).splitlines()[0]})"
        ) from error


def cpu_traits(precision: Literal["auto", Precision]) -> Traits:
    return Traits("fp32" if precision == "auto" else precision, channels_last=True, optimizer_options={"fused": True})


class EagerBackend:
    """The CPU's backend, and all that a GPU's shares with it."""

    def __init__(self, device: torch.device, traits: Traits, description: str, interrupted: Callable[[], bool]) -> None:
        self.device, self.traits, self.description = device, traits, description
        self._interrupted = interrupted
        self._distributed = dist.is_initialized()
        self.rank = dist.get_rank() if self._distributed else 0
        self.replicas = dist.get_world_size() if self._distributed else 1

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Decoders produce interleaved channels, so this layout makes their output one plain copy.
        order = (0, 1, 3, 4, 2) if len(shape) == 5 else tuple(range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=dtype, pin_memory=self.device.type == "cuda")

    def place(self, batch: Batch) -> Batch:
        return batch

    def constant(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32)

    def seed(self, value: int) -> None:
        torch.default_generator.manual_seed(value)

    def autocast(self) -> AbstractContextManager[Any]:
        precision = self.traits.precision
        return nullcontext() if precision == "fp32" else torch.autocast(self.device.type, DTYPES[precision])

    def replicate(self, module: nn.Module) -> "_Alone | _DataParallel":
        return _DataParallel(module, self.replicas) if self._distributed else _Alone(module)

    def group(self, size: int) -> "_Group":
        mine, _ = dist.new_subgroups(size)
        return _Group(size, torch.arange(size, device=self.device) == self.rank % size, mine)

    def sum(self, tensor: Tensor) -> Tensor:
        return _all_reduce(tensor, None) if self._distributed else tensor

    def gather(self, tensor: Tensor) -> Tensor:
        if not self._distributed:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self.replicas)]
        dist.all_gather(parts, tensor.contiguous())
        return torch.cat(parts)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        if not self._distributed:
            return
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)

    def end_step(self) -> None:
        """Nothing is deferred."""

    def peak_bytes(self) -> int | None:
        return None

    def interrupted(self) -> bool:
        return self._interrupted()


def _all_reduce(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


@dataclass
class _Group:
    size: int
    slot: Tensor
    members: Any

    def sum(self, tensor: Tensor) -> Tensor:
        return _all_reduce(tensor, self.members)


class _Alone:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, batch: Batch) -> Tensor:
        return self._module(batch)

    def micro_step(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def finish(self) -> None:
        """One replica's gradient is already the sum."""


class _DataParallel:
    """DDP, which overlaps the reduction with the last micro-batch's backward pass."""

    def __init__(self, module: nn.Module, replicas: int) -> None:
        self._replicas = replicas
        # Buffers are equal by construction. Newer torch has another name for the switch.
        parallel = nn.parallel.DistributedDataParallel
        renamed = "forward_sync_buffers" in inspect.signature(parallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._module = parallel(module, init_sync=False, **options)

    def __call__(self, batch: Batch) -> Tensor:
        return self._module(batch)

    def micro_step(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._module.no_sync()

    def finish(self) -> None:
        gradients = [parameter.grad for parameter in self._module.parameters() if parameter.grad is not None]
        torch._foreach_mul_(gradients, self._replicas)  # DDP averages.
