"""The ways in which a model's gradients are summed over ranks."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dualtrain.loading.batch import Batch


class Alone:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, batch: Batch, **options: Any) -> Tensor:
        return self._module(batch, **options)

    def micro_step(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def finish(self) -> None:
        """One replica's gradient is already the sum."""

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._module.parameters() if parameter.grad is not None]


class SummedAfterwards(Alone):
    """One reduction after the last pass, since a replayed pass runs none of DDP's hooks."""

    def finish(self) -> None:
        gradients = self._gradients()
        total = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(total)
        parts = total.split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, [part.view(like.shape) for part, like in zip(parts, gradients, strict=True)])


class DataParallel(Alone):
    """DDP, which overlaps the reduction with the last micro-batch's backward pass."""

    _module: nn.parallel.DistributedDataParallel

    def __init__(self, module: nn.Module) -> None:
        # Buffers are equal by construction. Newer torch has another name for the switch.
        parallel = nn.parallel.DistributedDataParallel
        renamed = "forward_sync_buffers" in inspect.signature(parallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        super().__init__(parallel(module, init_sync=False, **options))

    def micro_step(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._module.no_sync()

    def finish(self) -> None:
        torch._foreach_mul_(self._gradients(), dist.get_world_size())  # DDP averages.
