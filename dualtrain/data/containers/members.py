"""Where a tar's files lie. webdataset's own iterators don't tell, and pass over links and a missing end."""

import posixpath
import tarfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from dualtrain.data.containers.found import Malformed
from dualtrain.images.files import is_hidden


class Member(NamedTuple):
    name: str
    offset: int
    size: int

    def read(self, file: BinaryIO) -> bytes:
        file.seek(self.offset)
        if len(data := file.read(self.size)) != self.size:
            raise Malformed(f"is truncated: it ends inside {self.name}. Copy it again.")
        return data


def tar_members(file: BinaryIO) -> Iterator[Member]:
    """The members of a tar that are not hidden. A link whose file is not in the tar has no bytes."""
    by_name: dict[str, Member] = {}
    waiting: list[tuple[str, str]] = []
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for entry in tar:
                name = entry.name.removeprefix("./")
                if is_hidden(posixpath.basename(name)) or "__MACOSX" in name.split("/"):
                    continue
                start = posixpath.dirname(name) if entry.issym() else ""
                target = posixpath.normpath(posixpath.join(start, entry.linkname))
                if entry.isfile():
                    by_name[name] = Member(name, entry.offset_data, entry.size)
                    yield by_name[name]
                elif target in by_name and (entry.islnk() or entry.issym()):
                    yield by_name[target]._replace(name=name)
                elif entry.issym():
                    waiting.append((name, target))
            # tarfile takes a cut between two members for the end.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end")
    except tarfile.TarError as error:
        raise Malformed(f"is truncated or not a tar ({error}). Copy it again.") from error
    for name, target in waiting:
        yield by_name.get(target, Member(name, 0, 0))._replace(name=name)
