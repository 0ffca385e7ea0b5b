"""Which samples form a step, and which of them a replica takes."""

from dataclasses import dataclass

import numpy as np

from dualtrain.data.randomness import Stream, random_bits


class SampleOrder:
    """An epoch is floor(samples / batch_size) steps through a fresh permutation."""

    def __init__(
        self,
        samples: np.ndarray,
        batch_size: int,
        seed: int,
        *,
        first_step: int = 0,
        first_epoch: int = 0,
        frequencies: np.ndarray | None = None,
    ) -> None:
        """With `frequencies`, each sample comes that often in an epoch, rounded up or down by chance."""
        self._samples, self._batch_size, self._seed = samples, batch_size, seed
        self._first_step, self._first_epoch, self._frequencies = first_step, first_epoch, frequencies
        self.steps_per_epoch = len(samples) // batch_size
        self._epoch: int | None = None
        self._shuffled = samples

    def batch(self, step: int) -> np.ndarray:
        """The samples of the step that follows `step` completed ones."""
        epoch, offset = divmod(step - self._first_step, self.steps_per_epoch)
        epoch += self._first_epoch
        if epoch != self._epoch:
            keys = random_bits(Stream.ORDER, self._seed, epoch, np.arange(len(self._samples)))
            self._epoch, self._shuffled = epoch, self._drawn(epoch)[np.argsort(keys)]
        return self._shuffled[offset * self._batch_size : (offset + 1) * self._batch_size]

    def _drawn(self, epoch: int) -> np.ndarray:
        if self._frequencies is None:
            return self._samples
        places = np.arange(len(self._samples))
        order = np.argsort(random_bits(Stream.BALANCE, self._seed, epoch, places))
        chosen = self._frequencies[order].cumsum().searchsorted(places + 0.5)
        return self._samples[order[chosen.clip(max=len(places) - 1)]]


def balanced_frequencies(strata: np.ndarray, strength: float, labelled: np.ndarray | None = None) -> np.ndarray | None:
    """Their mean is 1. At a strength of 1, each class takes the same share of an epoch.

    A sample that is not `labelled` has no class, and comes once.
    """
    if not strength:
        return None
    frequencies, known = np.ones(len(strata)), slice(None) if labelled is None else labelled
    weights = np.bincount(strata[known])[strata[known]].astype(np.float64) ** -strength
    frequencies[known] = weights / weights.mean()
    return frequencies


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

    def of_all_replicas(self, index: int) -> slice:
        """The positions of one pass."""
        size = self.replicas * self.micro_batch
        return slice(index * size, (index + 1) * size)

    def positions(self, index: int) -> np.ndarray:
        return np.arange(self.micro_batch) + (index * self.replicas + self.rank) * self.micro_batch
