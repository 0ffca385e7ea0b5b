"""The host's budget of RAM and cores, shared by all replicas of a machine, and the loader that fits it."""

from dataclasses import dataclass

import psutil

from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware
from dualtrain.system.cgroups import Cgroups, lanes, usable_cores
from dualtrain.units import format_bytes, parse_bytes

SHED_AT, STOP_AT = 0.85, 0.95
"""Shares of the budget at which a run gives up its prefetch, and at which it saves and stops."""
_DISTANT_READS = 32
"""At 50 ms a read, these deliver 640 images a second."""


def host_limit_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit.bytes for limit in Cgroups().memory_limits())])


def host_budget_bytes(hardware: Hardware) -> int:
    """Runs that train side by side each get an equal share."""
    return (host_limit_bytes() if hardware.host_memory == "auto" else parse_bytes(hardware.host_memory)) // lanes()


def concurrent_reads(hardware: Hardware, distant: bool) -> int:
    """The number of reads to keep under way. 0 leaves reading to the decoding threads."""
    return _DISTANT_READS * distant if hardware.reads == "auto" else hardware.reads


@dataclass(frozen=True)
class LoaderPlan:
    workers: int
    prefetch: int
    reads: int
    host_bytes: int
    """For all replicas of the machine."""


def plan_loader(
    hardware: Hardware,
    *,
    replicas: int,
    micro_batch: int,
    accumulation: int,
    image_bytes: int,
    taken_bytes: int,
    distant: bool = False,
    cores: int | None = None,
    decodes: bool = True,
) -> LoaderPlan:
    """Workers and prefetch for each of a machine's `replicas`, in the budget beyond `taken_bytes`.

    They share the `cores`, which are by default those of this process. Cached features are only copied, by a
    loader that `decodes` nothing.
    """
    budget, reads = host_budget_bytes(hardware), concurrent_reads(hardware, distant)

    def plan(workers: int, prefetch: int) -> LoaderPlan:
        # Beside those decoded ahead: the batch in use and the one on its way. Pinned blocks round up to
        # a power of two, and a worker holds an image in both of its forms.
        batch_bytes = 2 ** (micro_batch * image_bytes - 1).bit_length()
        readers = min(reads, (prefetch + 1) * micro_batch)
        images = workers + max(workers, readers)
        return LoaderPlan(workers, prefetch, readers, replicas * ((prefetch + 2) * batch_bytes + images * image_bytes))

    cores = cores or usable_cores()
    workers = min(16, max(1, cores // replicas)) if hardware.workers == "auto" else hardware.workers
    prefetch = max(2, min(accumulation, 8), -(-max(2 * workers, reads) // micro_batch))
    if not decodes:
        workers, prefetch, reads = 1, 2, 0
    room = (SHED_AT * budget - taken_bytes) / 2  # The other half is for compilers and checkpoints.
    while plan(workers, prefetch).host_bytes > room and prefetch > 1:
        prefetch -= 1
    if hardware.workers == "auto":
        workers = min(workers, (prefetch + 1) * micro_batch)
    chosen = plan(workers, prefetch)
    if taken_bytes + chosen.host_bytes > STOP_AT * budget:
        raise UserError(
            f"{replicas} replica(s) need {format_bytes(taken_bytes)} of host RAM and {format_bytes(chosen.host_bytes)} "
            f"more for loading, which does not fit {STOP_AT:.0%} of {format_bytes(budget)}. Raise "
            "hardware.host_memory or the container's limit, or pack the images smaller."
        )
    return chosen
