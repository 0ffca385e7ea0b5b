"""The container files that an address names: one, a folder of them, or a pattern."""

import fnmatch
import posixpath
import re
from itertools import islice

from braceexpand import braceexpand

from dualtrain.data.containers.kinds import START_BYTES, kind_of
from dualtrain.data.roles import role_of
from dualtrain.errors import UserError
from dualtrain.system.addresses import base_name, checked, is_http, join
from dualtrain.system.transfer import describe, list_folder, read_range

MAX_FILES = 100_000
_CONTAINER = re.compile(r"\.(tar|tgz|tfrec|tfrecords?)(-\d+-of-\d+)?(\.gz|\.bz2|\.xz|\.zst)?$", re.IGNORECASE)


def names_containers(address: str) -> bool:
    """Whether an address looks like containers: a container's name, or a pattern in its last part."""
    name = base_name(checked(address))
    return bool(_CONTAINER.search(name) or re.search(r"\*|\{.*(\.\.|,).*\}", name))


def container_files(address: str) -> list[str]:
    """Patterns give their own order, and folders that of the names. Empty for a folder without containers."""
    address = checked(address)
    if not names_containers(address):
        return [address] if _is_container(address) else _containers_in(address)
    try:
        expanded = list(islice(braceexpand(address, escape=False), MAX_FILES + 1))
    except ValueError:
        raise UserError(f"{address} opens a brace and leaves it open. Write it like train-{{000..099}}.tar.") from None
    if len(expanded) > MAX_FILES:
        raise UserError(f"{address} names more than {MAX_FILES:,} files. Narrow the pattern.")
    return list(dict.fromkeys(file for pattern in expanded for file in _matches(checked(pattern))))


def _is_container(address: str) -> bool:
    """By its content."""
    entry = describe(address)
    if entry is None or entry.is_folder or not entry.bytes:
        return False
    return kind_of(read_range(address, 0, min(START_BYTES, entry.bytes))) in ("tar", "tfrecord")


def _containers_in(folder: str) -> list[str]:
    """Those with such a name. Or else those without an extension, as train-00000-of-01024, or in train/ and val/."""
    entries = {name: is_folder for name, is_folder in list_folder(folder).items() if not name.startswith(".")}
    files = [name for name, is_folder in entries.items() if not is_folder]
    if named := [join(folder, name) for name in files if _CONTAINER.search(name)]:
        return named
    bare = [
        join(folder, name)
        for name in files
        if re.fullmatch(r"(\.(bin|dat|records?|[\d-]+))?", posixpath.splitext(name)[1])
    ]
    if any(map(_is_container, bare[:3] + bare[-3:])):  # A folder of DICOMs has thousands of such files.
        # One that is named like a container is kept, so that its damage is reported.
        found = [file for file in bare if _is_container(file)]
        forms = {re.sub(r"\d", "", file) for file in found}
        return [file for file in bare if re.sub(r"\d", "", file) in forms]
    splits = [join(folder, name) for name, is_folder in entries.items() if is_folder and role_of(name)]
    return [join(split, name) for split in splits for name in _files_in(split) if _CONTAINER.search(name)]


def _matches(pattern: str) -> list[str]:
    name = base_name(pattern)
    if "*" not in name:
        return [pattern]
    folder, mark, query = pattern.partition("?") if is_http(pattern) else (pattern, "", "")
    folder = (folder.removesuffix(name) or ".") + mark + query
    if not (names := fnmatch.filter(_files_in(checked(folder)), name)):
        raise UserError(f"No file matches {pattern}. A * works only in the file's name, in a listed folder.")
    return [join(folder, name) for name in names]


def _files_in(folder: str) -> list[str]:
    return [name for name, is_folder in list_folder(folder).items() if not is_folder and not name.startswith(".")]
