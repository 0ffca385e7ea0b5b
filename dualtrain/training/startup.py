"""Bringing all replicas to one state. Only rank 0 reads weights and checkpoints, so no disk need be shared."""

import torch

from dualtrain.backends.exchange import gather_json
from dualtrain.backends.protocol import Backend
from dualtrain.models.network import place_model
from dualtrain.models.optimizers import build_optimizer
from dualtrain.training.job import Job
from dualtrain.training.state import Snapshot, State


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
