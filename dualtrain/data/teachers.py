"""Choosing a split's pseudo-labels. They come only from models that were not trained on its validation samples.

A model that was would pass those samples' labels on through the unlabelled images that resemble them.
"""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from dualtrain.data.dataset import Dataset
from dualtrain.data.groups import Link, shared
from dualtrain.data.leaks import Leak
from dualtrain.data.lineage import Identities, Usage, lineage_in
from dualtrain.errors import UserError, quoted
from dualtrain.recipe.schema import Data


class Taught(NamedTuple):
    samples: np.ndarray
    scores: np.ndarray
    """The mean of the chosen teachers', a row for each of the samples."""
    lineage: list[Usage]
    """Of those teachers."""


def taught(dataset: Dataset, data: Data, names: list[str], validation: np.ndarray, notes: list[str]) -> Taught:
    """The samples that get a pseudo-label. One that is a copy of a labelled sample gets none."""
    identities, pseudo, owners = Identities.of(dataset), dataset.pseudo_labelled, dataset.owners
    copies = [owners[shared(Link(None, codes), owners, pseudo, ~pseudo)] for codes in dataset.copies]
    usable = pseudo & ~np.isin(np.arange(len(dataset)), np.concatenate([np.empty(0, int), *copies]))
    samples, scores, lineage = [], [], []
    for number, labels in dataset.pseudo_labels.items():
        address = data.sources[number].pseudo_labels
        if labels.names != names:
            raise UserError(f"{address} scores {quoted(labels.names)}, and this run's labels are {quoted(names)}.")
        lineages = [lineage_in(each.lineage) for each in labels.teachers]
        seen = np.array([identities.trained_by_any(each)[validation].sum() for each in lineages])
        if seen.min():
            fault = f"Each model behind {address} was trained on at least {seen.min():,} of the validation samples"
            if data.validation and data.validation.leaks != "allow":
                raise Leak(
                    f"{fault}, so the score would flatter. Use the data.validation of the run that made them. If the "
                    "score may flatter, set data.validation.leaks=allow."
                )
            notes.append(f"{fault}, so the score may flatter.")
        chosen = np.flatnonzero(seen == seen.min())
        own = np.flatnonzero(usable & (dataset.sample_sources == number))
        rows = pc.index_in(dataset.ids.take(own), labels.ids).fill_null(-1).to_numpy()
        mean = np.mean([labels.teachers[each].scores[rows] for each in chosen], 0)
        scored = (rows >= 0) & ~np.isnan(mean).any(1)
        samples.append(own[scored])
        scores.append(mean[scored])
        lineage += [usage for each in chosen for usage in lineages[each]]
    if not sum(map(len, samples)):
        raise UserError("No sample gets a pseudo-label: each is a copy of a labelled one, or has no scores.")
    return Taught(np.concatenate(samples), np.vstack(scores), lineage)
