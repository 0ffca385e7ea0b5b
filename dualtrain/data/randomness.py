"""Random numbers as a pure function of a key.

NumPy does not promise its generators' streams across versions, and a run may move between machines.
"""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    ORDER = 1
    AUGMENT = 2
    DROPOUT = 3
    EFFECTS = 4
    SUBSET = 5
    BALANCE = 6
    FREEZE = 7
    BLOCKS = 8
    BAG = 9
    TILES = 10


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: a bijection on 64-bit integers."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def random_bits(*key: int | np.ndarray) -> np.ndarray:
    """64 bits for each element of the key's parts, which broadcast against each other."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _scramble(state + (np.array(part, np.uint64, ndmin=1) + 1) * np.uint64(0x9E3779B97F4A7C15))
    return state


def uniform(*key: int | np.ndarray) -> np.ndarray:
    return (random_bits(*key) >> np.uint64(11)) / 2.0**53
