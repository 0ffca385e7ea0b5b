"""The columns in the small files beside an image: `.json`, `.cls` and `.txt`. Nothing is unpickled."""

import json
from contextlib import suppress

from dualtrain.data.tables.json_lines import as_cell

ENDINGS = ("json", "cls", "txt", "class", "label")


def sidecar_columns(parts: dict[str, bytes]) -> dict[str, str]:
    """The columns in a sample's sidecar files, read by their suffixes.

    Raises ValueError or RecursionError for a file that is not UTF-8 text or JSON.
    """
    columns = _fields("json", parts.get("json", b"{}"))
    for suffix, data in parts.items():
        if suffix.rpartition(".")[2] in ("cls", "txt"):
            columns[suffix] = data.decode("utf-8-sig").strip()
    if "cls" in columns:
        columns.setdefault("label", columns["cls"])
    return columns


def named_sidecar_columns(parts: dict[str, bytes]) -> dict[str, str]:
    """The columns in files such as KEY.meta.json and KEY.class."""
    columns: dict[str, str] = {}
    for suffix, data in parts.items():
        with suppress(ValueError, RecursionError):
            if suffix.endswith(".json"):
                columns = _fields(suffix, data) | columns
            elif suffix != "cls" and suffix.rpartition(".")[2] in ("cls", "class", "label"):
                columns.setdefault("label", data.decode("utf-8-sig").strip())
    return columns


def _fields(name: str, data: bytes) -> dict[str, str]:
    content = json.loads(data)
    return {key: as_cell(value) for key, value in (content if isinstance(content, dict) else {name: content}).items()}
