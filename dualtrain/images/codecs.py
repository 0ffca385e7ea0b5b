"""One source file to the bytes that a shard stores: upright, grey or RGB, fitted, JPEG or PNG."""

import importlib
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, Literal

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from dualtrain.errors import UserError
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import Shape, UnreadableImage

MAX_PIXELS = 250_000_000
_DICOM_EXTENSIONS = (".dcm", ".dicom", ".ima")
EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", *_DICOM_EXTENSIONS)

# Pillow's own limit exists only as a global, and would turn away a 200-megapixel phone photo.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

# Named, because some of Pillow's other readers hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
# libjpeg's warnings that mean lost pixels. Its others, such as stray padding, are common and harmless.
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_PNG_DEPTH_OFFSET = 24
_DICOM_PREAMBLE_BYTES = 128


@dataclass(frozen=True)
class PackedImage:
    data: bytes
    extension: Literal["jpg", "png"]
    shape: Shape


def is_dicom(file: BinaryIO) -> bool:
    """By its content, since scanners often give no extension. It leaves the file at its start."""
    start = file.read(_DICOM_PREAMBLE_BYTES + 4)
    file.seek(0)
    # Without the preamble, a file begins with a tag of group 2 or 8.
    return start[_DICOM_PREAMBLE_BYTES:] == b"DICM" or start.startswith((b"\2\0\0\0UL", b"\2\0\1\0OB", b"\x08\0"))


def packed_shape(path: Path, packing: Packing) -> Shape:
    """The shape that `pack_image` gives, from the file's header alone."""
    with path.open("rb") as file, _as_unreadable():
        return _fitted_shape(_dicom_shape(file), packing) if is_dicom(file) else _shape(_open(file), packing)


def describe_bytes(data: bytes) -> tuple[Shape, bool]:
    """From the header alone: the upright image's shape, and whether the loader can take these bytes as they are."""
    with _as_unreadable():
        if is_dicom(io.BytesIO(data)):
            return _dicom_shape(io.BytesIO(data)), False
        image = _open(io.BytesIO(data))
        shape = _shape(image, Packing())
        return shape, _kept_extension(image, data, shape, Packing()) is not None


def pack_image(path: Path, packing: Packing) -> PackedImage:
    """Raises UnreadableImage for a file that does not decode whole, and OSError for a failed read."""
    return pack_bytes(path.read_bytes(), packing)


def pack_bytes(data: bytes, packing: Packing) -> PackedImage:
    with _as_unreadable():
        if is_dicom(io.BytesIO(data)):
            return pack_pixels(_dicom_pixels(data), packing)
        image = _open(io.BytesIO(data))
        shape = _shape(image, packing)
        kept = _kept_extension(image, data, shape, packing)
        if kept and _training_decodes(image, data):
            return PackedImage(data, kept, shape)
        return _encoded(_upright_pixels(image, data, shape), shape, packing)


def read_pixels(path: Path, backdrop: str = "white") -> np.ndarray:
    """The whole upright image: [height, width] as uint8 or uint16, or [height, width, 3] as uint8.

    `backdrop` is the colour that shows through its transparent parts.
    """
    data = path.read_bytes()
    with _as_unreadable():
        if is_dicom(io.BytesIO(data)):
            return _dicom_pixels(data)
        image = _open(io.BytesIO(data))
        return _upright_pixels(image, data, _shape(image, Packing()), backdrop)


