"""The CPU's backend, and all that a GPU's shares with it."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from dualtrain.backends.eager.compiling import Inductor, compile_block, keep_compiled
from dualtrain.backends.eager.cpu import adapt_to_cpu
from dualtrain.backends.eager.groups import RankGroup, silence, sum_over_ranks
from dualtrain.backends.eager.replicating import Alone, DataParallel, SummedAfterwards
from dualtrain.backends.protocol import DTYPES, Launcher, Target, Traits
from dualtrain.backends.targets import cpu_target
from dualtrain.layers.checkpointing import recompute
from dualtrain.loading.batch import Batch
from dualtrain.system.cache import cache_folder
from dualtrain.system.cgroups import lanes

_OUT_OF_MEMORY = (
    "can't allocate memory",
    ": out of memory",
    "_STATUS_ALLOC_FAILED",
    "unable to find an engine",  # cuDNN, when no engine has room for its workspace
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "Cuda failure 2 'out of memory'",  # NCCL
    "Cuda failure 'out of memory'",
    "Failed to CUDA calloc",
    "NVML_SUCCESS == r INTERNAL ASSERT",  # torch, when it can't describe a full MIG slice
)


class EagerBackend:
    def __init__(
        self,
        device: torch.device,
        traits: Traits,
        description: str,
        interrupted: Callable[[], bool],
        cache_dir: str | None = None,
        alone: Launcher | None = None,
    ) -> None:
        self.device, self.traits, self.description = device, traits, description
        self._interrupted, self._cache_dir, self._alone = interrupted, cache_dir, alone
        self._distributed = dist.is_initialized()
        self.rank = dist.get_rank() if self._distributed else 0
        self.replicas = dist.get_world_size() if self._distributed else 1

    def stand_apart(self) -> None:
        """Make this backend work by itself, whatever ranks its process has joined."""
        self._distributed, self.rank, self.replicas = False, 0, 1

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Decoders produce interleaved channels, so this layout makes their output one plain copy.
        order = (0, 1, 3, 4, 2) if len(shape) == 5 else tuple(range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=dtype, pin_memory=self.device.type == "cuda")

    def place(self, batch: Batch) -> Batch:
        return batch

    def constant(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def seed(self, value: int) -> None:
        torch.default_generator.manual_seed(value)

    def autocast(self) -> AbstractContextManager[Any]:
        """The autocast context of a pass.

        Its cache is off, as in a recomputed block, so that both kinds of block share their compiled code.
        """
        if self.traits.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, DTYPES[self.traits.precision], cache_enabled=False)

    def recompute(self, function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any:
        return recompute(function, *args, keep_products=keep_products)

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        if self._cache_dir is not None:
            keep_compiled(cache_folder(self._cache_dir, "inductor"))
        return compile_block(function, Inductor(self.traits.channels_last, recompute_norms))

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The CPU has no launches to save."""
        return work

    def replayed(self, function: Callable[..., Tensor], state: Sequence[Tensor], title: str) -> Callable[..., Tensor]:
        return function

    def search_kernels(self, search: bool) -> None:
        """oneDNN has no search."""

    def alone(self) -> Launcher:
        assert self._alone is not None, "only a backend that a launcher has made can start another process"
        return self._alone

    def adapt(self, model: nn.Module) -> None:
        if self.description == "cpu":
            adapt_to_cpu(model, self.traits.precision)

    def replicate(self, module: nn.Module, captured: bool = False) -> Alone:
        if not self._distributed:
            return Alone(module)
        return SummedAfterwards(module) if captured else DataParallel(module)

    def group(self, size: int) -> RankGroup:
        return RankGroup.join(size, self.device)

    def silent_groups(self) -> AbstractContextManager[Any]:
        return silence()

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
        sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * lanes()
        return cpu_target(self.traits, self.replicas, psutil.virtual_memory().total // sharing)

    def limit_memory(self, budget_bytes: int) -> None:
        """The CPU's allocator has no limit to set."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)

    def peak_bytes(self) -> int | None:
        return None

    def energy_joules(self) -> float | None:
        return None

    def interrupted(self) -> bool:
        return self._interrupted()
