"""Any file as the numbers that it holds: [frames, height, width, channels], upright."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import IO

import imagecodecs
import numpy as np
from PIL import Image, ImageSequence

from dualtrain.images.axes import arranged, frames_and_channels, guessed_axes, may_be_frames, stack_numbers
from dualtrain.images.bands import as_levels, is_levels
from dualtrain.images.codecs import as_unreadable, dicom_reader, has_deep_colour, nifti_reader, open_image
from dualtrain.images.deep import deep_jpeg_header, read_deep_avif, read_deep_jpeg
from dualtrain.images.dropped import Dropped
from dualtrain.images.files import File
from dualtrain.images.formats import (
    check_pixel_limit,
    is_array,
    is_dicom,
    is_jpeg_2000,
    is_lossy,
    is_of_the_web,
    is_tiff,
    nifti_version,
)
from dualtrain.images.header import PHOTOGRAPH, Header
from dualtrain.images.npy import load_array, read_array_header
from dualtrain.images.orientation import orientation_of, upright_array
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import NeedsBands, UnreadableImage

_EVERYDAY_FORMATS = ("JPEG", "MPO", "PNG", "GIF", "WEBP", "AVIF")
_HEADER_BYTES = 2**16
_PPM_HEADER = re.compile(rb"P([36])(?:\s+(?:#.*\s+)*(\d+)){3}\s")


def read_header(file: File) -> Header:
    """Read a file's header. Raises UnreadableImage if it is no image, and OSError for a failed read."""
    with file.open("rb") as opened, as_unreadable():
        if is_array(opened):
            return _array_header(opened)
        if nifti_version(opened):
            return nifti_reader().describe(opened)
        if is_dicom(opened):
            return dicom_reader().describe(opened)
        if is_tiff(opened):
            from dualtrain.images.tiff import describe

            return describe(opened, file)
        if is_jpeg_2000(opened):
            return _jpeg_2000_header(opened.read(_HEADER_BYTES))
        lossy, start = is_lossy(opened), opened.read(_HEADER_BYTES)
        if start.startswith(b"\xff\xd8"):
            return deep_jpeg_header(start) or PHOTOGRAPH
        image = open_image(opened)
        grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I") or start[24:26] == b"\x10\4"
        return Header(
            channels=1 if grey else 3,
            frames=2 if getattr(image, "is_animated", False) else 1,  # To count a GIF's frames is to read them all.
            bits=16 if image.mode.startswith("I") or has_deep_colour(image, start) else 8,
            has_fixed_range=image.mode != "F",
            has_alpha=image.mode in ("LA", "RGBA"),
            is_lossy=lossy,
            is_everyday=image.format in _EVERYDAY_FORMATS,
        )


def read_values(files: Sequence[File], packing: Packing, dropped: set[Dropped], measuring: bool = False) -> np.ndarray:
    """One image, whose channels may lie in several files. Only with `packing.frames` are there several frames.

    `measuring` is for a range that is still to be found.
    """
    stacks = [_read_stack(file, packing, dropped, measuring, alone=len(files) > 1) for file in files]
    if len({each.dtype for each in stacks}) > 1 and all(map(is_levels, stacks)):
        stacks = [each * np.uint16(257 if each.itemsize == 1 else 1) for each in stacks]
    return joined_channels(stacks, "its channels' files")


def read_levels(files: Sequence[File], packing: Packing, dropped: set[Dropped]) -> np.ndarray:
    """Read values as `read_values` does, and map them to uint8 or uint16."""
    values = read_values(files, packing, dropped)
    if packing.bands:
        return as_levels(values, packing.bands, dropped)
    if not is_levels(values) or (values.shape[3], values.itemsize) not in ((1, 1), (1, 2), (3, 1), (3, 2)):
        raise NeedsBands(f"its frames have {values.shape[3]} channel(s) of {values.dtype}")
    if (values.shape[3], values.itemsize) == (3, 2):
        dropped.add("colour")
        return (values / np.float32(257)).round().astype(np.uint8)
    return values


def joined_channels(stacks: list[np.ndarray], what: str) -> np.ndarray:
    if len(sizes := {each.shape[:3] for each in stacks}) > 1:
        raise UnreadableImage(f"{what} differ in size: {' and '.join(f'{h}x{w}' for _, h, w in sorted(sizes))}")
    return stacks[0] if len(stacks) == 1 else np.concatenate(stacks, 3)


def read_stack_numbers(file: File) -> np.ndarray | None:
    """Number a file's frames, so that those of one phase or time point share a number. None if it does not say."""
    with file.open("rb") as opened, as_unreadable():
        if nifti_version(opened):
            return nifti_reader().read_stack_numbers(opened)
        if is_dicom(opened):
            return dicom_reader().read_stack_numbers(opened)
        if is_tiff(opened):
            from dualtrain.images.tiff import read_axes

            return stack_numbers(*read_axes(file))
    return None