def pack_pixels(pixels: np.ndarray, packing: Packing) -> PackedImage:
    """What `read_pixels` gave, or a part of it, fitted and encoded as `pack_image` would."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    shape = _shape(image, packing)
    return _encoded(_upright_pixels(image, b"", shape), shape, packing)


def _encoded(pixels: np.ndarray, shape: Shape, packing: Packing) -> PackedImage:
    if packing.format == "png" or shape.bits == 16:
        return PackedImage(_encode_png(pixels), "png", shape)
    return PackedImage(_encode_jpeg(pixels, packing.quality), "jpg", shape)


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except (UnreadableImage, UserError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnreadableImage("not a JPEG, PNG, TIFF, WebP, BMP, GIF or DICOM image") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"above the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # Pillow's readers raise nearly every built-in type on damaged files.
        raise UnreadableImage(f"damaged or cut short ({' '.join(str(error).split())})") from error


def _dicom_reader() -> ModuleType:
    try:
        return importlib.import_module("dualtrain.images.dicom")
    except ImportError as error:
        raise UserError(
            f"Reading DICOM needs pydicom 3 and imagecodecs ({error}). Run: pip install 'dualtrain[dicom]'"
        ) from error


def _dicom_shape(file: BinaryIO) -> Shape:
    shape = Shape(*_dicom_reader().read_header(file))
    _check_pixel_limit(shape.height, shape.width)
    return shape


def _dicom_pixels(data: bytes) -> np.ndarray:
    _dicom_shape(io.BytesIO(data))
    return _dicom_reader().read_frame(data)


def _check_pixel_limit(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UnreadableImage(f"{height}x{width} px is above the limit of {MAX_PIXELS // 10**6} megapixels")


def _open(file: BinaryIO) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    _check_pixel_limit(image.height, image.width)
    if image.mode == "F":
        raise UnreadableImage("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    return image


def _orientation(image: Image.Image) -> int:
    try:
        # The base method reads the header only; PNG's override would decode every pixel first.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show an image with damaged EXIF as it is stored.
        return 1
    return value if value in _TO_UPRIGHT else 1


def _shape(image: Image.Image, packing: Packing) -> Shape:
    width, height = image.size
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Whether a TIFF's `size` is already turned depends on Pillow's version.
        width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
    if _orientation(image) in _SIDEWAYS:
        height, width = width, height
    grey = _is_deep(image) or image.mode in ("1", "L", "LA")
    return _fitted_shape(Shape(height, width, 1 if grey else 3, 16 if _is_deep(image) else 8), packing)


def _fitted_shape(original: Shape, packing: Packing) -> Shape:
    height, width = original.height, original.width
    if packing.size:
        scale = min(1, packing.size[0] / height, packing.size[1] / width)
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
    shallow = packing.format == "jpeg" or packing.bits == 8
    return Shape(height, width, original.channels, 8 if shallow else original.bits)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _is_jpeg(image: Image.Image) -> bool:
    # MPO is a camera's JPEG with a preview or a depth map appended.
    return image.format in ("JPEG", "MPO")


def _kept_extension(image: Image.Image, data: bytes, shape: Shape, packing: Packing) -> Literal["jpg", "png"] | None:
    """The extension under which the file can be stored as it is, if it needs no change."""
    if image.size != (shape.width, shape.height) or _orientation(image) != 1 or image.has_transparency_data:
        return None
    if _is_jpeg(image) and packing.format != "png" and image.mode in ("L", "RGB"):
        return "jpg"
    if image.format == "PNG" and packing.format != "jpeg":
        plain = image.mode in ("L", "RGB") or _is_deep(image)
        return "png" if plain and data[_PNG_DEPTH_OFFSET] == shape.bits else None
    return None


def _training_decodes(image: Image.Image, data: bytes) -> bool:
    """False for a whole image that only Pillow reads. Raises for a damaged one."""
    if not _is_jpeg(image):
        image.load()
        return True
    # An eighth of the size still reads every coefficient.
    if _decode_jpeg(image, data, eighths=1) is not None:
        return True
    # libjpeg reports only its first warning, which may hide a missing end.
    Image.open(io.BytesIO(data), formats=_FORMATS).load()
    try:
        simplejpeg.decode_jpeg(data, strict=False)
    except ValueError:
        return False
    return True


def _decode_jpeg(image: Image.Image, data: bytes, eighths: int) -> Image.Image | None:
    """The JPEG at `eighths`/8 of its size, or None if it has a quirk that Pillow may forgive."""
    mode, colorspace = ("L", "GRAY") if image.mode == "L" else ("RGBX", "RGBX")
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
    # Pillow turns a TIFF itself as it loads.
    orientation = 1 if image.format == "TIFF" else _orientation(image)
    size = (shape.height, shape.width) if orientation in _SIDEWAYS else (shape.width, shape.height)
    fitted = _fitted(image, data, size, backdrop)
    if orientation != 1:
        fitted = fitted.transpose(_TO_UPRIGHT[orientation])
    if fitted.mode == "F":
        levels = np.asarray(fitted).clip(0, 65535)
        return levels.round().astype(np.uint16) if shape.bits == 16 else (levels / 257).round().astype(np.uint8)
    return np.asarray(fitted.convert("RGB") if fitted.mode == "RGBX" else fitted)


def _fitted(image: Image.Image, data: bytes, size: tuple[int, int], backdrop: str) -> Image.Image:
    if _is_jpeg(image) and image.mode in ("L", "RGB"):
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
            raise UnreadableImage(f"its values, {levels.min()} to {levels.max()}, are not within 0 to 65535")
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
