"""The samples of a WebDataset tar. Only images, `.cls`, `.txt` and `.json` are looked at, and nothing is unpickled."""

import json
import posixpath
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any, BinaryIO

from dualtrain.data.containers.found import Found, Malformed
from dualtrain.images.codecs import EXTENSIONS
from dualtrain.recipe.schema import Source


def scan_tar(file: BinaryIO, source: Source) -> Iterator[Found]:
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            members = (member for member in tar if member.isfile() and _key_and_suffix(member)[1])
            for key, group in groupby(members, lambda member: _key_and_suffix(member)[0]):
                parts = {_key_and_suffix(member)[1]: (member.offset_data, _read(file, member)) for member in group}
                yield _sample(key, parts, source)
            # tarfile takes a cut between two members for the end.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end")
    except tarfile.TarError as error:
        raise Malformed(f"is truncated or not a tar ({error}). Copy it again.") from error


def _key_and_suffix(member: tarfile.TarInfo) -> tuple[str, str]:
    """WebDataset's rule: the key ends at the name's first dot. Hidden files get no suffix."""
    folder, name = posixpath.split(member.name.removeprefix("./"))
    stem, _, suffix = name.partition(".")
    return posixpath.join(folder, stem), suffix.lower() if stem else ""


def _read(file: BinaryIO, member: tarfile.TarInfo) -> bytes:
    file.seek(member.offset_data)
    if len(data := file.read(member.size)) != member.size:
        raise tarfile.ReadError(f"it ends inside {member.name}")
    return data


def _sample(key: str, parts: dict[str, tuple[int, bytes]], source: Source) -> Found:
    images = [suffix for suffix in parts if f".{suffix}".endswith(EXTENSIONS)]
    if source.image_feature is not None:
        images = [suffix for suffix in parts if suffix == source.image_feature.lower().removeprefix(".")]
    if len(images) != 1:
        raise Malformed(
            f"has {len(images) or 'no'} images in sample {key}, whose files end in {', '.join(parts)}. Keep a sample's "
            "files together, and name the image's ending in image_feature, as in data.path=[{path: ..., "
            "image_feature: jpg}]."
        )
    try:
        columns = _columns({suffix: data for suffix, (_, data) in parts.items()})
    except (ValueError, RecursionError) as error:
        raise Malformed(f"has a label in sample {key} that is not UTF-8 text or JSON ({error}). Mend it.") from error
    if source.id_feature is not None and source.id_feature not in columns:
        raise Malformed(f"has no {source.id_feature} in sample {key}. Set id_feature to one of {', '.join(columns)}.")
    return Found(columns[source.id_feature] if source.id_feature else key, *parts[images[0]], columns)


def _columns(parts: dict[str, bytes]) -> dict[str, str]:
    content = json.loads(parts.get("json", b"{}"))
    fields = content if isinstance(content, dict) else {"json": content}
    columns = {name: _cell(value) for name, value in fields.items()}
    for suffix, data in parts.items():
        if suffix.rpartition(".")[2] in ("cls", "txt"):
            columns[suffix] = data.decode("utf-8-sig").strip()
    if "cls" in columns:
        columns.setdefault("label", columns["cls"])
    return columns


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
