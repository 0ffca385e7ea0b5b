"""Bringing all replicas to one state. Only rank 0 reads weights and checkpoints, so no disk need be shared."""

import socket
from dataclasses import dataclass

import psutil
import torch

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend
from dualtrain.errors import UserError
from dualtrain.models.network import place_model
from dualtrain.models.optimizers import build_optimizer
from dualtrain.recipe.comparison import differences, learning_settings
from dualtrain.training.job import Job
from dualtrain.training.state import Snapshot, State


@dataclass(frozen=True)
class Machine:
    replicas: int
    pids: list[int]
    """Of its replicas, and of the launcher that started them."""
    is_first_replica: bool


def meet(backend: Backend, job: Job) -> Machine:
    """Find the replicas on this machine, and check that all machines were given the same work."""
    run, process = job.recipe.run, psutil.Process()
    settings = learning_settings(job.recipe) | {
        "the data's fingerprint": job.shards.fingerprint,
        "the split's fingerprint": job.labels.split_fingerprint,
        "the precision": backend.traits.precision,
        "run.log_every": run.log_every,
        "run.stop_at_step": run.stop_at_step,
    }
    pids = [process.pid] + ([process.ppid()] if backend.replicas > 1 else [])
    everyone = gather_json(backend, {"host": socket.gethostname(), "pids": pids, "settings": settings})
    for rank, other in enumerate(everyone):
        if changes := list(differences(everyone[0]["settings"], other["settings"])):
            raise UserError(f"Rank {rank} was given other work than rank 0: {'; '.join(changes)}. Make them equal.")
    here = [rank for rank, other in enumerate(everyone) if other["host"] == socket.gethostname()]
    return Machine(len(here), sorted({pid for rank in here for pid in everyone[rank]["pids"]}), here[0] == backend.rank)


def initial_state(backend: Backend, job: Job, snapshot: Snapshot | None) -> State:
    """The state of rank 0's `snapshot`, or of step 0 if it has none."""
    pretrained = job.recipe.model.pretrained and backend.rank == 0 and snapshot is None
    model = place_model(job.workload.build(backend.traits, pretrained), backend)
    state = State(model, build_optimizer(model, job.recipe.train, backend.traits))
    snapshot = _share(backend, snapshot)
    if snapshot is None:
        backend.broadcast(list(model.state_dict().values()))
    else:
        state.restore(snapshot)
    backend.end_step()
    return state


def _share(backend: Backend, snapshot: Snapshot | None) -> Snapshot | None:
    if backend.replicas == 1:
        return snapshot
    mine = snapshot.tensors if snapshot else {}
    shapes = {name: (list(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for name, tensor in mine.items()}
    shapes, outline = gather_json(backend, [shapes, snapshot and snapshot.outline])[0]
    if outline is None:
        return None
    # With an extra axis: XLA would take a lone 0 or 1 for a constant, and the replicas' graphs would differ.
    placed = [
        (mine[name] if mine else torch.zeros(shape, dtype=getattr(torch, dtype)))[None].to(backend.device)
        for name, (shape, dtype) in shapes.items()
    ]
    backend.broadcast(placed)
    return Snapshot({name: tensor.cpu()[0] for name, tensor in zip(shapes, placed, strict=True)}, outline)
