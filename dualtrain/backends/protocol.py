"""What the rest of dualtrain may ask of a device. A new backend implements `Launcher` and `Backend`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from dualtrain.layers.sync_batchnorm import ReplicaGroup
from dualtrain.loading.batch import Batch
from dualtrain.recipe.schema import Precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Result = TypeVar("Result")


@dataclass(frozen=True)
class Traits:
    """How a device likes its work. Other modules branch on these, never on a device's name."""

    precision: Precision
    lazy: bool = False
    """Work is traced into graphs: shapes must repeat, and reading a value stalls the device."""
    channels_last: bool = False
    resample_dtype: torch.dtype = torch.float32
    sparse_resampling: bool = False
    optimizer_options: Mapping[str, bool] = field(default_factory=dict)
    """Given to the optimizers that take them."""
    biased_norm_variance: bool = False
    """The native BatchNorm kernel records the biased variance."""
    frozen_norm_backward: bool = True
    """The native BatchNorm kernel has a backward pass in evaluation mode."""
    sync_batch_norm_kernels: bool = False
    """BatchNorm's kernels come in halves, between which replicas can exchange their sums."""
    wide_norms: bool = False
    """Autocast runs layer norm, group norm, softmax and sums in fp32."""
    fused_attention: bool = True
    compiles: bool = False
    """Inductor builds kernels for it."""
    gpu: bool = False
    """It has CUDA graphs and cuDNN's search, and a long run tries them unasked."""


@dataclass(frozen=True)
class Target:
    """Hardware as the planner sees it, whether or not it is present."""

    name: str
    replicas: int
    capacity_bytes: int
    """What one replica may allocate."""
    traits: Traits
    overhead_share: float = 0.0
    overhead_bytes: int = 0
    """Fragmentation, workspaces and padding: a share of the tensors' bytes, and a fixed amount."""
    flops_per_byte: float = 100.0
    """The arithmetic that takes as long as moving one byte."""
    process_bytes: int = 1_000_000_000
    """Host RAM that a replica takes for Python, torch and the device's runtime."""
    shares_host_memory: bool = False

    def predicted_bytes(self, tensor_bytes: int) -> int:
        return int(tensor_bytes * (1 + self.overhead_share)) + self.overhead_bytes

    def tensor_budget(self, budget_bytes: int) -> int:
        return int((budget_bytes - self.overhead_bytes) / (1 + self.overhead_share))


class Replicated(Protocol):
    """A module whose gradients are summed over all replicas, once per optimizer step."""

    def __call__(self, batch: Batch, **options: Any) -> Tensor: ...

    def micro_step(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds both the forward and the backward pass of a micro-batch."""
        ...

    def finish(self) -> None:
        """Finish summing the gradients over the replicas. After this, every `.grad` holds the sum."""
        ...


class Backend(Protocol):
    """One replica's view of the hardware. All replicas call the collectives and `end_step` alike."""

    traits: Traits
    description: str
    device: torch.device
    rank: int
    replicas: int

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """An empty host tensor in the memory and layout that `place` copies fastest."""
        ...

    def place(self, batch: Batch) -> Batch: ...

    def constant(self, values: Sequence[float]) -> Tensor:
        """Host numbers as float32 data on the device, without waiting for it."""
        ...

    def seed(self, value: int) -> None: ...

    def autocast(self) -> AbstractContextManager[Any]: ...

    def recompute(self, function: Callable[..., Any], *args: Any, keep_products: bool = False) -> Any:
        """Call `function`, and call it again in the backward pass, with the same random numbers.

        Nothing is kept in between but `args` and, if asked, the results of convolutions and matrix products.
        """
        ...

    def compile(self, function: Callable[..., Any], recompute_norms: bool = False) -> Callable[..., Any]:
        """Compile a function. With `recompute_norms` it keeps little but the results of convolutions and products."""
        ...

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `work` as a graph. The result launches its kernels again, on the same tensors and with no Python.

        Capturing may itself run `work`. Its memory is held for as long as the result is.
        """
        ...

    def replayed(self, function: Callable[..., Tensor], state: Sequence[Tensor], title: str) -> Callable[..., Tensor]:
        """A function of tensors that does the same at each call. A lazy device may trace it only now and then.

        Beside its arguments it reads nothing that changes but `state`, which it may change in place.
        """
        ...

    def search_kernels(self, search: bool) -> None:
        """Whether the device's library times its kernels for each new shape, within `limit_memory`."""
        ...

    def alone(self) -> "Launcher":
        """What gives another process this device, with no other replicas."""
        ...

    def adapt(self, model: nn.Module) -> None:
        """Put this device's own kernels in place of torch's. Names, state and results stay as they are."""
        ...

    def replicate(self, module: nn.Module, captured: bool = False) -> Replicated: ...

    def group(self, size: int) -> ReplicaGroup: ...

    def silent_groups(self) -> AbstractContextManager[Any]:
        """A context in which replicas exchange nothing.

        It is for a pass whose results are thrown away, so that no replica waits for one that fails in it.
        """
        ...

    def sum(self, tensor: Tensor) -> Tensor: ...

    def gather(self, tensor: Tensor) -> Tensor:
        """All replicas' tensors, joined along the first axis in rank order, ready to be read."""
        ...

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start a copy to the host. The result gives the tensor, without waiting for work that is queued later."""
        ...

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with those of rank 0."""
        ...

    def end_step(self) -> None:
        """Start whatever work has been traced but not yet run."""
        ...

    def target(self) -> Target: ...

    def limit_memory(self, budget_bytes: int) -> None:
        """Hand back what is cached, restart `peak_bytes`, and hold later allocations to the budget if possible."""
        ...

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def peak_bytes(self) -> int | None:
        """The most device memory held so far, if the device tells."""
        ...

    def energy_joules(self) -> float | None:
        """A counter of this device's energy, if it has one."""
        ...

    def interrupted(self) -> bool:
        """Whether a signal has asked this replica to stop."""
        ...


class Launcher(Protocol):
    def launch(self, replica: Callable[[Backend], Result]) -> Result:
        """Run `replica`, which must be picklable, on every device here, and return the first one's result."""
        ...
