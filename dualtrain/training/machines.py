"""What the replicas settle between them: who shares a machine, that all have one task, and who writes."""

import multiprocessing
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.processes.signals import SUPERVISED
from dualtrain.backends.protocol import Backend, Target
from dualtrain.errors import UserError
from dualtrain.recipe.comparison import differences, learning_settings
from dualtrain.recipe.schema import Recipe
from dualtrain.runs.card import DataCard
from dualtrain.runs.continuing import Intent, check_continues
from dualtrain.runs.folder import RunFolder
from dualtrain.system.addresses import is_remote
from dualtrain.system.cgroups import allowed_cores, usable_cores


@dataclass(frozen=True)
class Machine:
    replicas: int
    pids: list[int]
    """Of its replicas, and of the launcher that started them."""
    is_first_replica: bool
    cores: int
    """Of all its replicas together. Slurm may bind each to cores of its own."""


def meet(backend: Backend, recipe: Recipe, card: DataCard) -> Machine:
    """Find the replicas on this machine, and check that all machines were given the same work."""
    settings = learning_settings(recipe) | {
        "the data's fingerprint": card.fingerprint,
        "the split's fingerprint": card.split_fingerprint,
        "the precision": backend.traits.precision,
        # These decide when a replica waits for the others, or stops.
        "data.max_unreadable": recipe.data.max_unreadable,
        "hardware.micro_batch": recipe.hardware.micro_batch,
        "run.log_every": recipe.run.log_every,
        "run.stop_at_step": recipe.run.stop_at_step,
    }
    launched = (
        bool({"TORCHELASTIC_RUN_ID", SUPERVISED} & os.environ.keys()) or multiprocessing.parent_process() is not None
    )
    pids, host = [os.getpid(), *[os.getppid()] * launched], _host()
    everyone = gather_json(
        backend, {"host": host, "pids": pids, "cores": sorted(allowed_cores()), "settings": settings}
    )
    for rank, other in enumerate(everyone):
        form = f"{{}} is {{}} on rank 0 and {{}} on rank {rank}"
        if changes := list(differences(everyone[0]["settings"], other["settings"], form)):
            raise UserError(f"The ranks were given different work: {'; '.join(changes)}. Make them equal.")
    here = [rank for rank, other in enumerate(everyone) if other["host"] == host]
    all_pids, cores = ({each for rank in here for each in everyone[rank][key]} for key in ("pids", "cores"))
    return Machine(len(here), sorted(all_pids), here[0] == backend.rank, usable_cores(cores))


def agreed_target(backend: Backend) -> Target:
    """The target that all replicas plan for, with the capacity of the smallest device."""
    target = backend.target()
    return replace(target, capacity_bytes=min(gather_json(backend, target.capacity_bytes)))


def _host() -> str:
    """Equal for processes that see each other's ids. Cloned machines and containers may share a name."""
    name = socket.gethostname()
    with suppress(OSError):
        name += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return name


def check_writer_is_ahead(backend: Backend, intent: Intent) -> None:
    """Refuse a resume in which another machine holds later checkpoints than rank 0's.

    Without a shared disk, machines that swap their ranks would silently train the saved steps again.
    """
    recipe = intent.recipe
    if backend.replicas == 1 or is_remote(recipe.run.dir):
        return
    folder, step = RunFolder(recipe.run.dir), -1
    with suppress(UserError):  # Whatever else lies at this path on another machine is not this run's concern.
        check_continues(folder, intent)
        step = folder.newest_step()
    places = gather_json(backend, [step, f"{folder.path} on {socket.gethostname()}"])
    step, place = max(places)
    if step > places[0][0]:
        raise UserError(
            f"{place} holds this run up to step {step}, which rank 0's {places[0][1]} does not. Only rank 0 reads "
            "checkpoints: copy the folder to its machine, or give the other machine rank 0."
        )
