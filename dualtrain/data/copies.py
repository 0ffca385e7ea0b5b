"""Finding images with identical content."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
from PIL import Image

from dualtrain.images.bands import is_beyond_pillow, unpack_bands
from dualtrain.images.codecs import as_unreadable
from dualtrain.images.provenance import hashed
from dualtrain.images.shapes import UnreadableImage

_READERS = 8
_JPEG_ROUNDING = 2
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


def _equal_sets(keys: np.ndarray) -> list[list[int]]:
    """The positions of each key that occurs several times."""
    _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[codes] > 1)
    order = repeated[np.argsort(codes[repeated], kind="stable")]
    return [each.tolist() for each in np.split(order, np.cumsum(counts[counts > 1]))[:-1]]


def _digest(read: Callable[[int], bytes], image: int) -> int:
    with suppress(UnreadableImage):
        return hashed(read(image))
    return 0
