"""Finding each image's nearest identities in a gallery, and the threshold below which it is new."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualtrain.tasks.base import Gallery

TOP = 5
RANKS = tuple(str(rank + 1) for rank in range(TOP))
NEW, NONE = -1, -2
"""In place of an identity: one that the gallery lacks, and the filling after a small gallery's last."""
_CELLS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Matches:
    """[N, TOP]: each query's nearest identities, the nearest first, and their cosine similarities."""

    identities: np.ndarray
    similarities: np.ndarray

    @property
    def table(self) -> np.ndarray:
        """Both side by side, as what stands for a run's scores."""
        return np.hstack([self.identities, self.similarities])

    @classmethod
    def of_table(cls, table: np.ndarray) -> "Matches":
        return cls(table[:, :TOP].astype(int), table[:, TOP:])

    @classmethod
    def of_texts(cls, texts: Sequence[str], similarities: np.ndarray, names: list[str], new_label: str) -> "Matches":
        """What `with_new` and `texts` were given, less a fifth identity that NEW pushed out."""
        places = {tuple(name.split(" ")): place for place, name in enumerate(names)}
        places[tuple(new_label.split(" "))] = NEW
        longest, identities = max(map(len, places)), np.full((len(texts), TOP), NONE)
        for row, text in zip(identities, texts, strict=True):
            words = tuple(text.split(" "))
            for rank in range(TOP):
                name = next((words[:count] for count in range(longest, 0, -1) if words[:count] in places), words[:1])
                row[rank], words = places.get(name, NONE), words[len(name) :]
        return _best(np.where(identities == NEW, NONE, identities), np.where(identities < 0, -2, similarities))

    def with_new(self, threshold: float | np.ndarray) -> "Matches":
        """NEW goes before the first identity that is less similar than `threshold`."""
        identities = np.column_stack([self.identities, np.full(len(self.identities), NEW)])
        return _best(identities, np.column_stack([self.similarities, np.full(len(identities), threshold)]))

    def as_stored(self, threshold: float) -> "Matches":
        """What `of_texts` reads back from predictions that were made at this threshold."""
        written = self.with_new(threshold)
        is_new = written.identities == NEW
        return _best(np.where(is_new, NONE, written.identities), np.where(is_new, -2, written.similarities))

    def precisions(self, truth: np.ndarray) -> np.ndarray:
        """Their mean is MAP@5."""
        return (self.identities == truth[:, None]) @ (1 / np.arange(1, TOP + 1))

    def texts(self, names: list[str], new_label: str) -> list[str]:
        rows = self.identities.tolist()
        return [" ".join(new_label if each == NEW else names[each] for each in row if each != NONE) for row in rows]


def unit(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def match(queries: list[np.ndarray], galleries: Sequence[Gallery]) -> Matches:
    """Find the queries' nearest identities. Each model gives its features of the queries, and its gallery.

    An identity is as near as its nearest image, on average over the models whose gallery holds it.
    """
    names, holders = np.unique(np.concatenate([np.unique(each.identities) for each in galleries]), return_counts=True)
    indexes, count, parts = [], len(queries[0]), []
    for gallery in galleries:
        order = np.argsort(gallery.identities, kind="stable")
        own, starts = np.unique(gallery.identities[order], return_index=True)
        indexes.append((unit(gallery.features[order]).T, starts, names.searchsorted(own)))
    for rows in np.array_split(np.arange(count), min(count, 1 + count * len(order) // _CELLS_AT_ONCE)):
        total = np.zeros((len(rows), len(names)), np.float32)
        for features, (known, starts, places) in zip(queries, indexes, strict=True):
            total[:, places] += np.maximum.reduceat(unit(features[rows]) @ known, starts, axis=1)
        nearest = np.pad(total / holders, ((0, 0), (0, TOP)), constant_values=-2)
        top = np.sort(np.argpartition(-nearest, TOP, axis=1)[:, :TOP])
        parts.append(_best(np.append(names, [NONE] * TOP)[top], np.take_along_axis(nearest, top, 1)))
    return Matches(np.vstack([part.identities for part in parts]), np.vstack([part.similarities for part in parts]))


def best_threshold(matches: Matches, truth: np.ndarray) -> float:
    """The one with the best MAP@5, from the middle of those that tie. `truth` is NEW for an unknown identity."""
    nearest = np.quantile(matches.similarities[:, 0], np.linspace(0, 1, 101))
    candidates = np.concatenate([[-1, nearest[0] - 1e-3], (nearest[1:] + nearest[:-1]) / 2, [nearest[-1] + 1e-3]])
    results = np.array([matches.with_new(candidate).precisions(truth).mean() for candidate in candidates])
    tied = np.flatnonzero(results == results.max())
    return float(candidates[tied[len(tied) // 2]])


def _best(identities: np.ndarray, similarities: np.ndarray) -> Matches:
    order = np.argsort(-similarities, axis=1, kind="stable")[:, :TOP]
    return Matches(np.take_along_axis(identities, order, 1), np.take_along_axis(similarities, order, 1))
