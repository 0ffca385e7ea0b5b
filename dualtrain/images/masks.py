"""Segmentation masks, as shards store them.

In memory a mask is uint8 [planes, height, width]. Classes that exclude each other share one plane, which holds each
pixel's class. Classes that may overlap each have a plane of 0 and 1. In either, IGNORE marks a pixel without a label.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import imagecodecs
import numpy as np

IGNORE = 255
BACKGROUND = "background"
BLOCK_SIDE = 512
RunOrder = Literal["columns", "rows"]


@dataclass(frozen=True)
class Masking:
    """What a data set's masks mean."""

    classes: tuple[str, ...]
    overlapping: bool = False
    values: tuple[str, ...] = ()
    """How the user's files draw each class: a grey level such as `255`, or a colour such as `#ff0000`."""
    run_order: RunOrder = "columns"
    """How run-length codes count the pixels: down each column, or along each row."""

    @property
    def planes(self) -> int:
        return len(self.classes) if self.overlapping else 1

    @property
    def values_per_plane(self) -> int:
        return 2 if self.overlapping else min(len(self.classes), IGNORE)

    @property
    def marked(self) -> list[int]:
        """The places of all classes but the background."""
        return [at for at, name in enumerate(self.classes) if name != BACKGROUND]

    def of_each_class(self, mask: np.ndarray) -> np.ndarray:
        """bool [classes, height, width]."""
        return mask == (1 if self.overlapping else np.arange(len(self.classes), dtype=np.uint8)[:, None, None])

    def counts(self, mask: np.ndarray) -> np.ndarray:
        """Each class's pixels."""
        return np.array([np.count_nonzero(each) for each in self.of_each_class(mask)])

    def fits_into(self, other: "Masking") -> bool:
        """Whether these masks can be written in the other's classes, as when a test set lacks a rare one."""
        if other.overlapping:
            return set(self.classes) - {BACKGROUND} <= set(other.classes)
        return not self.overlapping and set(self.classes) <= set(other.classes)

    def translated(self, mask: np.ndarray, other: "Masking") -> np.ndarray:
        """One of these masks in the classes of a masking that it `fits_into`."""
        if (self.classes, self.overlapping) == (other.classes, other.overlapping):
            return mask
        result = np.zeros((other.planes, *mask.shape[1:]), np.uint8)
        for name, marked in zip(self.classes, self.of_each_class(mask), strict=True):
            if name in other.classes:
                at = other.classes.index(name)
                result[at if other.overlapping else 0][marked] = 1 if other.overlapping else at
        result[:, (mask == IGNORE).all(0)] = IGNORE
        return result

    def translated_counts(self, counts: np.ndarray, other: "Masking") -> np.ndarray:
        """Likewise for rows of `counts`."""
        return counts @ (np.array(self.classes)[:, None] == np.array(other.classes))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Masking":
        return cls(tuple(saved["classes"]), saved["overlapping"], tuple(saved["values"]), saved["run_order"])


class Layer(IntEnum):
    """What a member of a tar holds beside a sample's image."""

    MASK = 0
    """The mask, at the size of that image."""
    IMAGE_BLOCK = 1
    MASK_BLOCK = 2
    """A large image and its mask are also stored in squares at full resolution, so that a tile needs only a few."""


def encode_mask(mask: np.ndarray) -> bytes:
    """A grey PNG, with the planes one below the other."""
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(mask.reshape(-1, mask.shape[2])), level=3))


def decode_mask(encoded: bytes, planes: int) -> np.ndarray:
    stacked = imagecodecs.png_decode(encoded)
    return stacked.reshape(planes, -1, stacked.shape[1])


def nearest(count: int, size: int) -> np.ndarray:
    """For each of `count` pixels, the nearest of `size` pixels that cover the same length."""
    return ((2 * np.arange(count) + 1) * size // (2 * count)).astype(np.intp)


def resized_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if mask.shape[1:] == tuple(size):
        return mask
    return mask[:, nearest(size[0], mask.shape[1])][:, :, nearest(size[1], mask.shape[2])]


def reduced_mask(mask: np.ndarray, factor: int) -> np.ndarray:
    """The mask of an image that was decoded `factor` times smaller."""
    rows, columns = (np.arange(factor // 2, side + factor // 2, factor).clip(max=side - 1) for side in mask.shape[1:])
    return mask if factor == 1 else mask[:, rows][:, :, columns]
