"""Writing predicted masks: as pictures in the user's own values, or as run-length codes."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from dualtrain.images.files import File
from dualtrain.images.formats import is_tiff
from dualtrain.images.masks import BLOCK_SIDE, Masking, RunOrder
from dualtrain.images.rasters import MOST_WHOLE_PIXELS

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
Tags = list[tuple[Any, ...]]


def georeference(file: File | None) -> Tags:
    """A GeoTIFF's tags that place it on the map, as tifffile writes them."""
    from tifffile import TiffFile

    if file is not None:
        with suppress(OSError, ValueError), file.open("rb") as opened:
            if is_tiff(opened):
                with TiffFile(opened) as tiff:
                    tags = [tag for tag in tiff.pages.first.tags if tag.code in _GEO_TAGS]
                    return [(tag.code, tag.dtype, tag.count, tag.value, True) for tag in tags]
    return []


def extension_for(size: tuple[int, int], tags: Tags, masking: Masking) -> str:
    """A PNG can't be written in strips, placed on a map, or given a plane for each class."""
    return ".tif" if tags or masking.overlapping or size[0] * size[1] > MOST_WHOLE_PIXELS else ".png"


def write_mask(
    path: Path, extension: str, strips: Iterator[np.ndarray], size: tuple[int, int], masking: Masking, tags: Tags
) -> None:
    """Overlapping classes become the channels of a TIFF, each 0 or 255."""
    values = _values(masking)
    pictures = (
        strip.transpose(1, 2, 0) * np.uint8(255) if masking.overlapping else values[strip[0]] for strip in strips
    )
    if extension == ".png":
        Image.fromarray(np.vstack(list(pictures))).save(path, "PNG", compress_level=3)
        return
    from tifffile import imwrite

    channels = (masking.planes,) if masking.overlapping else values.shape[1:]
    imwrite(
        path,
        _tiles(pictures, size[1]),
        shape=(*size, *channels),
        dtype=values.dtype,
        photometric="rgb" if values.ndim == 2 else "minisblack",
        planarconfig="contig" if channels else None,
        tile=(BLOCK_SIDE, BLOCK_SIDE),
        compression="zlib",
        compressionargs={"level": 1},
        bigtiff=size[0] * size[1] * np.prod(channels, dtype=int) > 2**32,
        extratags=tags,
        metadata=None,
        maxworkers=1,
    )


def run_length_codes(strips: Iterator[np.ndarray], size: tuple[int, int], masking: Masking) -> list[str]:
    """A code for each class, whose pixels count from 1. Only the places where a run starts or ends are held."""
    edges: list[list[np.ndarray]] = [[] for _ in masking.classes]
    top = 0
    for strip in strips:
        for own, plane in zip(edges, masking.of_each_class(strip), strict=True):
            own.append(_edges(plane, top, size, masking.run_order))
        top += strip.shape[1]
    codes = []
    for own in edges:
        places, counts = np.unique(np.concatenate(own), return_counts=True)
        starts, stops = places[counts == 1].reshape(-1, 2).T  # Where one run ends and the next starts, they are one.
        codes.append(" ".join(map(str, np.column_stack([starts + 1, stops - starts]).ravel().tolist())))
    return codes


def _edges(plane: np.ndarray, top: int, size: tuple[int, int], order: RunOrder) -> np.ndarray:
    y, x = np.nonzero(np.diff(plane, axis=int(order == "rows"), prepend=False, append=False))
    return (y + top) * size[1] + x if order == "rows" else x * size[0] + y + top


def _values(masking: Masking) -> np.ndarray:
    """Each class's grey level, or its colour. Masks that came as shapes are numbered, or 0 and 255 if there are two."""
    texts = masking.values or (
        ("0", "255") if len(masking.classes) == 2 else tuple(map(str, range(len(masking.classes))))
    )
    if any(text.startswith("#") for text in texts):
        return np.array([ImageColor.getrgb(text) if text[0] == "#" else (int(text),) * 3 for text in texts], np.uint8)
    levels = np.array(list(map(int, texts)))
    return levels.astype(np.uint8 if levels.max() < 256 else np.uint16)


def _tiles(strips: Iterator[np.ndarray], width: int) -> Iterator[np.ndarray]:
    def of(rows: np.ndarray) -> Iterator[np.ndarray]:
        return (rows[:, left : left + BLOCK_SIDE] for left in range(0, width, BLOCK_SIDE))

    waiting = next(strips)
    for strip in strips:
        waiting = np.vstack([waiting, strip])
        while len(waiting) > BLOCK_SIDE:
            yield from of(waiting[:BLOCK_SIDE])
            waiting = waiting[BLOCK_SIDE:]
    for top in range(0, len(waiting), BLOCK_SIDE):
        yield from of(waiting[top : top + BLOCK_SIDE])
