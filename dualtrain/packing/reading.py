"""A sample's files as frames of levels, with their neighbouring slices as further channels."""

from itertools import pairwise

import numpy as np

from dualtrain.images.dropped import Dropped
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.images.stacks import joined_channels, read_levels, read_stack_numbers
from dualtrain.packing.samples import Samples


def read_frames(samples: Samples, index: int, packing: Packing, dropped: set[Dropped]) -> np.ndarray:
    """uint8 or uint16 [frames, height, width, channels]."""
    frames, count = (
        read_levels(samples.paths(index), packing, dropped),
        packing.bands.neighbours if packing.bands else 0,
    )
    if not count:
        return frames
    around, levels = samples.around(index, count), {index: frames}
    if len(around) == 1 or len(frames) > 1:
        return _with_own_neighbours(frames, read_stack_numbers(samples.path(index)), count)
    for side in (around[count:], around[count::-1]):
        for nearer, at in pairwise(side):
            try:
                if at not in levels:
                    levels[at] = read_levels(samples.paths(at), packing, dropped)
            except UnreadableImage:  # It is named in its own turn.
                levels[at] = levels[nearer]
    return joined_channels([levels[at] for at in around], "its neighbouring slices")


def _with_own_neighbours(frames: np.ndarray, stacks: np.ndarray | None, count: int) -> np.ndarray:
    """A frame's neighbours are those of its own stack, such as one time point of several."""
    stacks = np.zeros(len(frames), int) if stacks is None or len(stacks) != len(frames) else stacks
    around = np.empty((2 * count + 1, len(frames)), int)
    for number in np.unique(stacks):
        own = np.flatnonzero(stacks == number)
        around[:, own] = own[np.add.outer(np.arange(-count, count + 1), np.arange(len(own))).clip(0, len(own) - 1)]
    return np.concatenate([frames[each] for each in around], 3)
