"""Which axes of an array are its frames, rows, columns and channels. The letters are tifffile's."""

import math

import numpy as np

from dualtrain.images.instruments import MAX_CHANNELS
from dualtrain.images.shapes import UnreadableImage

_CHANNEL_AXES = "CSE"
_UNNAMED = ("QYX", "QQYX")
"""tifffile writes any array so, and its tags then don't say which axis is which."""


def guessed_axes(shape: tuple[int, ...], frames: bool) -> str:
    """The channels are the shorter of the first and the last axis. Frames come first, or after two equal sides."""
    if len(shape) not in (2, 3, 4):
        raise UnreadableImage(f"an array of shape {list(shape)} is no image")
    if len(shape) == 2:
        return "YX"
    first, last = shape[-3], shape[-1]
    if len(shape) == 3 and (frames or min(first, last) > 16 * MAX_CHANNELS):
        return "YXT" if shape[0] == shape[1] != shape[2] else "TYX"
    return "T" * (len(shape) - 3) + ("CYX" if first < last else "YXC")


def settled_axes(shape: tuple[int, ...], axes: str, frames: bool) -> str:
    """A TIFF's axes. Grey pages that say nothing of themselves are channels, unless `frames` are kept."""
    if axes in _UNNAMED:
        return guessed_axes(shape, frames)
    return "CYX" if axes == "IYX" and not frames else axes


def may_be_frames(shape: tuple[int, ...], axes: str) -> bool:
    """Whether the channels that `settled_axes` finds could be the slices of a stack."""
    if axes == "QYX":
        return guessed_axes(shape, False) == "CYX" or shape[2] > MAX_CHANNELS
    return axes == "IYX"


def frames_and_channels(shape: tuple[int, ...], axes: str) -> tuple[int, int]:
    frames, _, _, channels = (math.prod(shape[at] for at in group) for group in _groups(axes))
    return frames, channels


def arranged(values: np.ndarray, axes: str) -> np.ndarray:
    """Arrange the values as [frames, height, width, channels]."""
    groups = _groups(axes)
    shape = [math.prod(values.shape[at] for at in group) for group in groups]
    return values.transpose([at for group in groups for at in group]).reshape(shape)


def stack_numbers(shape: tuple[int, ...], axes: str) -> np.ndarray:
    """Number the frames, so that the slices of one time point and position share a number."""
    places = _groups(axes)[0]
    sizes = [shape[at] for at in places]
    along = next((index for index, at in enumerate(places) if axes[at] == "Z"), len(places) - 1)
    others = [1 if index == along else size for index, size in enumerate(sizes)]
    return np.broadcast_to(np.arange(math.prod(others)).reshape(others), sizes).ravel()


def _groups(axes: str) -> list[list[int]]:
    frames = [at for at, axis in enumerate(axes) if axis not in "YX" + _CHANNEL_AXES]
    return [frames, [axes.index("Y")], [axes.index("X")], [at for at, axis in enumerate(axes) if axis in _CHANNEL_AXES]]
