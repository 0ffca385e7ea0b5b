"""A plugin whose last replica runs out of memory whenever its micro-batch is above 2, in the words of real devices."""

import os

import torch

from dualtrain.training.fitting import FittedStep
from tests.support import mirroring, network  # noqa: F401  They register the transform and the model in each replica.

# By micro-batch: the step, and the error.
ON_A_TPU = {
    16: (0, ValueError("XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 17.1G of 15.7G")),
    8: (1, ValueError("Allocation (size=17179869184) would exceed memory (size=16909336576)")),
    4: (3, RuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 2.00G")),
}
ON_A_GPU = {
    16: (0, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
    8: (1, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
    4: (3, RuntimeError("CUDA error: out of memory")),
}
_call = FittedStep.__call__


def _call_or_fail(self, batches, *arguments):
    backend = self._backend

    def failing(micro_batch, accumulation):
        yield from batches(micro_batch, accumulation)
        step, error = (ON_A_TPU if backend.traits.lazy else ON_A_GPU).get(micro_batch, (None, None))
        is_wanted = micro_batch >= int(os.environ.get("FITS_BELOW", 0))
        if is_wanted and backend.rank == backend.replicas - 1 and step == self._state.progress.step:
            raise error

    return _call(self, failing, *arguments)


FittedStep.__call__ = _call_or_fail
