"""Reading .npy files in threads.

numpy parses their header with `ast`. In early releases of Python 3.11 and 3.12, that now and then raises SystemError if
another thread parses too (CPython's issue 106905). A sound image would then count as damaged.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any

import numpy as np

_RETRIES = 20


def load_array(file: IO[bytes]) -> Any:
    return _retried(partial(np.load, allow_pickle=False), file)


def read_array_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and the type. The file is left at the first value."""
    is_first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = _retried(read, file)
    return shape, dtype


def _retried(read: Callable[[IO[bytes]], Any], file: IO[bytes]) -> Any:
    start = file.tell()
    for _ in range(_RETRIES):
        with suppress(SystemError):
            return read(file)
        file.seek(start)
    return read(file)
