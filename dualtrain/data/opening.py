"""Opening one entry of `data.path`, whatever kind of container it is and wherever it lies."""

from pathlib import Path

from dualtrain.data.shards import ShardSet, is_shard_set
from dualtrain.data.source import IndexedSource
from dualtrain.recipe.schema import Hardware, Source


def open_source(source: Source, hardware: Hardware) -> IndexedSource:
    return ShardSet(Path(source.path).expanduser())


def is_container(address: str) -> bool:
    """Whether `open_source` is the way to read this, rather than as raw images. It may yet be damaged."""
    return is_shard_set(Path(address).expanduser())


def exists(address: str) -> bool:
    return Path(address).expanduser().exists()


def absolute(address: str) -> str:
    """The same place, from any working directory."""
    return str(Path(address).expanduser().resolve())
