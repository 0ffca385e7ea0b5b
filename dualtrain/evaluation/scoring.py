"""The model's scores for a list of samples, each counted once, on any number of replicas."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.loading.batch import Batch
from dualtrain.loading.loader import Loader
from dualtrain.loading.order import Share
from dualtrain.loading.requests import scoring_requests
from dualtrain.training.stopping import Vote, cast


@dataclass(frozen=True)
class Scores:
    values: np.ndarray
    """Logits or features."""
    readable: np.ndarray


def score(
    network: Callable[[Batch], Tensor],
    backend: Backend,
    loader: Loader,
    samples: np.ndarray,
    inputs: np.ndarray | None,
    ballot: Callable[[], list[float]],
    should_stop: Callable[[list[Vote]], bool],
    micro_batch: int,
) -> Scores | None:
    """None if the replicas' votes cut it short. `should_stop` hears them after every pass."""
    rows = []
    with closing(_passes(network, backend, loader, samples, inputs, micro_batch, ballot)) as passes:
        for downloaded in passes:
            rows.append(downloaded().numpy())
            done = len(rows) * len(rows[-1]) >= len(samples)
            if should_stop(cast(rows[-1][:, 1 : 1 + len(Vote)].sum(0))) and not done:
                return None
    table = np.concatenate(rows)[: len(samples)]
    return Scores(table[:, 1 + len(Vote) :], table[:, 0] > 0)


def _passes(
    network: Callable[[Batch], Tensor],
    backend: Backend,
    loader: Loader,
    samples: np.ndarray,
    inputs: np.ndarray | None,
    micro_batch: int,
    ballot: Callable[[], list[float]],
) -> Generator[Callable[[], Tensor], None, None]:
    """Rows of weight, votes and outputs. Each pass is handed over once the next has been started."""
    share = Share(backend.rank, backend.replicas, micro_batch)
    requests = scoring_requests(samples, loader.framing, loader.source.shapes.sizes, share, inputs)
    previous = None
    with closing(loader.batches(requests)) as batches:
        for batch in map(backend.place, batches):
            with torch.no_grad():
                votes = backend.constant(ballot()).expand(micro_batch, -1)
                rows = torch.cat([batch.weights[:, None], votes, network(batch)], dim=1)
            del votes
            gathered = backend.download(backend.gather(rows))
            if previous is not None:
                yield previous
            previous = gathered
    if previous is not None:
        yield previous
