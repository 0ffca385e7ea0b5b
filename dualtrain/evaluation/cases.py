"""Labelled samples, with what decides which of them are resampled or held out together."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dualtrain.data.randomness import Stream, random_bits

_CROSS_FOLDS = 5


@dataclass(frozen=True)
class Cases:
    ids: np.ndarray
    samples: np.ndarray
    """Their places in their data set."""
    truth: np.ndarray
    """As `Labels.truth`. An identity that the gallery lacks is NEW."""
    groups: np.ndarray
    """Text, such as a patient's number. A sample whose text is empty stands alone."""
    pools: np.ndarray
    """Text, by `task.pool_by`, or empty."""
    folds: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> "Cases":
        return Cases(*(getattr(self, name)[rows] for name in self.__dataclass_fields__))

    @classmethod
    def joined(cls, several: list["Cases"]) -> "Cases":
        return cls(*(np.concatenate([getattr(each, name) for each in several]) for name in cls.__dataclass_fields__))

    @cached_property
    def members(self) -> np.ndarray | None:
        """Each sample's pool, from 0."""
        return _codes(self.pools) if (self.pools != "").any() else None

    @cached_property
    def units(self) -> np.ndarray:
        """Each sample's unit, from 0: the least that holds whole groups and whole pools.

        They are numbered in the order of the ids, so that no figure depends on the order of the rows.
        """
        units = _codes(self.groups)
        if self.members is not None:
            from scipy.sparse import coo_matrix, csgraph

            size = units.max() + self.members.max() + 2
            links = coo_matrix((np.ones(len(self)), (units, units.max() + 1 + self.members)), (size, size))
            units = csgraph.connected_components(links, directed=False)[1][units]
        firsts = np.unique(units[self.by_id], return_index=True)[1]
        return firsts.argsort().argsort()[units]

    @cached_property
    def by_id(self) -> np.ndarray:
        """The rows, in the order of their ids."""
        return np.lexsort((self.samples, self.ids.astype(str)))

    @property
    def unit_count(self) -> int:
        return int(self.units.max()) + 1

    def blocks(self, most: int) -> np.ndarray:
        """Each sample's block, from 0. Whole units are dealt out to them by chance."""
        order = np.argsort(random_bits(Stream.BLOCKS, np.arange(self.unit_count)))
        return (order % most)[self.units]

    @cached_property
    def cross_folds(self) -> np.ndarray:
        """What cross-fitting holds out in turn, from 0: the run's folds, or else fifths. A unit lies in one."""
        firsts = self.by_id[np.unique(self.units[self.by_id], return_index=True)[1]]
        folds = np.unique(self.folds[firsts], return_inverse=True)[1][self.units]
        return folds if folds.any() else self.blocks(_CROSS_FOLDS)


def _codes(texts: np.ndarray) -> np.ndarray:
    places: dict[str | int, int] = {}
    return np.array([places.setdefault(text or row, len(places)) for row, text in enumerate(texts)], int)
