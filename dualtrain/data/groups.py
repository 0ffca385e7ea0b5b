"""Samples that belong together: those of one patient, and copies of one image."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dualtrain.data.dataset import Dataset
from dualtrain.data.indexed import find_column
from dualtrain.data.roles import words_of
from dualtrain.data.tables.cells import categories, groups
from dualtrain.images.provenance import normalised
from dualtrain.recipe.schema import Data
from dualtrain.recipe.task import Task
from dualtrain.recipe.values import listed

PATIENT = "patient"
_PATIENT_WORDS = "patient pat pt pid mrn subject subj person participant individual donor animal"
_PART_WORDS = (
    "case study exam examination accession series scan lesion specimen biopsy slide wsi video sender user group"
)
_ENTITIES = dict.fromkeys(_PATIENT_WORDS.split(), PATIENT) | {word: word for word in _PART_WORDS.split()}
_ID_WORDS = "id ids uid uuid guid no nr num number idx index key code barcode hash name identifier"
_FILLERS = "instance dicom anon anonymous anonymized anonymised deid pseudo unique orig original source submitter bcr"


@dataclass(frozen=True)
class Link:
    """One way in which images belong together."""

    column: str | None
    """None for copies."""
    codes: np.ndarray
    """For each image. Those with one code belong together, and -1 belongs to none."""


def entity_of(column: str) -> str | None:
    """What a column's name says that it identifies: `patient` for `Subject ID`, and nothing for `patient_age`."""
    ids, fillers = _ID_WORDS.split(), _FILLERS.split()
    words = [word for word in words_of(column) if word not in ids and word not in fillers]
    for word in words[:1] if len(words) == 1 or (len(words) == 2 and _has_id(column)) else ():
        # The id may be joined on, as in patientid and studyinstanceuid.
        stems = [word.removesuffix(ending).removesuffix("instance") for ending in ("", *ids)]
        entities = [_ENTITIES[each] for each in (*stems, *words[1:]) if each in _ENTITIES]
        if entities and (len(words) == 1 or words[1] in _ENTITIES):
            return entities[-1]
    return None


def group_columns(dataset: Dataset, data: Data) -> list[str]:
    """The columns that name a patient or a part of one, such as a study, the coarsest first."""
    labels = [name.casefold() for name in listed(data.label)]
    counts = {}
    for name in (name for name in dataset.columns if entity_of(name) and name.casefold() not in labels):
        codes = group_codes(dataset.image_column(name))
        count = int(codes.max()) + 1
        if count >= _fewest_values(name) and not _renames_the_label(dataset, data, codes):
            counts[name] = count
    # Beside a patient, a `study` or a `series` with fewer values is a trial, or is counted anew for each patient.
    patients = min((count for name, count in counts.items() if entity_of(name) == PATIENT), default=0)
    kept = [name for name, count in counts.items() if count >= patients]
    return sorted(kept, key=lambda name: (counts[name], entity_of(name) != PATIENT))


def group_codes(cells: pa.Array) -> np.ndarray:
    """Numbered from 0 in the order of their values, with -1 where the group is not known."""
    values, codes = categories(cells)
    numbers: dict[str, int] = {}
    merged = [numbers.setdefault(text, len(numbers)) if (text := normalised(value)) else -1 for value in values]
    return np.array([*merged, -1])[codes]


def column_links(dataset: Dataset, columns: Iterable[str]) -> list[Link]:
    names = dict.fromkeys(find_column(name, dataset.columns, dataset.name) for name in columns)
    return [Link(name, group_codes(dataset.image_column(name))) for name in names]


def fixed_links(dataset: Dataset, task: Task) -> list[Link]:
    """Those that need no `group`: copies, and the samples whose scores are pooled."""
    links = [Link(None, codes) for codes in dataset.copies]
    if task.pool_by:
        pools = np.full(len(dataset) + 1, -1)
        filled = np.all([categories(dataset.column(name))[1] >= 0 for name in task.pool_by], 0)
        pools[:-1][filled] = groups(dataset, task.pool_by, "task.pool_by", np.flatnonzero(filled))[1]
        links.append(Link(" and ".join(task.pool_by), pools[dataset.owners]))
    return links


def joined(units: np.ndarray, owners: np.ndarray, links: Iterable[Link]) -> np.ndarray:
    """Merge the samples' `units` wherever a link joins two. A merged unit keeps the lowest of its numbers."""
    edges = []
    for link in links:
        images = np.flatnonzero((link.codes >= 0) & (owners >= 0))
        _, firsts, codes = np.unique(link.codes[images], return_index=True, return_inverse=True)
        pairs = np.stack([units[owners[images]], units[owners[images[firsts[codes]]]]])
        edges.append(pairs[:, pairs[0] != pairs[1]])
    if not any(each.size for each in edges):
        return units
    from scipy.sparse import coo_array, csgraph  # Most data sets have nothing to merge, and need not import it.

    ends, size = np.hstack(edges), int(units.max()) + 1
    components = csgraph.connected_components(coo_array((np.ones(ends.shape[1]), ends), (size, size)), False)[1]
    return np.unique(components, return_index=True)[1][components[units]]


def shared(link: Link, owners: np.ndarray, these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """The images of `these` samples that belong with an image of `those`. Both are masks of the samples."""
    ours, theirs = (np.append(mask, False)[owners] & (link.codes >= 0) for mask in (these, those))
    return np.flatnonzero(ours & np.isin(link.codes, link.codes[theirs]))


def _has_id(column: str) -> bool:
    return any(word.endswith("id") or word in (*_ID_WORDS.split(), "dicom") for word in words_of(column))


def _fewest_values(column: str) -> int:
    """A `group` of two values is rather a trial's arm, and a `person` of 0 and 1 a label."""
    if entity_of(column) == PATIENT and (_has_id(column) or PATIENT in words_of(column)):
        return 2
    return 3 if _has_id(column) else 5


def _renames_the_label(dataset: Dataset, data: Data, codes: np.ndarray) -> bool:
    """As `person_id` does where each class is a person. Keeping it together would hold out whole classes."""
    if not isinstance(data.label, str) or data.label.casefold() not in map(str.casefold, dataset.columns):
        return False
    classes, labels = categories(dataset.image_column(data.label))
    count = len(classes)
    return count > 2 and count == codes.max() + 1 == len(np.unique(codes.astype(np.int64) * (count + 1) + labels))
