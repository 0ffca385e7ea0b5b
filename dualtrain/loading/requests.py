"""What one replica asks of the loader, for training and for scoring."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dualtrain.loading.cropping import Cropping
from dualtrain.loading.draws import draw
from dualtrain.loading.loader import Request
from dualtrain.loading.sampler import SampleOrder, Share


@dataclass(frozen=True)
class TrainingRequests:
    order: SampleOrder
    cropping: Cropping
    sizes: np.ndarray
    targets: dict[str, np.ndarray]
    seed: int
    inputs: np.ndarray | None = None

    def between(self, first_step: int, last_step: int, share: Share) -> Iterator[Request]:
        cropping, views = self.cropping, self.sizes.shape[1] if self.sizes.ndim == 3 else 1
        for step in range(first_step, last_step):
            batch = self.order.batch(step)
            windows = cropping.augmented(self.sizes[batch], self.seed, step, np.arange(len(batch)))
            draws = draw(cropping.augment, cropping.size, self.seed, step, len(batch), views)
            for index in range(share.passes(len(batch))):
                mine = share.positions(index)
                samples, inputs = batch[mine], None if self.inputs is None else self.inputs[batch[mine]]
                wanted, place = np.ones(len(mine), bool), (self.seed, step, mine)
                targets = {name: values[samples] for name, values in self.targets.items()}
                peers = batch[share.of_all_replicas(index)]
                yield Request(samples, windows[mine], targets, wanted, inputs, draws[mine], place, peers=peers)


def scoring_requests(
    samples: np.ndarray,
    cropping: Cropping,
    sizes: np.ndarray,
    share: Share,
    inputs: np.ndarray | None = None,
    fills_up: bool = True,
) -> Iterator[Request]:
    """Every sample once over all replicas. With `fills_up`, the last pass keeps the others' shape."""
    for index in range(share.passes(len(samples))):
        positions = share.positions(index)
        positions = positions if fills_up else positions[positions < len(samples)]
        mine = samples[positions.clip(max=len(samples) - 1)]
        extra = None if inputs is None else inputs[mine]
        peers = samples[share.of_all_replicas(index)]
        yield Request(mine, cropping.centred(sizes[mine]), {}, positions < len(samples), extra, peers=peers)
