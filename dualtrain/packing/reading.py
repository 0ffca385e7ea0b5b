"""A sample's files as frames of levels, for `--channels` and `--frames`."""

from itertools import pairwise

import numpy as np

from dualtrain.images.bands import as_levels, is_levels
from dualtrain.images.dropped import Dropped
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import NeedsBands, UnreadableImage
from dualtrain.images.stacks import read_stack
from dualtrain.packing.samples import Samples


def read_values(
    samples: Samples, index: int, packing: Packing, dropped: set[Dropped], measuring: bool = False
) -> np.ndarray:
    """As `read_stack`, with the channels of all its files."""
    stacks = [read_stack(path.read_bytes(), packing, dropped, measuring) for path in samples.paths(index)]
    if len({each.dtype for each in stacks}) > 1 and all(map(is_levels, stacks)):
        stacks = [each * np.uint16(257 if each.itemsize == 1 else 1) for each in stacks]
    return _joined(stacks, "its channels' files")


def read_frames(samples: Samples, index: int, packing: Packing, dropped: set[Dropped]) -> np.ndarray:
    """uint8 or uint16 [frames, height, width, channels]."""
    if (bands := packing.bands) is None:
        values = read_values(samples, index, packing, dropped)
        if not is_levels(values) or (values.shape[3], values.itemsize) not in ((1, 1), (1, 2), (3, 1)):
            raise NeedsBands(f"its frames have {values.shape[3]} channel(s) of {values.dtype}")
        return values
    around = samples.around(index, bands.neighbours)
    levels = {index: as_levels(read_values(samples, index, packing, dropped), bands, dropped)}
    for side in (around[len(around) // 2 :], around[len(around) // 2 :: -1]):
        for nearer, at in pairwise(side):
            try:
                if at not in levels:
                    levels[at] = as_levels(read_values(samples, at, packing, dropped), bands, dropped)
            except UnreadableImage:  # It is named in its own turn.
                levels[at] = levels[nearer]
    if not bands.neighbours or (len(around) > 1 and len(levels[index]) == 1):
        return _joined([levels[at] for at in around], "its neighbouring slices")
    frames, shifts = levels[index], range(-bands.neighbours, bands.neighbours + 1)
    return _joined([frames[(np.arange(len(frames)) + shift).clip(0, len(frames) - 1)] for shift in shifts], "")


def _joined(stacks: list[np.ndarray], what: str) -> np.ndarray:
    if len(sizes := {each.shape[:3] for each in stacks}) > 1:
        raise UnreadableImage(f"{what} differ in size: {' and '.join(f'{h}x{w}' for _, h, w in sorted(sizes))}")
    return stacks[0] if len(stacks) == 1 else np.concatenate(stacks, 3)
