"""Sorting a DICOM series, or the frames of one file, into stacks: the slices that are each other's neighbours."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

_SAME_PLANE = 0.999
"""The cosine of 2.6 degrees."""
_SAME_DEPTH_MM = 0.01


@dataclass(frozen=True)
class Slice:
    study: str = ""
    series: str = ""
    depth: float | None = None
    """Along the normal of its plane, in millimetres."""
    number: int | None = None
    orientation: tuple[float, ...] = ()
    """The directions of its rows and columns."""
    kind: tuple[str, ...] = ()
    """What all slices of a stack share, such as their size and whether they are scout views."""
    phase: tuple[str, ...] = ()
    """The tags that may tell two passes over the same anatomy apart, such as the echo and the acquisition."""


def stacks_of(slices: Sequence[Slice]) -> list[list[int]]:
    """The positions in `slices` of each stack, in anatomical order."""
    planes: list[tuple[float, ...]] = []

    def plane(index: int) -> int:
        own = slices[index].orientation
        for number, other in enumerate(planes):
            if own == other or (own and other and np.dot(own, other) / 2 > _SAME_PLANE):
                return number
        planes.append(own)
        return len(planes) - 1

    stacks = _split(list(range(len(slices))), lambda index: (slices[index].kind, plane(index)))
    for tag in range(max((len(each.phase) for each in slices), default=0)):
        stacks = [part for stack in stacks for part in _by_phase(slices, stack, tag)]
    return [part for stack in stacks for part in _in_order(slices, stack)]


def is_ordered(stack: Sequence[Slice]) -> bool:
    """Whether the headers say which slice follows which."""
    places = [(each.depth, each.number) for each in stack]
    known = any(None not in values for values in zip(*places, strict=True))
    return len(stack) < 2 or (known and len(set(places)) == len(places))


def _split(indexes: list[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    parts = defaultdict(list)
    for index in indexes:
        parts[key(index)].append(index)
    return list(parts.values())


def _by_phase(slices: Sequence[Slice], stack: list[int], tag: int) -> list[list[int]]:
    """A scanner may also count its acquisitions up within one pass, so only parts that cover the same depths count."""
    parts = _split(stack, lambda index: slices[index].phase[tag : tag + 1])
    if len(parts) in (1, len(stack)):
        return [stack]
    if any(slices[index].depth is None for index in stack):
        return parts if len(set(map(len, parts))) == 1 and len(parts) <= len(parts[0]) else [stack]
    depths = [[slices[index].depth or 0.0 for index in part] for part in parts]
    spans = sorted((min(each), max(each)) for each in depths)
    overlap = any(later[0] < earlier[1] + _SAME_DEPTH_MM for earlier, later in pairwise(spans))
    return parts if overlap and any(high - low > _SAME_DEPTH_MM for low, high in spans) else [stack]


def _in_order(slices: Sequence[Slice], stack: list[int]) -> list[list[int]]:
    """Where positions still repeat, the first slice at each is one stack, the second another, and so on."""
    numbered = all(slices[index].number is not None for index in stack)
    stack = sorted(stack, key=lambda index: slices[index].number or 0) if numbered else stack
    if any(slices[index].depth is None for index in stack):
        return [stack]
    places: list[list[int]] = []
    for index in sorted(stack, key=lambda index: slices[index].depth or 0.0):
        if not places or (slices[index].depth or 0.0) - (slices[places[-1][0]].depth or 0.0) > _SAME_DEPTH_MM:
            places.append([])
        places[-1].append(index)
    if len(places) == 1:  # A cine loop or a time series of one slice.
        return [stack]
    if not numbered:
        return [[index for place in places for index in place]]
    places = [sorted(place, key=lambda index: slices[index].number or 0) for place in places]
    return [[place[turn] for place in places if turn < len(place)] for turn in range(max(map(len, places)))]
