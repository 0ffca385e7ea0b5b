"""A whole slide, of which any part of any level can be read without the rest. Many threads may read at once."""

import math
import os
import re
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from dualtrain.errors import UserError
from dualtrain.images.formats import SCANNERS_EXTENSIONS, is_tiff
from dualtrain.images.shapes import UnreadableImage

_MICROMETRES = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}
"""In each of TIFF's units of resolution."""
_COARSEST_MPP = 50
"""Beyond it lie the 72 or 300 dots an inch that programs write where they know nothing."""
_CACHED_BYTES = 64 * 2**20


class Slide(Protocol):
    sizes: list[tuple[int, int]]
    """Each level's height and width, the finest first."""
    mpp: float | None

    def read(self, level: int, top: int, left: int, height: int, width: int) -> np.ndarray:
        """uint8 RGB, in the level's pixels, and white where nothing was scanned. Raises UnreadableImage."""
        ...

    def close(self) -> None: ...


def open_slide(path: Path) -> Slide:
    try:
        return _TiledTiff(path) if _is_plain(path) else _Scanned(path)
    except (UnreadableImage, UserError, OSError):
        raise
    except Exception as error:
        raise UnreadableImage(f"not a slide, or damaged ({error})") from error


def _is_plain(path: Path) -> bool:
    """Whether it is a pyramid of tiles and no more, as Aperio's JPEGs are too. tifffile reads those twice as fast."""
    from tifffile import COMPRESSION, TiffFile

    with path.open("rb") as file:
        if not is_tiff(file):
            return False
        with TiffFile(file) as tiff:
            if tiff.is_svs:
                return tiff.pages.first.compression == COMPRESSION.JPEG
    if not find_spec("openslide"):
        return not path.name.lower().endswith(SCANNERS_EXTENSIONS)
    import openslide

    return openslide.OpenSlide.detect_format(path) in (None, "generic-tiff")


class _Scanned:
    def __init__(self, path: Path) -> None:
        try:
            import openslide
        except ImportError as error:
            raise UserError(f"{path.name} needs OpenSlide ({error}). Run: pip install 'dualtrain[slides]'") from None
        self._open, self._fault = lambda: openslide.OpenSlide(path), openslide.OpenSlideError
        self._slide = self._open()
        self.sizes = [(height, width) for width, height in self._slide.level_dimensions]
        self._scales, self.mpp = (
            self._slide.level_downsamples,
            _plausible(self._slide.properties.get("openslide.mpp-x")),
        )

    def read(self, level: int, top: int, left: int, height: int, width: int) -> np.ndarray:
        place = (round(left * self._scales[level]), round(top * self._scales[level])), level, (width, height)
        try:
            region = self._slide.read_region(*place)
        except self._fault:
            # One fault spoils the handle for all threads, so this one may be another tile's.
            fresh = self._open()
            try:
                region = fresh.read_region(*place)
            except self._fault as error:
                raise UnreadableImage(f"damaged ({error})") from None
            self._slide = fresh
        if region.getchannel("A").getextrema() != (255, 255):
            page = Image.new("RGB", region.size, "white")
            page.paste(region, mask=region)
            region = page
        return np.frombuffer(region.tobytes("raw", "RGB"), np.uint8).reshape(height, width, 3)

    def close(self) -> None:
        self._slide.close()


class _TiledTiff:
    def __init__(self, path: Path) -> None:
        from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

        with TiffFile(path) as tiff:
            series = max(tiff.series, key=lambda each: each.size)
            self._pages: list[Any] = [level.keyframe for level in series.levels]
            first = self._pages[0]
            if first.dtype != np.uint8 or series.size > first.size:
                raise UnreadableImage(
                    f"a slide must be one grey or RGB picture of 8 bits, not {series.dtype} {series.shape}"
                )
            kinds = [(PHOTOMETRIC.MINISBLACK, 1), (PHOTOMETRIC.RGB, 3), (PHOTOMETRIC.RGB, 4)]
            kinds += [(PHOTOMETRIC.YCBCR, 3)] * (first.compression == COMPRESSION.JPEG)  # The codec converts it.
            if (first.photometric, first.samplesperpixel) not in kinds:
                name = getattr(first.photometric, "name", "unknown")
                raise UnreadableImage(f"a slide must be grey or RGB, not {first.samplesperpixel} channel(s) of {name}")
            self.sizes = [(page.imagelength, page.imagewidth) for page in self._pages]
            self.mpp = _scale_of(first)
            self._decoders = [page.decode for page in self._pages]
        self._file = path.open("rb")
        self._segment = lru_cache(max(1, _CACHED_BYTES // int(np.prod(first.chunks))))(self._decoded)

    def read(self, level: int, top: int, left: int, height: int, width: int) -> np.ndarray:
        page, (rows, columns) = self._pages[level], self.sizes[level]
        tall, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, columns)
        across, planes = -(-columns // wide), page.shaped[0]
        region = np.full((height, width, 3), 255, np.uint8)
        bottom, right = min(top + height, rows), min(left + width, columns)
        for plane in range(min(planes, 3)):
            for y in range(top // tall * tall, bottom, tall):
                for x in range(left // wide * wide, right, wide):
                    segment = self._segment(level, (plane * -(-rows // tall) + y // tall) * across + x // wide)
                    if segment is not None:
                        part = segment[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x, :3]
                        corner = region[
                            max(y - top, 0) :, max(x - left, 0) :, slice(plane, plane + 1) if planes > 1 else slice(3)
                        ]
                        corner[: part.shape[0], : part.shape[1]] = part
        return region

    def _decoded(self, level: int, index: int) -> np.ndarray | None:
        page = self._pages[level]
        try:
            if not (length := page.databytecounts[index]):
                return None
            if len(data := os.pread(self._file.fileno(), length, page.dataoffsets[index])) < length:
                raise ValueError("the file ends before this tile")
            if data.startswith(b"\xff\xd8") and b"\xff\xd9" not in data:  # libjpeg would fill the rest with grey.
                raise ValueError("the tile has no end")
            return self._decoders[level](data, index, jpegtables=page.jpegtables)[0][0]
        except OSError:
            raise
        except Exception as error:
            raise UnreadableImage(f"damaged ({error})") from error

    def close(self) -> None:
        self._segment.cache_clear()
        self._file.close()


def _scale_of(page: Any) -> float | None:
    """From OME's or Aperio's description, or from the resolution."""
    ome = re.search(r'PhysicalSizeX="([^"]+)"', page.description)
    unit = re.search(r'PhysicalSizeXUnit="([nm])m"', page.description)
    if ome and (value := _plausible(ome[1], {"n": 1e-3, "m": 1e3}[unit[1]] if unit else 1)):
        return value
    if aperio := re.search(r"\bMPP *= *([\d.]+)", page.description):
        return _plausible(aperio[1])
    micrometres = (
        1 if re.search(r"unit=(um|micron|\\u00B5m)", page.description) else _MICROMETRES.get(page.resolutionunit)
    )
    dots, per = page.tags.valueof("XResolution", (0, 1))
    down, down_per = page.tags.valueof("YResolution", (dots, per))
    if not math.isclose(dots * down_per, down * per, rel_tol=0.03):
        return None  # No one scale holds.
    return _plausible(per / dots, micrometres) if dots and micrometres else None


def _plausible(value: Any, factor: float = 1) -> float | None:
    with suppress(TypeError, ValueError):
        return mpp if 0.01 <= (mpp := float(value) * factor) <= _COARSEST_MPP else None
    return None
