"""A TIFF file's first image as its tags describe it, or all its planes as numbers."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import Image, ImageColor
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TiffFile

from dualtrain.images.axes import arranged, frames_and_channels, may_be_frames, settled_axes
from dualtrain.images.dropped import Dropped
from dualtrain.images.files import File, has_folder
from dualtrain.images.formats import MAX_PIXELS, check_pixel_limit
from dualtrain.images.geotiff import Calibration, mask_page
from dualtrain.images.header import Header
from dualtrain.images.ome import FileSet, OutOfReach
from dualtrain.images.orientation import SIDEWAYS, TAG, upright
from dualtrain.images.reductions import is_reduction
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import NeedsBands, Shape, UnreadableImage

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MASK)
_OTHER_SPACES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_MOST_BYTES = 4 * 10**9
_LOSSY = (*_JPEG, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG2000, COMPRESSION.WEBP)
_PREVIEW_SHARE = 0.25
"""Of the image's pixels. A further image that is no larger, and is a reduction or is tiny, is a preview."""
_SLIDE_PIXELS = 2**25
"""A larger image in tiles is not decoded only to be compared with its levels."""
_THUMBNAIL_SIDE = 256


def read_shape(file: IO[bytes]) -> Shape:
    with _first_page(file) as page:
        return _shape(page)


def read_image(data: bytes, backdrop: str) -> Image.Image:
    """Upright, in 8 bits, or grey in 16. `backdrop` is the colour behind its transparent parts."""
    with _first_page(io.BytesIO(data)) as page:
        shape = _shape(page)
        _check_whole(page, len(data))
        shown = _shown(page, _samples(page), shape, backdrop)
        if (mask := mask_page(page)) is not None:
            behind = ImageColor.getrgb(backdrop)[0] * (2**shape.bits - 1) // 255
            shown = np.where(np.atleast_3d(mask.asarray(maxworkers=1))[..., :1] != 0, shown, behind)
        image = Image.fromarray(np.ascontiguousarray(shown[..., 0] if shape.channels == 1 else shown))
        return upright(image, page.tags.valueof(TAG, 1))


def describe(opened: IO[bytes], file: File) -> Header:
    with _first_page(opened) as page:
        # Before the series are asked for, since tifffile would open every file of a set for those.
        try:
            files = FileSet.of(page.parent, file)
        except OutOfReach:
            return Header(channels=1, is_out_of_reach=True)
        if files is not None:
            frames, channels = files.images * files.sizes["Z"] * files.sizes["T"], files.sizes["C"]
            axes = "CYX" if channels > 1 else "YX"
            channels = 3 if channels == 1 and _is_coded(page, axes) else channels
            header = Header(channels, frames, whole="|".join(files.names) if len(files.names) > 1 else "")
            header = replace(header, is_out_of_reach=bool(header.whole) and not has_folder(file))
        else:
            alike, others = _series_of(page)
            shape, axes = _axes_of(page, alike)
            frames, channels = frames_and_channels(shape, settled_axes(shape, axes, False))
            header = Header(channels, frames, has_unnamed_planes=may_be_frames(shape, axes), has_other_pages=others)
        bits, calibration = int(np.max(page.bitspersample)), Calibration.of(page, file)
        alpha = _ends_in_alpha(page, header.channels)
        channels = 3 if _is_cmyk(page, header.channels) else header.channels - alpha
        marked = any(calibration.no_data) or mask_page(page) is not None
        return replace(
            header,
            channels=channels,
            bits=8 if _is_coded(page, axes) else bits,
            has_fixed_range=page.sampleformat in (SAMPLEFORMAT.UINT, SAMPLEFORMAT.VOID) and bits <= 16,
            has_alpha=alpha,
            has_further_channels=channels > (3 if _is_coded(page, axes) else _colour_bands(page))
            or (page.photometric == PHOTOMETRIC.PALETTE and bits > 8),
            has_spare_sample=_has_spare_sample(page),
            needs_display_levels=_needs_display_levels(page),
            is_lossy=page.compression in _LOSSY,
            has_no_data=(marked and (channels, bits) != (3, 8)) or calibration.mask_file is not None,
            rescale=() if _is_coded(page, axes) else calibration.rescale,
        )


def lost(file: IO[bytes]) -> Iterator[Dropped]:
    """What `read_image` leaves out."""
    with _first_page(file) as page:
        is_padded = _has_spare_sample(page) and not np.ptp(_samples(page)[..., 3])
        if page.samplesperpixel > _colour_bands(page) + bool(_alpha(page)) + is_padded:
            yield "channels"
        if _alpha(page):
            yield "alpha"
        if page.bitspersample != 8 and np.max(page.bitspersample) > _shape(page).bits:
            yield "colour"
        alike, others = _series_of(page)
        axes = "I" * (len(alike) > 1) + alike[0].axes
        several = len(alike) * alike[0].size > page.size
        if several and "C" in axes:
            yield "channels"
        if several and set(axes) - set("CYXS"):
            yield "frames"
        if others:
            yield "pages"


