"""Many packed images in a temporary file, so that a slide's tiles never lie in RAM together."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from dualtrain.images.codecs import PackedImage


class Spool(Sequence[PackedImage]):
    def __init__(self, images: Iterable[PackedImage]) -> None:
        self._file = tempfile.TemporaryFile(prefix="dualtrain-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._entries = [(self._file.tell(), self._file.write(each.data), replace(each, data=b"")) for each in images]
        self._file.flush()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        offset, length, image = self._entries[index]
        return replace(image, data=os.pread(self._file.fileno(), length, offset))
