"""What kind of container a file is, by its first bytes."""

import re
import tarfile
from contextlib import suppress
from typing import Literal

from dualtrain.data.containers.tfrecords import is_tfrecord

Kind = Literal["tar", "tfrecord", "zip", "parquet", "compressed"]
START_BYTES = tarfile.BLOCKSIZE
_COMPRESSED = re.compile(rb"\x1f\x8b|BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x78\x9c|7z\xbc\xaf|Rar!\x1a")


def kind_of(start: bytes) -> Kind | None:
    if is_tfrecord(start):
        return "tfrecord"
    with suppress(tarfile.HeaderError):
        tarfile.TarInfo.frombuf(start[:START_BYTES], "utf-8", "surrogateescape")
        return "tar"
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return "zip"
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    return "compressed" if _COMPRESSED.match(start) else None
