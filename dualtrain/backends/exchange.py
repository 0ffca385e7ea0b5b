"""Small Python values between replicas, over any backend's `gather`."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dualtrain.backends.protocol import Backend
from dualtrain.errors import RunError, UserError


def gather_json(backend: Backend, value: Any) -> list[Any]:
    """Every replica's value, in rank order."""
    text = json.dumps(value).encode()
    if backend.replicas == 1:
        return [json.loads(text)]
    longest = int(backend.gather(backend.constant([len(text)])).cpu().max())
    # Powers of two keep the number of shapes, and so of compiled graphs, small.
    padded = text.ljust(max(4096, 2 ** longest.bit_length()))
    words = torch.from_numpy(np.frombuffer(padded, np.int32).copy()).to(backend.device)
    return [json.loads(row.tobytes()) for row in backend.gather(words[None]).cpu().numpy()]


def on_writer(backend: Backend, work: Callable[[], Any]) -> Any:
    """Rank 0 does the work. Every replica waits for it, and gets its result, as JSON, or its error."""
    try:
        outcome = {"result": work() if backend.rank == 0 else None}
    except (UserError, RunError) as error:
        gather_json(backend, {"error": str(error), "by_user": isinstance(error, UserError)})
        raise
    outcome = gather_json(backend, outcome)[0]
    if "error" in outcome:
        raise (UserError if outcome["by_user"] else RunError)(outcome["error"])
    return outcome["result"]


def on_writer_at_length(backend: Backend, work: Callable[[Callable[[], bool]], Any]) -> Any:
    """Run work on the writing replica, as `on_writer` does, though it may outlast a collective's timeout.

    It must call its argument every few seconds, which tells it whether any replica was asked to stop.
    """

    def exchange(done: bool) -> tuple[bool, bool]:
        dones, stops = zip(*gather_json(backend, [done, backend.interrupted()]), strict=True)
        return dones[0], any(stops)

    def patient_work() -> Any:
        try:
            return work(lambda: exchange(False)[1])
        finally:
            exchange(True)

    while backend.rank != 0 and not exchange(False)[0]:
        pass
    return on_writer(backend, patient_work)
