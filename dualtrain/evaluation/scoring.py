"""The model's scores for a list of samples, each counted once, on any number of replicas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.loading.batch import Batch
from dualtrain.loading.loader import Loader, Request
from dualtrain.loading.requests import scoring_requests
from dualtrain.loading.sampler import Share

_Passes = Iterator[tuple[bool, Tensor, Tensor]]
"""Whether each ends its samples, their weights, and their outputs."""


@dataclass(frozen=True)
class Scores:
    values: np.ndarray
    """Logits or features."""
    readable: np.ndarray
    masks: dict[int, np.ndarray] = field(default_factory=dict)
    """For some samples, the true and the predicted mask in small."""


Scorer = Callable[..., Scores | None]
"""A function that is called as `score` is."""


def score(
    network: Callable[..., Tensor],
    backend: Backend,
    loader: Loader,
    samples: np.ndarray,
    inputs: np.ndarray | None,
    micro_batch: int,
    flags: Callable[[], list[float]] | None = None,
    should_stop: Callable[[Sequence[float]], bool] = any,
    carried_width: int = 0,
) -> Scores | None:
    """Run the network on the samples. None if that was cut short, by default when any replica is interrupted.

    After every pass, `should_stop` is given the sums of the replicas' `flags`. For all of a bag, `network` also takes
    and gives `carried_width` columns, and on an eager device takes `pools`, as `Network` does.
    """
    flags, share = flags or (lambda: [float(backend.interrupted())]), Share(backend.rank, backend.replicas, micro_batch)
    requests = scoring_requests(samples, loader.cropping, loader.source.shapes.sizes, share, inputs)
    bag, first = loader.source.shapes.bag, 2 + len(flags())
    whole, by_replica = bool(bag and bag.scores_all), [list[np.ndarray]() for _ in range(backend.replicas)]
    with closing(loader.chunks(requests, whole)) as chunks:
        split = whole and loader.splits_bags
        outputs = _in_chunks(network, backend, chunks, carried_width) if split else passes_of(network, backend, chunks)
        for downloaded in gathered(outputs, backend, flags):
            rows = downloaded().numpy()
            for kept, own in zip(by_replica, np.split(rows, backend.replicas), strict=True):
                kept += [own] * bool(own[0, 0])
            stops = should_stop(rows[:, 2:first].sum(0).tolist())
            if min(map(len, by_replica)) == share.passes(len(samples)):
                break
            if stops:
                return None
    table = np.concatenate(equally_wide([own for each in zip(*by_replica, strict=True) for own in each]))
    return Scores(table[: len(samples), first:], table[: len(samples), 1] > 0)


def equally_wide(tables: list[np.ndarray]) -> list[np.ndarray]:
    """With zeros after the narrower ones. Outputs for each image of a bag are as wide as its padded length."""
    width = max(each.shape[1] for each in tables)
    return [each if each.shape[1] == width else np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in tables]


def passes_of(network: Callable[..., Tensor], backend: Backend, chunks: Iterator[tuple[Batch, Request]]) -> _Passes:
    for host, _ in chunks:
        batch = backend.place(host)
        with torch.no_grad():
            outputs = network(batch)
        yield True, batch.weights, outputs


def _in_chunks(
    network: Callable[..., Tensor], backend: Backend, chunks: Iterator[tuple[Batch, Request]], width: int
) -> _Passes:
    """XLA needs the same work of all replicas. So one whose bags were shorter repeats its last pass, to no end."""
    state, begins, batch, outputs = None, True, None, None
    for chunk in chain(chunks, repeat(None) if backend.replicas > 1 else ()):
        batch = batch if chunk is None else backend.place(chunk[0])
        assert batch is not None
        if state is None:
            state = backend.constant([0.0] * len(batch.weights) * (1 + width)).view(-1, 1 + width)
        with torch.no_grad():
            state = torch.where(backend.constant([begins, 0])[:1] > 0, 0, state)
            faults, ends = state[:, 0] + (1 - batch.weights), chunk is not None and chunk[1].last
            if ends or outputs is None or backend.traits.lazy:
                both = network(batch, state[:, 1:])
                carried, outputs = both[:, :width], both[:, width:]
            else:  # These outputs would not count, and a sequence head over the whole bag is costly.
                carried = network(batch, state[:, 1:], pools=False)
            state = torch.cat([faults[:, None], carried], 1)
        begins = chunk is None or ends
        yield ends, (faults == 0).float(), outputs


def gathered(passes: _Passes, backend: Backend, flags: Callable[[], list[float]]) -> Iterator[Callable[[], Tensor]]:
    """Rows of whether they count, weight, flags and outputs. A pass is handed over once the next has begun."""
    previous = None
    for counts, weights, outputs in passes:
        raised = backend.constant([counts, *flags()]).expand(len(weights), -1)
        rows = torch.cat([raised[:, :1], weights[:, None], raised[:, 1:], outputs.flatten(1)], dim=1)
        del raised, weights, outputs
        downloaded = backend.download(backend.gather(rows))
        if previous is not None:
            yield previous
        previous = downloaded
    if previous is not None:
        yield previous
