"""One source file to the bytes that a shard stores: upright, grey or RGB, fitted, JPEG or PNG."""

import importlib
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import IO, Literal

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from dualtrain.errors import UserError
from dualtrain.images import formats
from dualtrain.images.deep import avif_bits, deep_jpeg_header, read_deep_avif, read_deep_jpeg
from dualtrain.images.dropped import Dropped
from dualtrain.images.files import File
from dualtrain.images.formats import MAX_PIXELS, PILLOW_FORMATS, check_pixel_limit, is_dicom, is_tiff
from dualtrain.images.levels import Levels
from dualtrain.images.metadata import without_metadata
from dualtrain.images.orientation import SIDEWAYS, orientation_of, upright
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import NeedsBands, Shape, UnreadableImage

# libjpeg's warnings that mean lost pixels. Its others, such as stray padding, are common and harmless.
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_PNG_DEPTH_OFFSET = 24


@dataclass(frozen=True)
class PackedImage:
    data: bytes
    extension: Literal["jpg", "png", "npy"]
    shape: Shape
    levels: Levels | None = None
    """Of channels that are data."""
    place: tuple[int, ...] | None = None
    """Of a tile, in the slide's finest pixels: its top, left and side, and the slide's height and width."""

    @cached_property
    def crc32(self) -> int:
        return imagecodecs.deflate_crc32(self.data)  # It equals zlib's, and is several times as fast.


def packed_shape(path: File, packing: Packing) -> Shape:
    """The shape that `pack_image` gives, from the file's header alone."""
    with path.open("rb") as file, as_unreadable():
        shape = _shape_without_pillow(file)
        return fitted_shape(shape, packing) if shape else _shape(_open(file), packing)


def describe_bytes(data: bytes) -> tuple[Shape, bool]:
    """Read from the header the upright image's shape, and whether the loader can take these bytes as they are."""
    with as_unreadable():
        if shape := _shape_without_pillow(io.BytesIO(data)):
            return shape, False
        image = _open(io.BytesIO(data))
        shape = _shape(image, Packing())
        return shape, _kept_extension(image, data, shape, Packing()) is not None


def pack_image(path: File, packing: Packing, dropped: set[Dropped] | None = None) -> PackedImage:
    """Pack one file. Raises UnreadableImage if it does not decode whole, and OSError for a failed read.

    What is lost of the file is added to `dropped`.
    """
    return pack_bytes(path.read_bytes(), packing, dropped)


def pack_bytes(data: bytes, packing: Packing, dropped: set[Dropped] | None = None) -> PackedImage:
    with as_unreadable():
        image = _any_image(data)
        shape = _shape(image, packing)
        if dropped is not None:
            dropped.update(_lost(image, data), ["levels"] if _is_deep(image) and shape.bits == 8 else [])
        kept = _kept_extension(image, data, shape, packing)
        if kept and _training_decodes(image, data):
            if kept == "jpg" or not _has_large_chunk(image):
                return PackedImage(without_metadata(data), kept, shape)
            packing = replace(packing, format="png")
        if packing.format is None and formats.is_lossless_jpeg(data):
            packing = replace(packing, format="png")
        return encoded(_upright_pixels(image, data, shape), shape, for_source(packing, io.BytesIO(data)))


def for_source(packing: Packing, file: IO[bytes]) -> Packing:
    """The packing with the format in which this file's pixels are to be encoded."""
    if not packing.lossless or formats.is_lossy(file) or (packing.photographs and formats.is_of_the_web(file)):
        return packing
    return replace(packing, format="png")


def read_pixels(path: File, backdrop: str = "white", dropped: set[Dropped] | None = None) -> np.ndarray:
    """The whole upright image: [height, width] as uint8 or uint16, or [height, width, 3] as uint8.

    `backdrop` is the colour that shows through its transparent parts.
    """
    data = path.read_bytes()
    with as_unreadable():
        image = _any_image(data, backdrop)
        if dropped is not None:
            dropped.update(_lost(image, data))
        if is_dicom(io.BytesIO(data)):
            return np.asarray(image)
        return _upright_pixels(image, data, _shape(image, Packing()), backdrop)


