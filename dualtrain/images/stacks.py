"""Any file as the numbers that it holds: [frames, height, width, channels], upright."""

import io

import imagecodecs
import numpy as np
from PIL import Image, ImageSequence

from dualtrain.images.codecs import as_unreadable, dicom_reader, has_deep_colour, open_image
from dualtrain.images.dropped import Dropped
from dualtrain.images.formats import check_pixel_limit, is_array, is_dicom, is_tiff
from dualtrain.images.instruments import MAX_CHANNELS
from dualtrain.images.orientation import orientation_of, upright_array
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage


def read_stack(data: bytes, packing: Packing, dropped: set[Dropped], measuring: bool = False) -> np.ndarray:
    """Only with `packing.frames` are there several frames. `measuring` is for a range that is still to be found."""
    file, bands, orientation = io.BytesIO(data), packing.bands, 1
    with as_unreadable():
        if is_array(file):
            values = np.load(file, allow_pickle=False)
            axes = _guessed_axes(values.shape, packing.frames)
        elif is_dicom(file):
            as_measured = measuring or bool(bands and (bands.windows or bands.range))
            return dicom_reader().read_frames(data, packing.frames, as_measured, bool(bands), dropped)
        elif is_tiff(file):
            from dualtrain.images.tiff import read_planes

            values, axes, orientation = read_planes(data, dropped)
            # tifffile writes any array so, and its tags then don't say which axis is which.
            axes = _guessed_axes(values.shape, packing.frames) if axes in ("QYX", "QQYX") else axes
            axes = "CYX" if axes == "IYX" and not packing.frames else axes
        else:
            image = open_image(file)
            orientation, values, axes = orientation_of(image), _by_pillow(image, data, packing.frames, dropped), "TYXS"
        stack = _arranged(values, axes)
    if stack.dtype.kind not in "buif" or not stack.size:
        raise UnreadableImage(f"it holds {stack.dtype} {list(values.shape)}, and not an image of real numbers")
    check_pixel_limit(*stack.shape[1:3])
    if len(stack) > 1 and not packing.frames:
        dropped.add("frames")
    stack = upright_array(stack if packing.frames else stack[:1], orientation)
    return stack * np.uint8(255) if stack.dtype == bool else stack.astype(stack.dtype.newbyteorder("="), copy=False)


def _guessed_axes(shape: tuple[int, ...], frames: bool) -> str:
    """The channels are the shorter of the first and the last axis. Frames come first, or after two equal sides."""
    if len(shape) not in (2, 3, 4):
        raise UnreadableImage(f"an array of shape {list(shape)} is no image")
    if len(shape) == 2:
        return "YX"
    first, last = shape[-3], shape[-1]
    if len(shape) == 3 and (frames or min(first, last) > 16 * MAX_CHANNELS):
        return "YXT" if shape[0] == shape[1] != shape[2] else "TYX"
    return "T" * (len(shape) - 3) + ("CYX" if first < last else "YXC")


def _arranged(values: np.ndarray, axes: str) -> np.ndarray:
    groups = [[at for at, axis in enumerate(axes) if axis not in "YXCSE"], [axes.index("Y")], [axes.index("X")]]
    groups.append([at for at, axis in enumerate(axes) if axis in "CSE"])
    shape = [int(np.prod([values.shape[at] for at in group])) for group in groups]
    return values.transpose([at for group in groups for at in group]).reshape(shape)


def _by_pillow(image: Image.Image, data: bytes, frames: bool, dropped: set[Dropped]) -> np.ndarray:
    if has_deep_colour(image, data) and image.format != "PPM":
        decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
        return np.atleast_3d(decode(data))[None]
    if has_deep_colour(image, data):
        dropped.add("levels")
    if image.format != "MPO" and getattr(image, "is_animated", False):
        if frames:
            return np.stack([np.asarray(each.convert("RGB")) for each in ImageSequence.Iterator(image)])
        dropped.add("frames")
    if image.mode in ("P", "PA", "1"):
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    values = np.atleast_3d(np.asarray(image))
    return (values.astype(np.uint16) if image.mode == "I" and image.format == "PPM" else values)[None]
