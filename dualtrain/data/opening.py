"""Opening one entry of `data.path`, whatever kind of container it is and wherever it lies."""

from dualtrain.data.containers.finding import container_files, names_containers
from dualtrain.data.containers.foreign import ForeignSet
from dualtrain.data.shards import ShardSet, is_shard_set
from dualtrain.data.source import IndexedSource
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware, Source
from dualtrain.storage.addresses import checked, is_remote
from dualtrain.storage.retries import reason
from dualtrain.storage.transfer import describe


def open_source(source: Source, hardware: Hardware) -> IndexedSource:
    files = _foreign_files(source.path)
    # With neither, ShardSet says what is missing.
    return ForeignSet(source, files, hardware) if files else ShardSet(source.path, hardware)


def is_container(address: str) -> bool:
    """Whether `open_source` is the way to read this, rather than as raw images. It may yet be damaged."""
    return is_remote(address) or is_shard_set(address) or bool(_foreign_files(address))


def exists(address: str) -> bool:
    try:
        return names_containers(address) or is_shard_set(address) or describe(checked(address)) is not None
    except OSError:
        return True  # Opening it reports the fault.


def _foreign_files(address: str) -> list[str]:
    try:
        return container_files(address) if names_containers(address) or not is_shard_set(address) else []
    except OSError as error:
        raise UserError(f"Can't read {address}: {reason(error)}. Check the address and the credentials.") from error