def pack_pixels(pixels: np.ndarray, packing: Packing) -> PackedImage:
    """What `read_pixels` gave, or a part of it, fitted and encoded as `pack_image` would."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    shape = _shape(image, packing)
    return encoded(_upright_pixels(image, b"", shape), shape, packing)


def _lost(image: Image.Image, data: bytes) -> Iterator[Dropped]:
    """`image` is what `_any_image` gave."""
    if is_dicom(file := io.BytesIO(data)):
        yield from dicom_reader().lost(file)
    elif is_tiff(file):
        from dualtrain.images.tiff import lost

        yield from lost(file)
    elif not _is_jpeg(image):
        if getattr(image, "is_animated", False):
            yield "animation"
        if not _is_deep(image) and has_deep_colour(image, data):
            yield "depth" if image.format in ("PNG", "AVIF") else "colour"
        if image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (255, 255):
            yield "alpha"


def has_deep_colour(image: Image.Image, data: bytes) -> bool:
    """Which Pillow cuts to 8 bits."""
    if image.format == "JPEG2000":  # The first component's depth follows the codestream's start.
        return data[data.find(b"\xff\x4f\xff\x51") + 42] & 0x7F >= 8
    if image.format == "AVIF":
        return avif_bits(data) > 8
    if image.format is None:
        return deep_jpeg_header(data) is not None
    if image.format == "PPM":
        return bool(re.match(rb"P[36](\s+(#.*\s+)*\d+){2}\s+(#.*\s+)*(?!255\s)\d{3}", data))
    return image.format == "PNG" and data[_PNG_DEPTH_OFFSET] == 16


def encoded(pixels: np.ndarray, shape: Shape, packing: Packing) -> PackedImage:
    if packing.format == "png" or shape.bits == 16:
        return PackedImage(_encode_png(pixels), "png", shape)
    return PackedImage(_encode_jpeg(pixels, packing.quality), "jpg", shape)


@contextmanager
def as_unreadable() -> Iterator[None]:
    try:
        yield
    except (UnreadableImage, UserError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnreadableImage(f"not a {formats.FORMAT_NAMES} image") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"above the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # Pillow's readers raise nearly every built-in type on damaged files.
        raise UnreadableImage(f"damaged or cut short ({' '.join(str(error).split())})") from error


def dicom_reader() -> ModuleType:
    try:
        return importlib.import_module("dualtrain.images.dicom")
    except ImportError as error:
        raise UserError(f"Reading DICOM needs pydicom 3 ({error}). Run: pip install 'dualtrain[dicom]'") from error


def nifti_reader() -> ModuleType:
    try:
        return importlib.import_module("dualtrain.images.nifti")
    except ImportError as error:
        raise UserError(f"Reading NIfTI needs nibabel ({error}). Run: pip install 'dualtrain[nifti]'") from error


def _shape_without_pillow(file: IO[bytes]) -> Shape | None:
    """Of a DICOM or a TIFF. A DICOM's preamble may be a TIFF's header."""
    if is_dicom(file):
        shape = Shape(*dicom_reader().read_shape(file))
        check_pixel_limit(shape.height, shape.width)
        return shape
    if is_tiff(file):
        from dualtrain.images.tiff import read_shape

        return read_shape(file)
    return None


def _dicom_pixels(data: bytes) -> np.ndarray:
    _shape_without_pillow(io.BytesIO(data))
    return dicom_reader().read_frame(data)


def _any_image(data: bytes, backdrop: str = "white") -> Image.Image:
    """A DICOM or a TIFF is decoded here, and another file only opened."""
    if is_dicom(file := io.BytesIO(data)):
        return Image.fromarray(np.ascontiguousarray(_dicom_pixels(data)))
    if is_tiff(file):
        from dualtrain.images.tiff import read_image

        return read_image(data, backdrop)
    return _open(file)


def open_image(file: IO[bytes]) -> Image.Image:
    image = Image.open(file, formats=PILLOW_FORMATS)
    check_pixel_limit(image.height, image.width)
    return image


def _open(file: IO[bytes]) -> Image.Image:
    if formats.is_array(file):
        raise NeedsBands("an array")
    if formats.nifti_version(file):
        raise NeedsBands("a NIfTI volume")
    try:
        image = open_image(file)
    except UnidentifiedImageError:
        file.seek(0)
        if not deep_jpeg_header(data := file.read()):
            raise
        values = read_deep_jpeg(data)
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else (values >> 8).astype(np.uint8))
    if image.mode == "F":
        raise NeedsBands("floating-point pixels have no fixed range")
    if (image.format, image.mode) == ("AVIF", "L"):
        file.seek(0)
        if avif_bits(data := file.read()) > 8:
            grey = Image.fromarray(read_deep_avif(image, data)[0, ..., 0])
            grey.info = image.info  # With its orientation.
            return grey
    return image


def _has_large_chunk(image: Image.Image) -> bool:
    """Such as a colour profile, which each read would unpack, and which Pillow refuses in other programs."""
    return any(
        isinstance(value, bytes | str) and len(value) >= formats.PILLOWS_USUAL_CHUNK_BYTES
        for value in image.info.values()
    )


def _shape(image: Image.Image, packing: Packing) -> Shape:
    width, height = image.size
    if orientation_of(image) in SIDEWAYS:
        height, width = width, height
    grey = _is_deep(image) or image.mode in ("1", "L", "LA")
    return fitted_shape(Shape(height, width, 1 if grey else 3, 16 if _is_deep(image) else 8), packing)


def fitted_shape(original: Shape, packing: Packing) -> Shape:
    height, width = original.height, original.width
    if packing.size:
        scale = min(1, packing.size[0] / height, packing.size[1] / width)
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
    return Shape(height, width, original.channels, 8 if packing.is_shallow else original.bits)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _is_jpeg(image: Image.Image) -> bool:
    # MPO is a camera's JPEG with a preview or a depth map appended.
    return image.format in ("JPEG", "MPO")


def _kept_extension(image: Image.Image, data: bytes, shape: Shape, packing: Packing) -> Literal["jpg", "png"] | None:
    """The extension under which the file can be stored as it is, if it needs no change."""
    if image.size != (shape.width, shape.height) or orientation_of(image) != 1 or image.has_transparency_data:
        return None
    if _is_jpeg(image) and packing.format != "png" and image.mode in ("L", "RGB"):
        return None if formats.is_lossless_jpeg(data) else "jpg"
    if image.format == "PNG" and packing.format != "jpeg":
        plain = image.mode in ("L", "RGB") or _is_deep(image)
        return "png" if plain and data[_PNG_DEPTH_OFFSET] == shape.bits else None
    return None


def _training_decodes(image: Image.Image, data: bytes) -> bool:
    """False for a whole image that only Pillow reads. Raises for a damaged one."""
    if not _is_jpeg(image):
        image.load()
        return True
    # An eighth of the size, in grey, still reads every coefficient.
    if _decode_jpeg(image, data, eighths=1, grey=True) is not None:
        return True
    # libjpeg reports only its first warning, which may hide a missing end.
    Image.open(io.BytesIO(data), formats=PILLOW_FORMATS).load()
    try:
        simplejpeg.decode_jpeg(data, strict=False)
    except ValueError:
        return False
    return True


def _decode_jpeg(image: Image.Image, data: bytes, eighths: int, grey: bool = False) -> Image.Image | None:
    """The JPEG at `eighths`/8 of its size, or None if it has a quirk that Pillow may forgive."""
    mode, colorspace = ("L", "GRAY") if grey or image.mode == "L" else ("RGBX", "RGBX")
    height, width = math.ceil(image.height * eighths / 8), math.ceil(image.width * eighths / 8)
    try:
        pixels = simplejpeg.decode_jpeg(data, colorspace, min_height=height, min_width=width, strict=True)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise
        return None
    # Both modes are Pillow's own memory layout, so nothing is copied.
    return Image.frombuffer(mode, (pixels.shape[1], pixels.shape[0]), pixels, "raw", mode, 0, 1)


def _upright_pixels(image: Image.Image, data: bytes, shape: Shape, backdrop: str = "white") -> np.ndarray:
    """[height, width] or [height, width, 3], as uint8 or uint16."""
    orientation = orientation_of(image)
    size = (shape.height, shape.width) if orientation in SIDEWAYS else (shape.width, shape.height)
    fitted = upright(_fitted(image, data, size, backdrop), orientation)
    if fitted.mode == "F":
        levels = np.asarray(fitted).clip(0, 65535)
        return levels.round().astype(np.uint16) if shape.bits == 16 else (levels / 257).round().astype(np.uint8)
    return np.asarray(fitted.convert("RGB") if fitted.mode == "RGBX" else fitted)


def _fitted(image: Image.Image, data: bytes, size: tuple[int, int], backdrop: str) -> Image.Image:
    # libjpeg can't reduce a lossless JPEG, and would write all of it into the smaller buffer.
    if _is_jpeg(image) and image.mode in ("L", "RGB") and not formats.is_lossless_jpeg(data):
        eighths = math.ceil(8 * max(size[0] / image.width, size[1] / image.height))
        reduced = _decode_jpeg(image, data, eighths)
        if reduced is not None:
            # The reduced size is rounded up; the box leaves that part of a pixel out.
            right = min(reduced.width, image.width * eighths / 8)
            bottom = min(reduced.height, image.height * eighths / 8)
            return reduced.resize(size, Image.Resampling.BICUBIC, box=(0, 0, right, bottom))
    image.load()
    return _grey_or_rgb(image, backdrop).resize(size, Image.Resampling.BICUBIC)


def _grey_or_rgb(image: Image.Image, backdrop: str) -> Image.Image:
    """Mode L or RGB, or F for 16-bit grey, which `convert` would clip to white."""
    if _is_deep(image):
        levels = np.asarray(image)
        if levels.min() < 0 or levels.max() > 65535:
            raise NeedsBands(f"its values, {levels.min()} to {levels.max()}, are not within 0 to 65535")
        return Image.fromarray(levels.astype(np.float32))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    # Dropping alpha would expose whatever colour an editor left under the transparent parts.
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, backdrop)
    page.paste(layer, mask=layer)
    return page.convert(mode)


def _encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    # simplejpeg, unlike Pillow, lets other threads run while it encodes into memory.
    if pixels.ndim == 2:
        return simplejpeg.encode_jpeg(pixels[:, :, None], quality, "GRAY", "Gray", fastdct=False)
    return simplejpeg.encode_jpeg(pixels, quality, "RGB", "420", fastdct=False)


def _encode_png(pixels: np.ndarray) -> bytes:
    encoded = io.BytesIO()
    # Higher levels take several times as long for a few percent of a photograph's bytes.
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=3)
    return encoded.getvalue()
