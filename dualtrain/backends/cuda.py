"""What an NVIDIA GPU adds to the eager backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from dualtrain.backends.eager import EagerBackend
from dualtrain.backends.protocol import Traits
from dualtrain.data.batch import Batch
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Precision


def cuda_traits(precision: Literal["auto", Precision], capability: int) -> Traits:
    if precision == "auto":
        precision = "bf16" if capability >= 8 else "fp16"  # Older cards only emulate bf16.
    tensor_cores = capability >= 7 and precision != "fp32"
    return Traits(
        precision,
        channels_last=tensor_cores,
        resample_dtype=torch.float16 if tensor_cores else torch.float32,
        optimizer_options={"fused": True},
    )


@contextmanager
def tuned_for(precision: Precision) -> Iterator[None]:
    """Shapes are fixed, so cuDNN's search pays. fp32 means fp32 on every card, so it forgoes TF32."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = True, precision != "fp32"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before


class CudaBackend(EagerBackend):
    def __init__(
        self, device: torch.device, precision: Literal["auto", Precision], interrupted: Callable[[], bool]
    ) -> None:
        try:
            card = torch.cuda.get_device_properties(device)
            (torch.ones(1, device=device) + 1).item()
        except RuntimeError as error:
            raise UserError(
                f"The GPU can't run a kernel of torch {torch.__version__}: {str(error).splitlines()[0]}. "
                "Install a build of torch that supports this card, or set hardware.backend=cpu."
            ) from None
        super().__init__(device, cuda_traits(precision, card.major), f"cuda ({card.name})", interrupted)
        self._uploads = torch.cuda.Stream(device)
        torch.cuda.reset_peak_memory_stats(device)

    def place(self, batch: Batch) -> Batch:
        """The copy runs on its own stream, beside the work that is already queued."""
        compute = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._uploads):
            placed = batch.map(lambda tensor: tensor.to(self.device, non_blocking=True))
        compute.wait_stream(self._uploads)
        for tensor in placed:
            tensor.record_stream(compute)
        return placed

    def constant(self, values: Sequence[float]) -> Tensor:
        return super().constant(values).pin_memory().to(self.device, non_blocking=True)

    def seed(self, value: int) -> None:
        torch.cuda.default_generators[self.device.index].manual_seed(value)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)
