"""Opening one entry of `data.path`, whatever kind of container it is and wherever it lies."""

import os
from contextlib import suppress

from dualtrain.data.containers.finding import container_files, names_containers
from dualtrain.data.containers.foreign import ForeignSet
from dualtrain.data.containers.kinds import START_BYTES, kind_of
from dualtrain.data.shards import ShardSet, is_shard_set
from dualtrain.data.source import IndexedSource
from dualtrain.errors import UserError
from dualtrain.images.settings import Packing
from dualtrain.recipe.schema import Hardware, Source
from dualtrain.system.addresses import checked, is_remote
from dualtrain.system.retries import reason
from dualtrain.system.transfer import describe


def open_source(source: Source, hardware: Hardware, packing: Packing | None = None) -> IndexedSource:
    """`packing` says how the images of tars and TFRecords are converted. Without it, that follows from the images."""
    if files := _foreign_files(source.path):
        return ForeignSet(source, files, hardware, packing)
    if not is_remote(source.path) and os.path.isfile(checked(source.path)):
        raise UserError(
            f"{source.path} is not a tar or a TFRecord file. Pack it with `dualtrain pack`, and name the shards."
        )
    return ShardSet(source.path, hardware)  # Which says what is missing.


def open_sources(sources: list[Source], hardware: Hardware, packing: Packing | None = None) -> list[IndexedSource]:
    """`packing` is for the first that is validated on. If that one's channels are data, the others follow it."""
    first = next((at for at, source in enumerate(sources) if not source.training_only), 0)
    leading = open_source(sources[first], hardware, packing)
    shared = leading.packing if leading.packing.bands else None
    return [leading if at == first else open_source(source, hardware, shared) for at, source in enumerate(sources)]


def is_container(address: str) -> bool:
    """Whether `open_source` is the way to read this, rather than as raw images. It may yet be damaged."""
    if not is_remote(address) and os.path.isfile(path := checked(address)):
        with suppress(OSError), open(path, "rb") as file:
            if kind_of(file.read(START_BYTES)) in ("zip", "parquet", "compressed") and ".tfrec" not in path.lower():
                return False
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
