"""An array in a temporary file, for what would be too much to keep in RAM."""

import mmap
import tempfile
import weakref

import numpy as np
import numpy.typing as npt


class DiskArray:
    """Rows that are appended first, and then indexed as numpy's are. Any thread may read them."""

    def __init__(self, dtype: npt.DTypeLike, *row_shape: int) -> None:
        self._dtype, self._row_shape = np.dtype(dtype), row_shape
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, rows: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(rows, self._dtype).data)
        self._file.flush()

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        # A mapping that lasted would count each page that was ever read as this process's memory.
        content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.array(np.frombuffer(content, self._dtype).reshape(-1, *self._row_shape)[index])
