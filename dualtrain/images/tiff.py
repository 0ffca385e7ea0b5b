"""A TIFF file's first image as its tags describe it, or all its planes as numbers."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import Image, ImageColor
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TiffFile

from dualtrain.images.dropped import Dropped
from dualtrain.images.formats import check_pixel_limit
from dualtrain.images.orientation import SIDEWAYS, TAG, upright
from dualtrain.images.shapes import NeedsBands, Shape, UnreadableImage

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MASK)
_OTHER_SPACES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_MOST_BYTES = 4 * 10**9
_NO_DATA = "GDAL_NODATA"


def read_shape(file: IO[bytes]) -> Shape:
    with _first_page(file) as page:
        return _shape(page)


def read_image(data: bytes, backdrop: str) -> Image.Image:
    """Upright, in 8 bits, or grey in 16. `backdrop` is the colour behind its transparent parts."""
    with _first_page(io.BytesIO(data)) as page:
        shape = _shape(page)
        _check_whole(page, data)
        planes, _, height, width, samples = page.shaped
        stored = (
            page.asarray(squeeze=False, maxworkers=1)[:, 0]
            .transpose(1, 2, 0, 3)
            .reshape(height, width, planes * samples)
        )
        return upright(_shown(page, stored, shape, backdrop), page.tags.valueof(TAG, 1))


def lost(file: IO[bytes]) -> Iterator[Dropped]:
    """What `read_image` leaves out."""
    with _first_page(file) as page:
        if page.samplesperpixel > _colour_bands(page) + bool(_alpha(page)):
            yield "channels"
        if _alpha(page):
            yield "alpha"
        if page.bitspersample != 8 and np.max(page.bitspersample) > _shape(page).bits:
            yield "colour"
        alike, others = _series_of(page)
        axes = "I" * (len(alike) > 1) + alike[0].axes
        several = len(alike) * alike[0].size > page.size
        if several and set(axes) & set("CQI"):
            yield "channels"
        if others or (several and "C" not in axes):
            yield "frames"


def _series_of(page: Any) -> tuple[list[Any], bool]:
    """The page's series and those like it, as when pages were appended one by one. With whether there are others."""
    every = [each for each in page.parent.series if not each.keyframe.is_reduced]
    own = next((each for each in every if each.keyframe.offset == page.offset), None)
    alike = [each for each in every if own and (each.shape, each.dtype) == (own.shape, own.dtype)] or [page]
    return alike, len(every) > len(alike)


def read_planes(data: bytes, dropped: set[Dropped]) -> tuple[np.ndarray, str, int]:
    """The stored values, a letter of tifffile's for each axis, and the orientation. A GIS's "no data" is NaN or 0."""
    with _first_page(io.BytesIO(data)) as page:
        if page.photometric not in (*_GREY, PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED):
            return np.atleast_3d(np.asarray(read_image(data, "white"))), "YXS", 1
        alike, others = _series_of(page)
        dropped.update(["pages"] if others else [])
        check_pixel_limit(page.imagelength, page.imagewidth)
        if len(alike) * alike[0].nbytes > _MOST_BYTES:
            raise UnreadableImage(f"its planes are above the limit of {_MOST_BYTES // 10**9} GB")
        for series in alike:
            for each in getattr(series, "pages", None) or [page]:
                _check_whole(each, data)
        planes = [series.asarray(maxworkers=1) for series in alike]
        values = np.stack(planes) if len(planes) > 1 else planes[0]
        if _NO_DATA in page.tags:
            values = np.where(values == page.nodata, 0 if values.dtype.kind == "u" else np.float32(np.nan), values)
        return values, "I" * (len(planes) > 1) + alike[0].axes, page.tags.valueof(TAG, 1)


def _check_whole(page: Any, data: bytes) -> None:
    if any(offset + count > len(data) for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)):
        raise ValueError("it ends before its pixels do")


@contextmanager
def _first_page(file: IO[bytes]) -> Iterator[Any]:
    with TiffFile(file) as tiff:
        # Some cameras put a preview first.
        yield next((page for page in tiff.pages if not getattr(page, "is_reduced", False)), tiff.pages.first)


