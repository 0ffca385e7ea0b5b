"""Which samples a run's weights have seen, in a form that still holds when the images are packed anew."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from dualtrain.data.copies import decoded, is_blank, may_be_blank
from dualtrain.data.dataset import Dataset
from dualtrain.data.groups import entity_of
from dualtrain.data.indexed import DICOM_COLUMNS
from dualtrain.data.path_columns import PATH_PATIENT, patients_in
from dualtrain.data.tables.cells import categories
from dualtrain.images.formats import EXTENSIONS
from dualtrain.images.provenance import hashed, pseudonym
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.redaction import redacted

THUMBNAIL_SIDE = 8
_THUMBNAILS, _THUMBNAIL_BYTES = (8, 128), 20_000_000
"""The fewest and the most that a run keeps, and how much of its data it reads for them."""
_READERS = 8
_HASHES = pa.list_(pa.int64())
_KEYS = pa.struct(dict.fromkeys(("ids", "contents", "groups"), _HASHES))
_SCHEMA = pa.schema(
    {
        "run": pa.string(),
        "trained": _KEYS,
        "validated": _KEYS,
        "folds": pa.list_(pa.int32()),
        "group_columns": pa.list_(pa.string()),
        "regions": pa.string(),
        "thumbnail_ids": _HASHES,
        "thumbnails": pa.list_(pa.float32()),
    }
)


@dataclass(frozen=True)
class Keys:
    """Hashes of some samples' ids, content and groups. No name can be read from them."""

    ids: np.ndarray
    contents: np.ndarray
    groups: np.ndarray

    @classmethod
    def of_ids(cls, ids: Iterable[str] = ()) -> "Keys":
        return cls(id_keys(ids), np.empty(0, np.int64), np.empty(0, np.int64))


@dataclass(frozen=True)
class Usage:
    """What one run did with its samples. A run's lineage is its own usage, and then that of each ancestor."""

    run: str
    trained: Keys | None
    """None if it is not on record. Then all that lies beside its validation samples counts as trained on."""
    validated: Keys
    folds: tuple[int, int] | None
    """Its fold and the number of folds, if dualtrain drew them."""
    group_columns: list[str]
    regions: str
    """What its packing cut out of each image."""
    thumbnail_ids: np.ndarray
    thumbnails: np.ndarray
    """Of a few samples. They show whether another data set means the same pictures by the same ids."""

    def having_learned_from(self, teachers: Sequence["Usage"]) -> "Usage":
        """What other runs were trained on counts as this one's too, if it took their predictions or their weights."""
        if not teachers:
            return self
        keys = [each.trained for each in (self, *teachers) if each.trained]
        trained = Keys(*(_distinct([vars(each)[name] for each in keys]) for name in vars(self.validated)))
        groups = list(dict.fromkeys(name for each in (self, *teachers) for name in each.group_columns))
        return replace(self, trained=trained, group_columns=groups)


def lineage_table(lineage: Sequence[Usage]) -> pa.Table:
    rows = [
        vars(each)
        | {"trained": each.trained and vars(each.trained), "validated": vars(each.validated)}
        | {"run": redacted(each.run), "thumbnails": each.thumbnails.ravel()}
        for each in lineage
    ]
    return pa.Table.from_pylist(rows, _SCHEMA)


def lineage_in(table: pa.Table) -> list[Usage]:
    """Undo `lineage_table`."""
    return [_usage({name: table[name][row] for name in _SCHEMA.names}) for row in range(len(table))]


def _usage(row: dict[str, Any]) -> Usage:
    def keys(cell: Any) -> Keys:
        return Keys(*(cell[name].values.to_numpy() for name in ("ids", "contents", "groups")))

    folds = row["folds"].as_py()
    return Usage(
        row["run"].as_py(),
        keys(row["trained"]) if row["trained"].is_valid else None,
        keys(row["validated"]),
        folds and tuple(folds),
        row["group_columns"].as_py(),
        row["regions"].as_py(),
        row["thumbnail_ids"].values.to_numpy(),
        row["thumbnails"].values.to_numpy().reshape(-1, THUMBNAIL_SIDE**2),
    )