def read_planes(
    data: bytes, file: File, packing: Packing, mapped: bool, alone: bool, dropped: set[Dropped]
) -> tuple[np.ndarray, int, bool]:
    """The values as [frames, height, width, channels], their orientation, and whether the last channel is alpha.

    Invalid pixels are NaN, or 0 among levels that are not `mapped` by a range. With `alone`, the other files of an
    OME-TIFF are not read.
    """
    with _whole_image(io.BytesIO(data), file, alone) as page:
        alike, others = _series_of(page)
        dropped.update(["pages"] if others else [])
        check_pixel_limit(page.imagelength, page.imagewidth)
        if len(alike) * alike[0].nbytes > _MOST_BYTES:
            raise UnreadableImage(f"its planes are above the limit of {_MOST_BYTES // 10**9} GB")
        pages = [each for series in alike for each in _pages_of(series)]
        for each in pages:
            if each is None:
                raise ValueError("some of its planes are missing")
            _check_whole(each, each.parent.filehandle.size)
        shape, axes = _axes_of(page, alike)
        if not _is_coded(page, alike[0].axes):
            planes = [series.asarray(maxworkers=1) for series in alike]
            values = np.stack(planes) if len(planes) > 1 else planes[0]
        elif page.photometric == PHOTOMETRIC.PALETTE and len(pages) * page.size < len(alike) * alike[0].size:
            values = _palette(page)[np.stack([series.asarray(maxworkers=1) for series in alike])]  # One IFD for all.
        else:  # Each page may have a colour table of its own.
            values = np.stack([_shown(own := _with_tags(each), _samples(own), _shape(page), "white") for each in pages])
        if packing.display_levels and _needs_display_levels(page):
            values = _levels(values, page.bitspersample, _shape(page).bits)
            values = ~values if page.photometric == PHOTOMETRIC.MINISWHITE else values
        stack = arranged(values.reshape(shape), settled_axes(shape, axes, packing.frames))
        if _is_cmyk(page, stack.shape[3]) and not packing.keeps_inks:
            inks = Image.frombytes("CMYK", (stack.shape[2], len(stack) * stack.shape[1]), stack.tobytes())
            stack = np.asarray(inks.convert("RGB")).reshape(*stack.shape[:3], 3)
        calibration = Calibration.of(page, file)
        invalid = None if _is_coded(page, alike[0].axes) else calibration.missing(stack)
        if (valid := calibration.valid(page)) is not None:
            invalid = ~valid if invalid is None else invalid | ~valid
        if packing.bands and packing.bands.rescaled and not _is_coded(page, alike[0].axes):
            stack = calibration.rescaled(stack)
        if invalid is not None:
            stack = np.where(invalid, 0 if stack.dtype.kind in "ub" and not mapped else np.float32(np.nan), stack)
        return stack, page.tags.valueof(TAG, 1), _ends_in_alpha(page, stack.shape[3])


def read_axes(file: File) -> tuple[tuple[int, ...], str]:
    """The shape and the axes of all its frames."""
    with file.open("rb") as opened, _whole_image(opened, file, alone=False) as page:
        shape, axes = _axes_of(page, _series_of(page)[0])
        return shape, settled_axes(shape, axes, True)


def _series_of(page: Any) -> tuple[list[Any], bool]:
    """The page's series and those like it, as when pages were appended one by one. With whether there are others."""
    every = [each for each in page.parent.series if not (each.keyframe.is_reduced or each.keyframe.is_mask)]
    own = next((each for each in every if each.keyframe.offset == page.offset), None)
    own = own or (every[0] if every and page.parent.is_ome else None)  # Its first plane may lie in another file.
    alike = [each for each in every if own and (each.shape, each.dtype) == (own.shape, own.dtype)] or [page]
    others = [each.keyframe for each in every if not any(each is same for same in alike)]
    if page.is_svs or not all(_is_preview(each, page) for each in others):
        return alike, not page.is_svs
    # tifffile takes pages for the levels of a pyramid by their sizes alone.
    others += [level.keyframe for level in (own.levels[1:] if own else ()) if not level.keyframe.is_reduced]
    return alike, not _are_reductions([each for each in others if not _is_thumbnail(each, page)], page)


def _are_reductions(others: list[Any], page: Any) -> bool:
    pixels = page.imagelength * page.imagewidth
    if not others or pixels > (_SLIDE_PIXELS if page.is_tiled else MAX_PIXELS) or page.nbytes > _MOST_BYTES:
        return True

    def values(each: Any) -> np.ndarray:
        return _palette(each)[_samples(each)[..., 0]] if each.photometric == PHOTOMETRIC.PALETTE else _samples(each)

    first = values(page)
    return all(is_reduction(values(each), first) for each in others)


def _is_thumbnail(other: Any, page: Any) -> bool:
    share = other.imagelength * other.imagewidth / (page.imagelength * page.imagewidth)
    return max(other.imagelength, other.imagewidth) <= _THUMBNAIL_SIDE and share < _PREVIEW_SHARE**2