def _read_stack(source: File, packing: Packing, dropped: set[Dropped], measuring: bool, alone: bool) -> np.ndarray:
    data, bands, orientation, has_alpha = source.read_bytes(), packing.bands, 1, False
    file, mapped = io.BytesIO(data), measuring or bool(bands and (bands.windows or bands.range))
    with as_unreadable():
        if is_array(file):
            values = load_array(file)
            stack = arranged(values, guessed_axes(values.shape, packing.frames))
        elif nifti_version(file):
            stack = nifti_reader().read_frames(file)
        elif is_dicom(file):
            stack = dicom_reader().read_frames(data, packing.frames, mapped, bool(bands), dropped)
        elif is_tiff(file):
            from dualtrain.images.tiff import read_planes

            stack, orientation, has_alpha = read_planes(data, source, packing, mapped, alone, dropped)
        elif is_jpeg_2000(file) and ((header := _jpeg_2000_header(data)).bits > 8 or header.channels > 3):
            stack, has_alpha = np.atleast_3d(imagecodecs.jpeg2k_decode(data))[None], header.has_alpha
        elif deep_jpeg_header(data):
            stack = read_deep_jpeg(data)[None]
        else:
            image = open_image(file)
            orientation, stack = orientation_of(image), _by_pillow(image, data, packing, dropped)
            has_alpha = stack.shape[3] in (2, 4) and image.mode != "CMYK"
    if stack.dtype.kind not in "buif" or not stack.size:
        raise UnreadableImage(f"it holds {stack.dtype} {list(stack.shape)}, and not an image of real numbers")
    check_pixel_limit(*stack.shape[1:3])
    if len(stack) > 1 and not packing.frames:
        dropped.add("frames")
    stack = upright_array(stack if packing.frames else stack[:1], orientation)
    stack = stack * np.uint8(255) if stack.dtype == bool else stack.astype(stack.dtype.newbyteorder("="), copy=False)
    alpha = bands.alpha if bands else "mask"
    if has_alpha and alpha == "mask" and not (bands and bands.count == stack.shape[3]):
        if not bands and is_of_the_web(io.BytesIO(data)):
            dropped.update(["alpha"] if stack[..., -1].min() < np.iinfo(stack.dtype).max else [])
            return _over_white(stack)
        return np.where(stack[..., -1:] > 0, stack[..., :-1], np.float32(np.nan) if mapped else 0)
    if bands and alpha == "channel" and not has_alpha and is_levels(stack) and stack.shape[3] in (1, 3):
        colours = stack.repeat(3, 3) if (stack.shape[3], bands.count) == (1, 4) else stack
        return np.concatenate([colours, np.full_like(stack[..., :1], np.iinfo(stack.dtype).max)], 3)
    return stack


def _over_white(stack: np.ndarray) -> np.ndarray:
    """Frames that are pictures show transparency as a single picture does."""
    white = np.iinfo(stack.dtype).max
    opacity = stack[..., -1:] / np.float32(white)
    return (white - (white - stack[..., :-1]) * opacity).round().astype(stack.dtype)


def _by_pillow(image: Image.Image, data: bytes, packing: Packing, dropped: set[Dropped]) -> np.ndarray:
    frames, animated = packing.frames, image.format != "MPO" and getattr(image, "is_animated", False)
    if animated and not frames:
        dropped.add("animation")
    if has_deep_colour(image, data):
        if image.format == "AVIF":
            return read_deep_avif(image, data)[: None if frames else 1]
        if image.format == "PPM":
            return _deep_ppm(data, image.height, image.width)[None]
        if animated and frames:
            values = imagecodecs.apng_decode(data)
            return values.reshape(*values.shape[:3], -1)
        return np.atleast_3d(imagecodecs.png_decode(data))[None]
    if animated and frames:
        mode = image.mode if image.format != "GIF" and image.mode in ("L", "LA", "RGBA") else "RGB"
        return np.stack([np.atleast_3d(np.asarray(each.convert(mode))) for each in ImageSequence.Iterator(image)])
    if image.mode == "CMYK" and not packing.keeps_inks:
        image = image.convert("RGB")
    if image.mode in ("P", "PA", "1"):
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    values = np.atleast_3d(np.asarray(image))
    return (values.astype(np.uint16) if image.mode == "I" and image.format == "PPM" else values)[None]


def _deep_ppm(data: bytes, height: int, width: int) -> np.ndarray:
    """Its stated range spans 16 bits, as Pillow has it for grey."""
    header, count = _PPM_HEADER.match(data), height * width * 3
    if header is None:
        raise ValueError("its header has no end")
    body = data[header.end() :]
    values = np.frombuffer(body, ">u2", count) if header[1] == b"6" else np.array(body.split()[:count], int)
    return (values * (65535 / int(header[2]))).round().astype(np.uint16).reshape(height, width, 3)


def _array_header(file: IO[bytes]) -> Header:
    shape, dtype = read_array_header(file)
    frames, channels = frames_and_channels(shape, guessed_axes(shape, False))
    header = Header(channels, frames, 8 * dtype.itemsize, has_fixed_range=False)  # Arrays are never pictures.
    return replace(header, has_unnamed_planes=len(shape) == 3 and may_be_frames(shape, "QYX"))


def _jpeg_2000_header(data: bytes) -> Header:
    """Pillow opens none of more than four components."""
    start = data.index(b"\xff\x4f\xff\x51")
    count, depth = int.from_bytes(data[start + 40 : start + 42], "big"), data[start + 42]
    bits, signed, alpha = (depth & 0x7F) + 1, depth & 0x80, count in (2, 4)
    return Header(count - alpha, bits=bits, has_fixed_range=not signed and bits <= 16, has_alpha=alpha)
