"""What the replicas settle between them: who shares a machine, that all have one task, and who writes."""

import multiprocessing
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.processes.signals import SUPERVISED
from dualtrain.backends.protocol import Backend, Target
from dualtrain.errors import RunError, UserError
from dualtrain.recipe.comparison import differences, learning_settings
from dualtrain.runs.folder import RunFolder
from dualtrain.storage.addresses import is_remote
from dualtrain.training.job import Job


@dataclass(frozen=True)
class Machine:
    replicas: int
    pids: list[int]
    """Of its replicas, and of the launcher that started them."""
    is_first_replica: bool


def meet(backend: Backend, job: Job) -> Machine:
    """Find the replicas on this machine, and check that all machines were given the same work."""
    recipe = job.recipe
    settings = learning_settings(recipe) | {
        "the data's fingerprint": job.dataset.fingerprint,
        "the split's fingerprint": job.labels.split_fingerprint,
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
    everyone = gather_json(backend, {"host": host, "pids": pids, "settings": settings})
    for rank, other in enumerate(everyone):
        form = f"{{}} is {{}} on rank 0 and {{}} on rank {rank}"
        if changes := list(differences(everyone[0]["settings"], other["settings"], form)):
            raise UserError(f"The ranks were given different work: {'; '.join(changes)}. Make them equal.")
    here = [rank for rank, other in enumerate(everyone) if other["host"] == host]
    return Machine(len(here), sorted({pid for rank in here for pid in everyone[rank]["pids"]}), here[0] == backend.rank)


def agreed_target(backend: Backend) -> Target:
    """With the capacity of the smallest device."""
    target = backend.target()
    return replace(target, capacity_bytes=min(gather_json(backend, target.capacity_bytes)))


def _host() -> str:
    """Equal for processes that see each other's ids. Cloned machines and containers may share a name."""
    name = socket.gethostname()
    with suppress(OSError):
        name += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return name


def on_writer(backend: Backend, work: Callable[[], Any]) -> Any:
    """Rank 0 does the work. Every replica waits for it, and gets its result, as JSON, or its error."""
    try:
        outcome = {"result": work() if backend.rank == 0 else None}
    except (UserError, RunError) as error:
        gather_json(backend, {"error": str(error), "by_user": isinstance(error, UserError)})
        raise
    outcome = gather_json(backend, outcome)[0]
    if "error" in outcome:
        raise (UserError if outcome["by_user"] else RunError)(outcome["error"])
    return outcome["result"]


def on_writer_at_length(backend: Backend, work: Callable[[Callable[[], bool]], Any]) -> Any:
    """As `on_writer`, for work that may outlast a collective's timeout.

    It must call its argument every few seconds, which tells it whether any replica was asked to stop.
    """

    def exchange(done: bool) -> tuple[bool, bool]:
        dones, stops = zip(*gather_json(backend, [done, backend.interrupted()]), strict=True)
        return dones[0], any(stops)

    def patient_work() -> Any:
        try:
            return work(lambda: exchange(False)[1])
        finally:
            exchange(True)

    while backend.rank != 0 and not exchange(False)[0]:
        pass
    return on_writer(backend, patient_work)


def check_writer_is_ahead(backend: Backend, job: Job) -> None:
    """Without a shared disk, machines that swap their ranks would silently train the saved steps again."""
    if backend.replicas == 1 or is_remote(job.recipe.run.dir):
        return
    folder, step = RunFolder(job.recipe.run.dir), -1
    with suppress(UserError):  # Whatever else lies at this path on another machine is not this run's concern.
        folder.check_continues(job.recipe, job.card)
        step = folder.newest_step()
    places = gather_json(backend, [step, f"{folder.path} on {socket.gethostname()}"])
    step, place = max(places)
    if step > places[0][0]:
        raise UserError(
            f"{place} holds this run up to step {step}, which rank 0's {places[0][1]} does not. Only rank 0 reads "
            "checkpoints: copy the folder to its machine, or give the other machine rank 0."
        )
