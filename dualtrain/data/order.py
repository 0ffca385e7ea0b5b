"""Which samples form a step, and which of them a replica takes."""

from dataclasses import dataclass

import numpy as np

from dualtrain.data.randomness import Stream, random_bits


class SampleOrder:
    """An epoch is floor(samples / batch_size) steps through a fresh permutation."""

    def __init__(self, samples: np.ndarray, batch_size: int, seed: int) -> None:
        self._samples, self._batch_size, self._seed = samples, batch_size, seed
        self.steps_per_epoch = len(samples) // batch_size
        self._epoch: int | None = None
        self._shuffled = samples

    def batch(self, step: int) -> np.ndarray:
        """The samples of the step that follows `step` completed ones."""
        epoch, offset = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            keys = random_bits(Stream.ORDER, self._seed, epoch, np.arange(len(self._samples)))
            self._epoch, self._shuffled = epoch, self._samples[np.argsort(keys)]
        return self._shuffled[offset * self._batch_size : (offset + 1) * self._batch_size]


@dataclass(frozen=True)
class Share:
    """One replica's part of a sequence of samples.

    The replicas' micro-batches lie side by side, so that a normalisation group larger than a micro-batch
    falls on neighbouring replicas in the same pass.
    """

    rank: int
    replicas: int
    micro_batch: int

    def passes(self, count: int) -> int:
        return -(-count // (self.replicas * self.micro_batch))

    def positions(self, index: int) -> np.ndarray:
        return np.arange(self.micro_batch) + (index * self.replicas + self.rank) * self.micro_batch
