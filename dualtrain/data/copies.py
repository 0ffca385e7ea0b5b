"""Finding images with identical content."""

import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from dualtrain.data.source import IndexedSource
from dualtrain.images.bands import is_beyond_pillow, unpack_bands
from dualtrain.images.codecs import as_unreadable
from dualtrain.images.provenance import hashed
from dualtrain.images.shapes import UnreadableImage

_READERS = 8
_JPEG_ROUNDING = 2
_TILES_A_PASS = 2**20
_HEADER_BYTES, _PIXELS_PER_BYTE = 2000, 20
"""A JPEG or a PNG of one colour is smaller than these allow."""


def decoded(data: bytes, side: int | None = None) -> np.ndarray:
    """A stored image as [height, width, channels]. A JPEG may come reduced, to no less than `side`."""
    with as_unreadable():
        if is_beyond_pillow(data):
            return unpack_bands(data)
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
        if side:
            image.draft(None, (side, side))
        return np.atleast_3d(np.asarray(image))


def is_blank(read: Callable[[], bytes]) -> bool:
    """Whether an image has one colour, as empty tiles and slices do, or can't be read. Equal ones are no copies."""
    try:
        return bool(np.ptp(decoded(read()), axis=(0, 1)).max() <= _JPEG_ROUNDING)
    except UnreadableImage:
        return True


def may_be_blank(content_keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which compressed images are small enough to be blank, judged from the index alone."""
    return content_keys >> 32 < _HEADER_BYTES + sizes.astype(np.int64).prod(1) // _PIXELS_PER_BYTE


def copy_codes(
    checksums: np.ndarray, content_keys: np.ndarray, doubtful: np.ndarray, read: Callable[[int], bytes]
) -> list[np.ndarray]:
    """Two numberings of the images, by their source file and by their stored bytes. -1 marks one without a copy.

    A checksum of 0 is not known. The images in the mask `doubtful` may be blank.
    """
    by_source, by_bytes = np.full((2, len(checksums)), -1)
    known = np.flatnonzero(checksums)
    for images in (known[places].tolist() for places in _equal_sets(checksums[known])):
        if not (doubtful[images[0]] and is_blank(partial(read, images[0]))):
            by_source[images] = images[0]
    for images in _equal_sets(content_keys):
        is_settled = by_source[images[0]] >= 0 and (by_source[images] == by_source[images[0]]).all()
        if is_settled or (doubtful[images[0]] and is_blank(partial(read, images[0]))):
            continue
        # The keys only name candidates. A PNG holds CRCs of its own, so those of different PNGs are often equal.
        with ThreadPoolExecutor(_READERS) as pool:
            digests = np.array(list(pool.map(partial(_digest, read), images)))
        for places in _equal_sets(digests):
            by_bytes[np.take(images, places)] = images[places[0]] if digests[places[0]] else -1
    return [by_source, by_bytes]


def shared_tile_codes(sources: Sequence[IndexedSource]) -> np.ndarray:
    """A numbering of all sources' images, as `copy_codes` gives, of the slides that have a tile in common."""
    starts = np.cumsum([0, *map(len, sources)])
    codes = np.arange(starts[-1])

    def read(slide_and_tile: np.ndarray) -> bytes:
        slide, tile = slide_and_tile.tolist()
        tiles = sources[starts.searchsorted(slide, "right") - 1].tiles
        assert tiles is not None
        return tiles.read(tile)

    for alike in _tiles_of_one_key(sources, starts):
        if np.ptp(codes[alike[:, 0]]) and not is_blank(partial(read, alike[0])):
            digests = np.array([_digest(read, each) for each in alike])
            for places in (places for places in _equal_sets(digests) if digests[places[0]]):
                joined = codes[alike[places, 0]]
                codes[np.isin(codes, joined)] = joined.min()
    return np.where(np.bincount(codes)[codes] > 1, codes, -1)


def _tiles_of_one_key(sources: Sequence[IndexedSource], starts: np.ndarray) -> Iterator[np.ndarray]:
    """For each content key that several slides have, rows of the slide and of one such tile.

    Each pass over the index looks at only a share of the keys, so that the RAM it takes is bounded.
    """
    tiled = [(start, source.tiles) for start, source in zip(starts, sources, strict=False) if source.tiles]
    bits = (sum(len(tiles) for _, tiles in tiled) // _TILES_A_PASS).bit_length()
    for share in range(2**bits if tiled else 0):
        parts = []
        for start, tiles in tiled:
            for first in range(0, len(tiles), _TILES_A_PASS):
                keys = tiles.content_keys[first : first + _TILES_A_PASS]
                own = np.flatnonzero(keys & (2**bits - 1) == share)
                parts.append(np.column_stack([keys[own], start + tiles.slides_of(first + own), first + own]))
        rows = np.vstack(parts)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        rows = rows[np.diff(rows[:, :2], axis=0, prepend=-1).any(1)]  # One tile for each key and slide.
        yield from (rows[places, 1:] for places in _equal_sets(rows[:, 0]))


def _equal_sets(keys: np.ndarray) -> list[list[int]]:
    """The positions of each key that occurs several times."""
    _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[codes] > 1)
    order = repeated[np.argsort(codes[repeated], kind="stable")]
    return [each.tolist() for each in np.split(order, np.cumsum(counts[counts > 1]))[:-1]]


def _digest(read: Callable[[Any], bytes], image: Any) -> int:
    with suppress(UnreadableImage):
        return hashed(read(image))
    return 0
