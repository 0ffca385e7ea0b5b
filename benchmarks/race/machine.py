"""The machine that races: its cores, its device, and the rates that the device reaches."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.race.heat import Heat
from benchmarks.race.workloads import Workload
from benchmarks.traffic.roofline import Card
from dualtrain.backends.protocol import DTYPES
from dualtrain.backends.targets import cuda_traits

CACHE = Path("~/.cache/dualtrain/race")
_COPIED_BYTES = 2**29  # Far more than any cache holds.
_MATRIX_SIDES = {"cuda": 8192, "cpu": 1536}
_TURNS = 5


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    precision: str
    cores: tuple[int, ...]

    @classmethod
    def held_to(cls, cores: int | None) -> "Machine":
        """From here on, this process and those that it starts have only so many cores."""
        kept = tuple(sorted(os.sched_getaffinity(0))[:cores])
        os.sched_setaffinity(0, kept)
        torch.set_num_threads(min(torch.get_num_threads(), len(kept)))
        if not torch.cuda.is_available():
            return cls("cpu", "CPU", "fp32", kept)
        precision = cuda_traits("auto", torch.cuda.get_device_capability()[0]).precision
        return cls("cuda", torch.cuda.get_device_name(), precision, kept)

    def __str__(self) -> str:
        return f"{self.name}, {len(self.cores)} cores, {self.precision}, torch {torch.__version__}"

    def sized(self, workload: Workload) -> Workload:
        return workload if self.device == "cuda" else workload.for_cpu()

    def heat(self, workload: Workload, folder: Path, cache: Path) -> Heat:
        """Its data is in folder/data, and its output goes beside that."""
        places = str(folder / "data"), str(folder)
        return Heat(workload, *places, self.device, self.precision, len(self.cores), cache=str(cache.expanduser()))

    def measure_card(self) -> Card:
        """A large copy, and large matrix products in this precision and in fp32."""
        card = Card(self._copy_rate(), self._matrix_rate(DTYPES[self.precision]), self._matrix_rate(torch.float32))
        torch.cuda.empty_cache()
        return card

    def _copy_rate(self) -> float:
        source, copy = torch.ones(2, _COPIED_BYTES // 4, device=self.device)
        return 2 * _COPIED_BYTES / self._best_seconds(lambda: copy.copy_(source))

    def _matrix_rate(self, dtype: torch.dtype) -> float:
        side = _MATRIX_SIDES[self.device]
        left, right = torch.randn(2, side, side, device=self.device, dtype=dtype)
        return 2 * side**3 / self._best_seconds(lambda: left @ right)

    def _best_seconds(self, work: Callable[[], object]) -> float:
        """A GPU does the work several times in a row, so that launching and waiting hardly count."""
        wait, count = (torch.cuda.synchronize, 4) if self.device == "cuda" else (lambda: None, 1)
        seconds = []
        for _ in range(_TURNS):
            wait()
            started = time.perf_counter()
            for _ in range(count):
                work()
            wait()
            seconds.append((time.perf_counter() - started) / count)
        return min(seconds)
