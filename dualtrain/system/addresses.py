"""Addresses: local paths and fsspec URLs, both as text."""

import os
import re
from pathlib import Path

import psutil

from dualtrain.dataframes import is_frame
from dualtrain.errors import UserError, shortened

# These run a command, fill in templates, unpickle their own records, or wrap a protocol that may.
_UNSAFE = "pipe|blockcache|cached|filecache|simplecache|reference|dask|generic|dir|asyncwrapper|async_wrapper"
_LONGEST_PATH, _LONGEST_NAME = 4000, 255
_NETWORK_MOUNTS = ("fuse", "nfs", "cifs", "smb", "9p", "lustre", "ceph", "gpfs", "beegfs", "virtiofs", "drvfs")


def is_remote(address: str | Path) -> bool:
    return re.match(r"(?!file://)[A-Za-z][\w+.:-]+://", _text(address)) is not None


def checked(address: str | Path) -> str:
    """The address in the one form that the other functions take. Refuses one that would run something."""
    text = _text(address)
    if re.match(rf"\s*(pipe:|({_UNSAFE}):(:|//))", text, re.IGNORECASE) or re.search(r"::\w+://", text):
        raise UserError(
            f"{text} is refused: dualtrain runs no commands and no chained or caching protocols. Give the files' own "
            "address, such as s3://bucket/shards, and set hardware.cache to keep a local copy."
        )
    return text.rstrip("/") if is_remote(text) else str(Path(text.removeprefix("file://")).expanduser())


def check_paths(**arguments: object) -> None:
    """Refuse a public function's argument that is no path, such as an array. None stands for one left out."""
    for name, value in arguments.items():
        if value is None:
            continue
        if not isinstance(value, str | os.PathLike):
            raise UserError(
                f"{name} must be a path or an address, not a {type(value).__name__}. Save it to a file or a folder, "
                "and give that."
            )
        text = str(value)
        if "\0" in text or len(text) > _LONGEST_PATH or (not is_remote(text) and _has_long_name(text)):
            raise UserError(f"{name} is not a path: {shortened(text)!r} is too long, or holds a zero byte.")


def check_tables(**arguments: object) -> None:
    """The same, where a frame will do too."""
    check_paths(**{name: value for name, value in arguments.items() if not is_frame(value)})


def _has_long_name(path: str) -> bool:
    return "{" not in path and any(len(os.fsencode(name)) > _LONGEST_NAME for name in path.split("/"))


def absolute(address: str | Path) -> str:
    """The same place, from any working directory."""
    text = checked(address)
    return text if is_remote(text) else str(Path(text).resolve())


def is_http(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def join(folder: str, name: str) -> str:
    if not is_http(folder):
        return os.path.join(folder, name)
    path, mark, query = folder.partition("?")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def base_name(address: str) -> str:
    return (address.partition("?")[0] if is_http(address) else address).rstrip("/").rpartition("/")[2]


def is_distant(address: str | Path) -> bool:
    """Whether each read waits for a network: a remote address, or a path on a mounted drive."""
    if is_remote(address):
        return True
    path = Path(absolute(address))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype.startswith(_NETWORK_MOUNTS)


def _text(address: str | Path) -> str:
    # A URL that has been through pathlib has lost a slash.
    return re.sub(r"^(s3a?|gs|gcs|https?|az|abfs|hf):/(?!/)", r"\1://", str(address))
