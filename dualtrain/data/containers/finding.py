"""The container files that an address names: one, a folder of them, or a pattern."""

import fnmatch
import re
from itertools import islice

from braceexpand import braceexpand

from dualtrain.errors import UserError
from dualtrain.storage.addresses import base_name, checked, is_http, join
from dualtrain.storage.transfer import list_folder

MAX_FILES = 100_000
_CONTAINER = re.compile(r"\.(tar|tgz|tfrec|tfrecords?)(-\d+-of-\d+)?(\.gz|\.bz2|\.xz|\.zst)?$", re.IGNORECASE)


def names_containers(address: str) -> bool:
    """By its form alone: a container's name, or a pattern in its last part."""
    name = base_name(checked(address))
    return bool(_CONTAINER.search(name) or re.search(r"\*|\{.*(\.\.|,).*\}", name))


def container_files(address: str) -> list[str]:
    """Patterns give their own order, and folders that of the names. Empty for a folder without containers."""
    address = checked(address)
    if not names_containers(address):
        return [join(address, name) for name in _files_in(address) if _CONTAINER.search(name)]
    try:
        expanded = list(islice(braceexpand(address, escape=False), MAX_FILES + 1))
    except ValueError:
        raise UserError(f"{address} opens a brace and leaves it open. Write it like train-{{000..099}}.tar.") from None
    if len(expanded) > MAX_FILES:
        raise UserError(f"{address} names more than {MAX_FILES:,} files. Narrow the pattern.")
    return list(dict.fromkeys(file for pattern in expanded for file in _matches(checked(pattern))))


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
