"""Samples that belong together: those of one patient, and copies of one image."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from dualtrain.data.dataset import Dataset
from dualtrain.data.indexed import DICOM_COLUMNS, find_column
from dualtrain.data.path_columns import PATH_PATIENT
from dualtrain.data.roles import words_of
from dualtrain.data.tables.cells import categories, groups
from dualtrain.images.provenance import normalised, pseudonym
from dualtrain.recipe.schema import Data
from dualtrain.recipe.values import listed

PATIENT = "patient"
_PATIENT_WORDS = (
    "patient patients patienten paciente paziente pat pt pid mrn empi subject subjects subj usubj person participant "
    "volunteer individual donor animal mouse rat"
)
_PART_WORDS = (
    "case study exam examination encounter accession series scan lesion specimen biopsy slide wsi video sender user "
    "group"
)
_ENTITIES = dict.fromkeys(_PATIENT_WORDS.split(), PATIENT) | {word: word for word in _PART_WORDS.split()}
_ID_WORDS = (
    "id ids uid uuid guid no nr nbr num number idx index key code barcode hash hashed name identifier ref pseudonym"
)
_FILLERS = (
    "instance dicom anon anonymous anonymized anonymised deid de identified pseudo unique orig original source "
    "submitter bcr path"
)


@dataclass(frozen=True)
class SplitRules:
    """What a split must know of the task."""

    pool_by: list[str] = field(default_factory=list)
    """The samples that share these columns are scored together, and so stay together."""
    many_classes: bool = False
    """Whether the label is one class of any number, so that a column such as `person_id` may just repeat it."""
    open_set: bool = False
    """Whether a class may lack from training, as one of thousands of identities with a few images each may."""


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
    # A merge of two frames turns patient_id into patient_id_x.
    column = re.sub(r"(?i)medical[\W_]?record", "mrn", re.sub(r"(?i)(?<=id)_[xy]$", "", column))
    words = [word for word in words_of(column) if word not in ids and word not in fillers]
    for word in words[:1] if len(words) == 1 or (len(words) == 2 and _has_id(column)) else ():
        # The id may be joined on, as in patientid and studyinstanceuid.
        stems = [word.removesuffix(ending).removesuffix("instance") for ending in ("", *ids)]
        entities = [_ENTITIES[each] for each in (*stems, *words[1:]) if each in _ENTITIES]
        if entities and (len(words) == 1 or words[1] in _ENTITIES):
            return entities[-1]
    return None


def group_columns(dataset: Dataset, data: Data, rules: SplitRules) -> list[str]:
    """The columns that name a patient or a part of one, such as a study, the coarsest first."""
    labels = [name.casefold() for name in listed(data.label)]
    counts = {}
    for name in (name for name in dataset.columns if entity_of(name) and name.casefold() not in labels):
        codes = group_codes(dataset.image_column(name))
        count = int(codes.max()) + 1
        if count >= _fewest_values(name) and not _follows_from_the_class(dataset, data, rules, codes):
            counts[name] = count
    if any(entity_of(name) == PATIENT and name != PATH_PATIENT for name in counts):
        counts.pop(PATH_PATIENT, None)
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
    return [Link(name, group_codes(_group_cells(dataset, name))) for name in names]


def _group_cells(dataset: Dataset, name: str) -> pa.Array:
    """A source that lacks this column may name the same patients in another, or in its DICOM headers."""
    cells = dataset.image_column(name)
    if len(dataset.sources) < 2 or entity_of(name) != PATIENT:
        return cells
    sources, merged = dataset.image_sources, None
    lacking = ~np.isin(sources, sources[group_codes(cells) >= 0])
    for other in (each for each in dataset.columns if entity_of(each) == PATIENT and lacking.any()):
        codes = group_codes(dataset.image_column(other))
        if codes.max() + 1 >= _fewest_values(other) and (taken := lacking & (codes >= 0)).any():
            merged = _pseudonyms(dataset, name) if merged is None else merged
            merged[taken], lacking = _pseudonyms(dataset, other)[taken], lacking & ~taken
    return cells if merged is None else pa.array(merged, pa.string())


def _pseudonyms(dataset: Dataset, name: str) -> np.ndarray:
    values, codes = categories(dataset.image_column(name))
    return np.array([*(values if name in DICOM_COLUMNS else map(pseudonym, values)), ""], object)[codes]


def fixed_links(dataset: Dataset, rules: SplitRules) -> list[Link]:
    """The links between samples that need no `group`: copies, and samples whose scores are pooled."""
    links = [Link(None, codes) for codes in dataset.copies]
    if rules.pool_by:
        pools = np.full(len(dataset) + 1, -1)
        filled = np.all([categories(dataset.column(name))[1] >= 0 for name in rules.pool_by], 0)
        pools[:-1][filled] = groups(dataset, rules.pool_by, "task.pool_by", np.flatnonzero(filled))[1]
        links.append(Link(" and ".join(rules.pool_by), pools[dataset.owners]))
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


def _follows_from_the_class(dataset: Dataset, data: Data, rules: SplitRules, codes: np.ndarray) -> bool:
    """As `person_id` does where each class is a person, and `animal` where each is a breed.

    Keeping it together would hold out whole classes. An amount that is measured once for each patient is no class.
    """
    if not rules.many_classes:
        return False
    if not isinstance(data.label, str) or data.label.casefold() not in map(str.casefold, dataset.columns):
        return False
    classes, labels = categories(dataset.image_column(data.label))
    count = len(classes)
    known = (labels >= 0) & (codes >= 0)
    pairs = len(np.unique(codes[known].astype(np.int64) * count + labels[known]))
    is_nested = count > 2 and pairs == count == len(np.unique(labels[known]))
    return is_nested and (not rules.open_set or count == codes.max() + 1)
