"""Prefetching: each micro-batch is copied to the device while the one before it is at work."""

import time
from collections.abc import Generator, Iterator

from torch.profiler import record_function

from dualtrain.backends.protocol import Backend
from dualtrain.loading.batch import Batch
from dualtrain.loading.loader import Loader
from dualtrain.loading.requests import TrainingRequests
from dualtrain.loading.sampler import Share

WAITING = "waiting for data"


class Prefetcher:
    def __init__(self, backend: Backend, loader: Loader, requests: TrainingRequests, total_steps: int) -> None:
        self._backend, self._loader, self._requests, self._total_steps = (
            backend,
            loader,
            requests,
            total_steps,
        )
        self._stream: Generator[Batch, None, None] | None = None
        self._ahead: Batch | None = None
        self._expected: tuple[int, int] | None = None
        self._waited = 0.0

    def take_waited(self) -> float:
        """The seconds spent waiting for the loader since the last call."""
        waited, self._waited = self._waited, 0.0
        return waited

    def step(self, step: int, micro_batch: int, accumulation: int) -> Iterator[Batch]:
        """Any step may be asked for at any time, as when one is redone; in sequence nothing is read twice."""
        if self._expected != (step, micro_batch):
            self.close()
            share = Share(self._backend.rank, self._backend.replicas, micro_batch)
            self._stream = self._loader.batches(self._requests.between(step, self._total_steps, share))
            self._advance()
        self._expected = None
        for _ in range(accumulation):
            assert self._ahead is not None
            yield self._ahead
            self._advance()
        self._expected = (step + 1, micro_batch)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = self._ahead = self._expected = None

    def _advance(self) -> None:
        assert self._stream is not None
        started = time.perf_counter()
        with record_function(WAITING):
            batch = next(self._stream, None)
        self._waited += time.perf_counter() - started
        self._ahead = None if batch is None else self._backend.place(batch)