def _is_preview(other: Any, page: Any) -> bool:
    if other.dtype != np.uint8 and (other.dtype, other.samplesperpixel) != (page.dtype, page.samplesperpixel):
        return False  # Such as the coarser bands of a satellite.
    height, width = other.imagelength / page.imagelength, other.imagewidth / page.imagewidth
    return _is_thumbnail(other, page) or (height * width <= 1.1 * _PREVIEW_SHARE and abs(height / width - 1) < 0.1)


def _pages_of(series: Any) -> list[Any]:
    pages = getattr(series, "pages", None)
    return [series] if pages is None else list(pages)


def _with_tags(page: Any) -> Any:
    """tifffile reads only the offsets of a series' later pages."""
    return page.keyframe if page.index == page.keyframe.index else page.aspage()


def _is_coded(page: Any, axes: str) -> bool:
    """Whether its numbers stand for colours, and are not amounts. A microscope's are, whatever their LUT."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        return "C" not in axes and page.bitspersample <= 8
    return page.photometric not in (*_GREY, PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED)


def _is_cmyk(page: Any, channels: int) -> bool:
    return page.photometric == PHOTOMETRIC.SEPARATED and channels == 4 and page.dtype == np.uint8


def _needs_display_levels(page: Any) -> bool:
    is_grey = page.photometric in _GREY and page.samplesperpixel == 1 and page.sampleformat == SAMPLEFORMAT.UINT
    return is_grey and (page.photometric == PHOTOMETRIC.MINISWHITE or page.bitspersample not in (1, 8, 16))


def _axes_of(page: Any, alike: list[Any]) -> tuple[tuple[int, ...], str]:
    """Of these series together, with coded colours as RGB."""
    shape, axes = tuple(alike[0].shape), alike[0].axes
    if _is_coded(page, axes):
        kept = [at for at, axis in enumerate(axes) if axis != "S"]
        shape, axes = (*(shape[at] for at in kept), 3), axes.replace("S", "") + "S"
    return ((len(alike), *shape), "I" + axes) if len(alike) > 1 else (shape, axes)


def _ends_in_alpha(page: Any, channels: int) -> bool:
    """As in GDAL, only the second of two bands or the fourth of four can be a mask."""
    alpha = _alpha(page)
    return alpha is not None and channels in (2, 4) and channels == page.samplesperpixel == alpha[0] + 1


def _has_spare_sample(page: Any) -> bool:
    return page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4 and _alpha(page) is None


def _samples(page: Any) -> np.ndarray:
    """[height, width, samples]"""
    planes, _, height, width, samples = page.shaped
    stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return stored.transpose(1, 2, 0, 3).reshape(height, width, planes * samples)


def _check_whole(page: Any, file_bytes: int) -> None:
    if any(offset + count > file_bytes for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)):
        raise ValueError("it ends before its pixels do")


@contextmanager
def _whole_image(opened: IO[bytes], file: File, alone: bool) -> Iterator[Any]:
    """The first page, in a TiffFile whose series span all the files of its image."""
    with _first_page(opened) as page:
        if (files := FileSet.of(page.parent, file)) is None:
            yield page
            return
    opened.seek(0)
    with TiffFile(opened, is_ome=False) if alone else files.opened(file) as tiff:
        yield tiff.pages.first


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


def _palette(page: Any) -> np.ndarray:
    entries = page.colormap.T  # They should have 16 bits, and some programs write 8.
    return (entries >> 8 * (entries.max() > 255)).astype(np.uint8)


def _shown(page: Any, stored: np.ndarray, shape: Shape, backdrop: str) -> np.ndarray:
    """[height, width, 1 or 3]"""
    colours, top = stored[..., : _colour_bands(page)], 2**shape.bits - 1
    if page.photometric == PHOTOMETRIC.PALETTE:
        colours = _palette(page)[colours[..., 0].astype(np.intp)]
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
        band = stored[..., alpha[0], None]
        if band.itemsize > 1 and band.max() == 255:  # GDAL takes an alpha band of 16 bits that ends there for a mask.
            opacity = band / np.float32(255)
        else:
            opacity = _levels(band, page.bitspersample, shape.bits) / np.float32(top)
        behind = ImageColor.getrgb(backdrop)[0] / 255 * top
        mixed = colours * (1 if alpha[1] else opacity) + behind * (1 - opacity)
        colours = mixed.round().clip(0, top).astype(colours.dtype)
    return colours


def _levels(values: np.ndarray, depth: int | tuple[int, ...], bits: int) -> np.ndarray:
    """Samples of `depth` bits, over the range of `bits`. Wider integers must hold values of 16 bits."""
    if isinstance(depth, tuple):  # Such as 5, 6 and 5 bits, which tifffile widens itself.
        depth = 8 * values.itemsize
    if (values.dtype.kind == "i" or depth > 16) and (values.min() < 0 or values.max() > 65535):
        raise NeedsBands(f"its values, {values.min()} to {values.max()}, are not within 0 to 65535")
    if depth == bits or depth >= 16:
        return (values >> 8 if bits == 8 < depth else values).astype(f"u{bits // 8}")
    return (values * np.float32((2**bits - 1) / (2**depth - 1))).round().astype(f"u{bits // 8}")
