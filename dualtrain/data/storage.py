"""Files at any fsspec address."""

import re
import time
from pathlib import Path

import fsspec

_PAUSES = (0.1, 0.5, 2.0, 8.0)


def is_remote(address: str | Path) -> bool:
    return re.match(r"(?!file://)[A-Za-z][\w+.:-]+://", str(address)) is not None


def upload(path: Path, address: str) -> None:
    """Copy a local file to an address, which then holds all of it or what it held before. Raises OSError."""
    filesystem, target = fsspec.core.url_to_fs(address)
    for pause in _PAUSES:
        try:
            return filesystem.put_file(str(path), target)
        except OSError:
            time.sleep(pause)
    return filesystem.put_file(str(path), target)
