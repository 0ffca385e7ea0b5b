"""What lets real replicas run on XLA's CPU device. None of it is active on a TPU."""

import os
import threading
from collections.abc import Callable
from typing import Any


def is_rehearsal() -> bool:
    return os.environ.get("PJRT_DEVICE") == "CPU"


def rehearsal_environment() -> dict[str, str]:
    devices = int(os.environ.get("CPU_NUM_DEVICES", 1))
    return {
        "PJRT_CPU_ASYNC_CLIENT": "0",  # Otherwise the collectives abort.
        # A replica that waits in a collective blocks a thread of each of these pools.
        "XLA_THREAD_POOL_SIZE": str(max(32, 4 * devices)),
        "NPROC": str(max(16, 2 * devices)),
        "OMP_NUM_THREADS": "1",
    }


class Lockstep:
    """Collectives meet only within one executable, so one replica compiles it and the others reuse it.

    The replicas are threads. Each unpickled copy of this object is shared by those of one process.
    """

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._lock, self._barrier = threading.Lock(), threading.Barrier(replicas)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lockstep, (self._replicas,)

    def run(self, sync: Callable[[], None]) -> None:
        self._barrier.wait()
        with self._lock:
            sync()
        self._barrier.wait()