@dataclass(frozen=True)
class Identities:
    """What tells the images of a data set, or of raw input, apart."""

    samples: int
    owners: np.ndarray
    """Each image's sample, or -1."""
    ids: pa.Array
    contents: np.ndarray
    """The checksum of each image's source file, or 0."""
    columns: dict[str, pa.Array]
    """Each image's cells."""
    packing: Packing
    read: Callable[[int], bytes]
    may_be_blank: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset) -> "Identities":
        # Without a source's checksum, the stored image's key serves, unless different images have that one.
        keys = dataset.content_keys
        _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        is_sure = (counts[codes] == 1) | (np.max(dataset.copies, 0) >= 0)
        contents = np.where(dataset.source_keys != 0, dataset.source_keys, keys * is_sure)
        columns = {name: dataset.image_column(name) for name in dataset.columns}
        identities = cls(
            len(dataset),
            dataset.owners,
            dataset.image_ids,
            contents,
            columns,
            dataset.packing,
            dataset.read_image,
            dataset.may_be_blank,
        )
        return identities._with_tiles(dataset) if dataset.is_slide.any() else identities

    def _with_tiles(self, dataset: Dataset) -> "Identities":
        """Add a few of each slide's tiles as images, by which it is known even after its file was saved anew."""
        slides, keys, readers = list[int](), list[int](), list[Callable[[], bytes]]()
        for slide in np.flatnonzero(dataset.is_slide).tolist():
            source, position = dataset.locate(slide)
            assert source.tiles is not None
            tiles = source.tiles.sketches[position]
            slides += [slide] * len(tiles)
            keys += source.tiles.content_keys[tiles].tolist()
            readers += [partial(source.tiles.read, tile) for tile in tiles.tolist()]
        count = len(self.ids)
        rows = np.append(np.arange(count), slides)
        return replace(
            self,
            owners=self.owners[rows],
            ids=self.ids.take(rows),
            contents=np.append(self.contents, keys),
            columns={name: cells.take(rows) for name, cells in self.columns.items()},
            read=lambda image: self.read(image) if image < count else readers[image - count](),
            may_be_blank=np.append(self.may_be_blank, may_be_blank(np.array(keys), dataset.image_sizes[slides])),
        )

    @cached_property
    def id_keys(self) -> np.ndarray:
        ids = self.ids.dictionary_encode()  # A file's frames have one id.
        return id_keys(ids.dictionary.to_pylist())[ids.indices.to_numpy()]

    @cached_property
    def _cells(self) -> dict[str, pa.Array]:
        """With the patients that the paths name, which raw input has no column for."""
        patients = None if PATH_PATIENT in self.columns else patients_in(self.ids)
        return self.columns if patients is None else self.columns | {PATH_PATIENT: patients}

    @property
    def regions(self) -> str:
        roi, tiling = self.packing.roi, self.packing.tiling
        return repr([roi and (roi.finds, roi.margin, roi.mirror, roi.patches), tiling and tiling.mpp])

    def usage(
        self,
        run: str,
        training: np.ndarray,
        validation: np.ndarray,
        folds: tuple[int, int] | None,
        groups: Sequence[str],
        image_bytes: float,
    ) -> Usage:
        """`groups` are the columns that name one. `image_bytes` is an image's mean size."""
        trained, validated = (np.isin(self.owners, samples) for samples in (training, validation))
        group_keys = [self._group_keys(name) for name in groups]

        def keys(images: np.ndarray) -> Keys:
            parts = [self.id_keys], [self.contents], group_keys
            return Keys(*(_distinct([each[images] for each in part]) for part in parts))

        count = int(np.clip(_THUMBNAIL_BYTES // max(1, image_bytes), *_THUMBNAILS))
        firsts = np.unique(self.id_keys, return_index=True)[1]
        # Files that are numbered in two data sets share their first ids. The lowest hashes are a fair draw of all.
        chosen = np.union1d(np.sort(firsts)[: count // 4], firsts[: count - count // 4])
        with ThreadPoolExecutor(_READERS) as pool:
            drawn = dict(zip(self.id_keys[chosen].tolist(), pool.map(self._thumbnail, chosen.tolist()), strict=True))
        kept = {key: each for key, each in drawn.items() if each is not None}
        thumbnails = np.array(list(kept.values()), np.float32).reshape(-1, THUMBNAIL_SIDE**2)
        shown = np.array(list(kept), np.int64)
        return Usage(run, keys(trained), keys(validated), folds, list(groups), self.regions, shown, thumbnails)

    def trained_by(self, usage: Usage) -> np.ndarray:
        """A mask of the samples that share their id, content or group with one that this run was trained on."""
        if usage.trained is None:
            validated = self.validated_by(usage)
            return ~validated if validated.any() else validated
        return self._matches(usage, usage.trained)

    def validated_by(self, usage: Usage) -> np.ndarray:
        return self._matches(usage, usage.validated)

    def trained_by_any(self, lineage: Iterable[Usage]) -> np.ndarray:
        return np.any([np.zeros(self.samples, bool), *map(self.trained_by, lineage)], 0)

    def _matches(self, usage: Usage, keys: Keys) -> np.ndarray:
        # Where the run knows an image by its content, that decides, since two sources may use one id.
        by_content = np.isin(self.contents, keys.contents)
        known = np.concatenate([each.contents for each in (usage.trained, usage.validated) if each])
        unknown = ~np.isin(self.contents, known)
        by_id = np.isin(self.id_keys, keys.ids) & (by_content | unknown)
        if (by_id & unknown).any() and not self._shares_ids(usage):
            by_id &= ~unknown
        blank: dict[int, bool] = {}
        for image in np.flatnonzero(by_content & ~by_id & self.may_be_blank).tolist():
            if (key := int(self.contents[image])) not in blank:
                blank[key] = is_blank(partial(self.read, image))
            by_content[image] = not blank[key]
        found = by_id | by_content
        entities = {entity_of(name) or name.casefold() for name in usage.group_columns}
        for name in self._cells:
            if (entity_of(name) or name.casefold()) in entities:
                found |= np.isin(self._group_keys(name), keys.groups)
        return np.isin(np.arange(self.samples), self.owners[found])

    def _shares_ids(self, usage: Usage) -> bool:
        """False if the ids stand for other pictures here, as where two data sets both number their files from 0."""
        ids, firsts = np.unique(self.id_keys, return_index=True)
        _, own, theirs = np.intersect1d(ids, usage.thumbnail_ids, return_indices=True)
        votes = []
        for image, place in zip(firsts[own][:16].tolist(), theirs, strict=False):
            if usage.regions == self.regions and (thumbnail := self._thumbnail(image)) is not None:
                correlations = usage.thumbnails @ thumbnail
                votes.append(correlations[place] >= correlations.max() - 1e-3)
        return 2 * sum(votes) >= len(votes)

    def _group_keys(self, name: str) -> np.ndarray:
        """0 where the group is not known. A patient has one key in any column, and in a DICOM's header."""
        values, codes = categories(self._cells[name])
        texts = values if name in DICOM_COLUMNS else map(pseudonym, values)
        entity = entity_of(name) or name.casefold()
        return np.array([*(hashed(f"{entity} {text}".encode()) if text else 0 for text in texts), 0], np.int64)[codes]

    def _thumbnail(self, image: int) -> np.ndarray | None:
        """Grey, centred and of length 1, so that a product of two is their correlation. None for a blank image."""
        with suppress(UnreadableImage, OSError):
            pixels = decoded(self.read(image), 8 * THUMBNAIL_SIDE)
            grey = Image.fromarray(pixels.mean(2, dtype=np.float32))
            values = np.asarray(grey.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)).ravel()
            centred = values - values.mean()
            if (length := np.linalg.norm(centred)) > 1:
                return centred / length
        return None


def id_keys(ids: Iterable[str]) -> np.ndarray:
    """Hash each id without its image extension, which changes when a file is converted."""
    stems = (posixpath.splitext(name)[0] if name.lower().endswith(EXTENSIONS) else name for name in ids)
    return np.array([hashed(stem.encode()) for stem in stems], np.int64)


def _distinct(parts: list[np.ndarray]) -> np.ndarray:
    """Without 0, which stands for what is not known."""
    return np.setdiff1d(np.concatenate([np.empty(0, np.int64), *parts]), [0])