def _shape(page: Any) -> Shape:
    height, width = page.imagelength, page.imagewidth
    check_pixel_limit(height, width)
    if page.sampleformat not in (SAMPLEFORMAT.UINT, SAMPLEFORMAT.INT, SAMPLEFORMAT.VOID):
        raise NeedsBands("floating-point pixels have no fixed range")
    if page.photometric not in (*_GREY, *_OTHER_SPACES, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
        raise UnreadableImage(f"its {getattr(page.photometric, 'name', 'unknown')} pixels are neither grey nor colour")
    if page.nbytes > _MOST_BYTES:
        raise UnreadableImage(f"its {page.samplesperpixel} bands are above the limit of {_MOST_BYTES // 10**9} GB")
    grey = page.photometric in _GREY and _colour_bands(page) == 1
    sides = (width, height) if page.tags.valueof(TAG, 1) in SIDEWAYS else (height, width)
    return Shape(*sides, 1 if grey else 3, 16 if grey and page.bitspersample > 8 else 8)


def _colour_bands(page: Any) -> int:
    if page.photometric in _GREY:  # GIS tools tag any bands so. The first three are then a picture.
        return 3 if page.samplesperpixel >= 3 and not any(page.extrasamples[:2]) else 1
    return {PHOTOMETRIC.PALETTE: 1, PHOTOMETRIC.SEPARATED: 4}.get(page.photometric, 3)


def _alpha(page: Any) -> tuple[int, bool] | None:
    """Its band, and whether the colours are multiplied by it."""
    first = page.samplesperpixel - len(page.extrasamples)
    for band, meaning in enumerate(page.extrasamples, first):
        if meaning in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA):
            return band, meaning == EXTRASAMPLE.ASSOCALPHA
    return (3, False) if page.photometric == PHOTOMETRIC.RGB and first == 4 else None


def _shown(page: Any, stored: np.ndarray, shape: Shape, backdrop: str) -> Image.Image:
    colours, top = stored[..., : _colour_bands(page)], 2**shape.bits - 1
    if page.photometric == PHOTOMETRIC.PALETTE:
        entries = page.colormap.T  # They should have 16 bits, and some programs write 8.
        colours = (entries >> 8 * (entries.max() > 255)).astype(np.uint8)[colours[..., 0].astype(np.intp)]
    else:
        colours = _levels(colours, page.bitspersample, shape.bits)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colours = top - colours
    space = _OTHER_SPACES.get(page.photometric)
    if space == "YCbCr" and page.compression in _JPEG and page.planarconfig == PLANARCONFIG.CONTIG:
        space = None  # The codec has converted it.
    if space:
        colours = np.asarray(Image.frombytes(space, stored.shape[1::-1], colours.tobytes()).convert("RGB"))
    if alpha := _alpha(page):
        opacity = _levels(stored[..., alpha[0], None], page.bitspersample, shape.bits) / np.float32(top)
        behind = ImageColor.getrgb(backdrop)[0] / 255 * top
        mixed = colours * (1 if alpha[1] else opacity) + behind * (1 - opacity)
        colours = mixed.round().clip(0, top).astype(colours.dtype)
    return Image.fromarray(np.ascontiguousarray(colours[..., 0] if shape.channels == 1 else colours))


def _levels(values: np.ndarray, depth: int | tuple[int, ...], bits: int) -> np.ndarray:
    """Samples of `depth` bits, over the range of `bits`. Wider integers must hold values of 16 bits."""
    if isinstance(depth, tuple):  # Such as 5, 6 and 5 bits, which tifffile widens itself.
        depth = 8 * values.itemsize
    if (values.dtype.kind == "i" or depth > 16) and (values.min() < 0 or values.max() > 65535):
        raise NeedsBands(f"its values, {values.min()} to {values.max()}, are not within 0 to 65535")
    if depth == bits or depth >= 16:
        return (values >> 8 if bits == 8 < depth else values).astype(f"u{bits // 8}")
    return (values * np.float32((2**bits - 1) / (2**depth - 1))).round().astype(f"u{bits // 8}")
