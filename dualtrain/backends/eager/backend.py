"""CUDA with NCCL and the CPU with gloo, alone or under `accelerate launch` and `torchrun`."""

import atexit
import gc
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import psutil
import torch
import torch.distributed as dist
import torch.distributed.nn  # Loaded after joining, as by DDP, its default arguments would hold the group for ever.
from torch import Tensor, nn

from dualtrain.backends.eager.compiling import Inductor, compile_block, keep_compiled
from dualtrain.backends.eager.cpu import keeping_freed_memory
from dualtrain.backends.eager.groups import RankGroup, forget_groups, sum_over_ranks
from dualtrain.backends.eager.nccl import prepare_nccl
from dualtrain.backends.eager.recompute import recompute
from dualtrain.backends.eager.replicating import Alone, DataParallel, SummedAfterwards
from dualtrain.backends.processes.signals import exit_with_launcher, stop_requests
from dualtrain.backends.protocol import DTYPES, Backend, Result, Target, Traits
from dualtrain.backends.targets import cpu_target, cpu_traits
from dualtrain.errors import RunError, UserError
from dualtrain.loading.batch import Batch
from dualtrain.recipe.schema import Precision
from dualtrain.storage.cache import cache_folder

_FAREWELL_SECONDS = 20


@dataclass(frozen=True)
class EagerLauncher:
    """The processes already exist, so launching is joining them."""

    kind: str
    precision: Literal["auto", Precision]
    cache_dir: str | None = None
    """Where compiled code is kept."""
    card: int | None = None
    """For a process by itself. By default, torch's current one."""

    def launch(self, replica: Callable[[Backend], Result]) -> Result:
        with stop_requests() as stop, ExitStack() as settings:
            device = self._join()
            backend: Backend
            if device.type == "cuda":
                from dualtrain.backends.eager.cuda import CudaBackend, tuned_for

                backend = CudaBackend(device, self.precision, stop.is_set, self.cache_dir)
                settings.enter_context(tuned_for(backend.traits.precision))
            else:
                backend = EagerBackend(device, cpu_traits(self.precision), "cpu", stop.is_set, self.cache_dir)
                settings.enter_context(keeping_freed_memory())
            with _lost_rank_as_error():
                return replica(backend)

    def _join(self) -> torch.device:
        if self.card is not None:
            torch.cuda.set_device(self.card)
        if "LOCAL_RANK" not in os.environ and "RANK" not in os.environ:
            return torch.device("cuda", torch.cuda.current_device()) if self.kind == "cuda" else torch.device("cpu")
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.kind == "cuda" and ranks_here > torch.cuda.device_count():
            raise UserError(f"{ranks_here} processes were launched for {torch.cuda.device_count()} GPUs: use fewer.")
        if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
            exit_with_launcher(os.getppid())
            _check_launcher_answers()
        os.environ["USE_TORCH_XLA"] = "0"  # Or accelerate takes XLA wherever torch_xla is installed.
        from accelerate import PartialState

        if self.kind == "cuda":
            prepare_nccl()
        state = PartialState(cpu=self.kind == "cpu", backend="gloo" if self.kind == "cpu" else "nccl")
        atexit.register(_leave, state.destroy_process_group)
        return state.device if self.kind == "cuda" else torch.device("cpu")


def _check_launcher_answers() -> None:
    """One that was killed while this process started would be waited for, for half an hour."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        socket.create_connection(address, _FAREWELL_SECONDS).close()
    except ConnectionRefusedError:
        raise RunError(f"The launcher at {address[0]}:{address[1]} has ended. Run the same command again.") from None
    except OSError:
        pass  # torch's own connection tries again, and says what is wrong.


def _leave(destroy_process_group: Callable[[], None]) -> None:
    # After a fault NCCL may wait for ranks that never come, and the launcher acts only once a process has ended.
    signal.alarm(_FAREWELL_SECONDS)
    # Garbage such as DDP would keep the groups' threads running, and one that frees a tensor while the interpreter
    # ends aborts the process. It goes first: as a group's last owner, it would join those threads holding the GIL.
    forget_groups()
    gc.unfreeze()
    gc.collect()
    destroy_process_group()
    signal.alarm(0)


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


class EagerBackend:
    """The CPU's backend, and all that a GPU's shares with it."""

    def __init__(
        self,
        device: torch.device,
        traits: Traits,
        description: str,
        interrupted: Callable[[], bool],
        cache_dir: str | None = None,
    ) -> None:
        self.device, self.traits, self.description = device, traits, description
        self._interrupted, self._cache_dir = interrupted, cache_dir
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

    def recompute(self, function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any:
        return recompute(function, *args, keep_products=keep_products)

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        if self._cache_dir is not None:
            keep_compiled(cache_folder(self._cache_dir, "inductor"))
        return compile_block(function, Inductor(self.traits.channels_last, recompute_norms))

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The CPU has no launches to save."""
        return work

    def search_kernels(self, search: bool) -> None:
        """oneDNN has no search."""

    def alone(self) -> EagerLauncher:
        return EagerLauncher(self.device.type, self.traits.precision, self._cache_dir, self.device.index)

    def replicate(self, module: nn.Module, captured: bool = False) -> Alone:
        if not self._distributed:
            return Alone(module)
        return SummedAfterwards(module) if captured else DataParallel(module)

    def group(self, size: int) -> RankGroup:
        return RankGroup.join(size, self.device)

    def sum(self, tensor: Tensor) -> Tensor:
        return sum_over_ranks(tensor, self.replicas) if self._distributed else tensor

    def gather(self, tensor: Tensor) -> Tensor:
        if not self._distributed:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self.replicas)]
        dist.all_gather(parts, tensor.contiguous())
        return torch.cat(parts)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return tensor.cpu

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        if not self._distributed:
            return
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)

    def end_step(self) -> None:
        """Nothing is deferred."""

    def target(self) -> Target:
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cpu_target(self.traits, self.replicas, psutil.virtual_memory().total // ranks_here)

    def limit_memory(self, budget_bytes: int) -> None:
        """The CPU's allocator has no limit to set."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)

    def peak_bytes(self) -> int | None:
        return None

    def energy_joules(self) -> float | None:
        return None

    def interrupted(self) -> bool:
        return self._interrupted()
