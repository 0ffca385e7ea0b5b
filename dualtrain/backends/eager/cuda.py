"""What an NVIDIA GPU adds to the eager backend."""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.eager.tf32 import exact_as
from dualtrain.backends.protocol import Launcher, Target
from dualtrain.backends.targets import cuda_target, cuda_traits
from dualtrain.console import warn_of_change
from dualtrain.errors import UserError
from dualtrain.loading.batch import Batch
from dualtrain.recipe.schema import Precision

_LATE_LIBRARY_BYTES = 500_000_000  # cuDNN, cuBLAS and NCCL load kernels and buffers outside torch's allocator.
_WARM_UP_VALUES = (1, 2**22)  # NCCL takes other algorithms, with buffers of their own, for small and large tensors.


@contextmanager
def tuned_for(precision: Precision) -> Iterator[None]:
    """fp32 means fp32 on every card, so it forgoes TF32."""
    cudnn = torch.backends.cudnn
    searched, cudnn.benchmark = cudnn.benchmark, False
    _grow_one_segment()
    try:
        with exact_as(precision):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        cudnn.benchmark = searched


def _grow_one_segment() -> None:
    """So that freed blocks of any size can be reused and the prediction holds. WSL2's driver may refuse to map it."""
    is_users_choice = {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & os.environ.keys()
    if is_users_choice or "microsoft" in platform.release().lower():
        return
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    if configure := newer or getattr(torch.cuda.memory, "_set_allocator_settings", None):
        configure("expandable_segments:True")
    else:
        warn_of_change("torch", "memory may fragment: set PYTORCH_ALLOC_CONF=expandable_segments:True")


class CudaBackend(EagerBackend):
    def __init__(
        self,
        device: torch.device,
        precision: Literal["auto", Precision],
        interrupted: Callable[[], bool],
        cache_dir: str | None,
        alone: Launcher,
    ) -> None:
        try:
            card = torch.cuda.get_device_properties(device)
            (torch.ones(1, device=device) + 1).item()
        except RuntimeError as error:
            raise UserError(
                f"The GPU can't run a kernel of torch {torch.__version__}: {str(error).splitlines()[0]}. "
                "Install a build of torch that supports this card, or set hardware.backend=cpu."
            ) from None
        super().__init__(
            device, cuda_traits(precision, card.major), f"cuda ({card.name})", interrupted, cache_dir, alone
        )
        self._uploads, self._capturing = torch.cuda.Stream(device), torch.cuda.Stream(device)
        torch.cuda.reset_peak_memory_stats(device)

    def warm_up_collectives(self) -> None:
        """NCCL allocates a collective's buffers on its first use. That must come before free memory is measured."""
        for size in _WARM_UP_VALUES if self.replicas > 1 else ():
            values = torch.zeros(size, device=self.device)
            self.sum(values)
            self.gather(values)
            self.broadcast([values])

    def place(self, batch: Batch) -> Batch:
        """The copy runs on its own stream, beside the work that is already queued."""
        compute = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._uploads):
            placed = batch.map(lambda tensor: tensor.to(self.device, non_blocking=True))
        compute.wait_stream(self._uploads)
        for tensor in placed.tensors():
            tensor.record_stream(compute)
        return placed

    def constant(self, values: Sequence[float]) -> Tensor:
        return super().constant(values).pin_memory().to(self.device, non_blocking=True)

    def seed(self, value: int) -> None:
        torch.cuda.default_generators[self.device.index].manual_seed(value)

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # A first run compiles, searches, and makes the libraries' workspaces, which belong to a stream.
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        with torch.cuda.stream(self._capturing):
            work()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog goes on asking the driver from its own thread.
        with torch.cuda.graph(graph, stream=self._capturing, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def search_kernels(self, search: bool) -> None:
        torch.backends.cudnn.benchmark = search

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record(torch.cuda.current_stream(self.device))

        def wait() -> Tensor:
            copied.synchronize()
            return copy.clone()  # Pinned memory is too scarce to hold a whole validation's rows.

        return wait

    def target(self) -> Target:
        free, _ = torch.cuda.mem_get_info(self.device)
        capacity = free + torch.cuda.memory_reserved(self.device) - _LATE_LIBRARY_BYTES
        return cuda_target(torch.cuda.get_device_name(self.device), self.traits, self.replicas, capacity)

    def limit_memory(self, budget_bytes: int) -> None:
        total = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget_bytes / total), self.device)

    def peak_bytes(self) -> int:
        """The allocator's peak, without its cache of free blocks, which it gives up when it reaches the budget."""
        return torch.cuda.max_memory_allocated(self.device)

    def energy_joules(self) -> float | None:
        """The energy that the card has used. None before Volta, or without nvidia-ml-py."""
        try:
            import pynvml
        except ImportError:
            return None
        try:
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self.device).uuid}")
            return pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1000
        except pynvml.NVMLError:
            return None
