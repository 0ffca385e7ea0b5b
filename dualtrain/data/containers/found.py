"""What a container's reader reports of each sample."""

from typing import NamedTuple


class Found(NamedTuple):
    id: str
    offset: int
    """Of the image's bytes in the file."""
    image: bytes
    columns: dict[str, str]


class Malformed(Exception):
    """What is wrong with a container, as the rest of a sentence that begins with its name."""
