"""What one replica asks of the loader, for training and for scoring."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dualtrain.data.framing import Framing
from dualtrain.data.loader import Request
from dualtrain.data.order import SampleOrder, Share


@dataclass(frozen=True)
class TrainingRequests:
    order: SampleOrder
    framing: Framing
    sizes: np.ndarray
    targets: np.ndarray
    seed: int

    def between(self, first_step: int, last_step: int, share: Share) -> Iterator[Request]:
        for step in range(first_step, last_step):
            batch = self.order.batch(step)
            windows = self.framing.augmented(self.sizes[batch], self.seed, step, np.arange(len(batch)))
            for index in range(share.passes(len(batch))):
                mine = share.positions(index)
                yield Request(batch[mine], windows[mine], self.targets[batch[mine]], np.ones(len(mine), bool))


def scoring_requests(samples: np.ndarray, framing: Framing, sizes: np.ndarray, share: Share) -> Iterator[Request]:
    """Every sample once over all replicas. The last pass is filled up, so that shapes stay fixed."""
    for index in range(share.passes(len(samples))):
        positions = share.positions(index)
        mine = samples[positions.clip(max=len(samples) - 1)]
        yield Request(mine, framing.centred(sizes[mine]), np.zeros_like(mine), positions < len(samples))
