"""Bringing all replicas to one state. Only rank 0 reads weights and checkpoints, so no disk need be shared."""

from functools import partial
from typing import Any

import torch
from torch import nn

from dualtrain.backends.exchange import gather_json, on_writer
from dualtrain.backends.protocol import Backend
from dualtrain.errors import UserError, quoted
from dualtrain.models.freezing import set_frozen
from dualtrain.models.heads import task_head
from dualtrain.models.lora import keep_updates
from dualtrain.models.network import place_model
from dualtrain.models.optimizers import build_optimizer
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.plugins import registered
from dualtrain.runs.checkpoints import Snapshot
from dualtrain.runs.initial_weights import load_initial_weights
from dualtrain.tasks.objective import frozen_on
from dualtrain.training.ema import ModelEma
from dualtrain.training.state import State

_CLASSIFIER_SPREAD = 1e-3


def initial_state(backend: Backend, phase_models: list[PhaseModel], snapshot: Snapshot | None) -> State:
    """The state of rank 0's `snapshot`, or of step 0 if it has none."""
    first = phase_models[0]
    settings, snapshot = first.recipe.model, share(backend, snapshot)
    pretrained = settings.pretrained and not settings.init_from and backend.rank == 0 and snapshot is None
    model = first.build(backend.traits, pretrained)
    if settings.pretrained and snapshot is None and registered("model", settings.name):
        on_writer(backend, partial(_check_frozen, model, first))
    if (settings.pretrained or settings.init_from) and snapshot is None and not registered("model", settings.name):
        _shrink_classifier(model)
    if settings.init_from and snapshot is None:
        stated, classes = bool(settings.mean or settings.std or first.encoding.scales), first.encoding.main.names
        on_writer(backend, partial(load_initial_weights, model, settings.init_from, classes, settings.init_ema, stated))
    if settings.lora and snapshot is not None:
        keep_updates(model, [name.removeprefix("model/") for name in snapshot.tensors])
    model = place_model(model, backend)
    if snapshot is None:
        backend.broadcast(list(model.state_dict().values()))
    state = new_state(model, phase_models, backend)
    if snapshot is not None:
        state.restore(snapshot)
    backend.end_step()
    return state


@torch.no_grad()
def _shrink_classifier(model: Any) -> None:
    """Start a pretrained backbone's new classifier near zero, so that its random logits need not be unlearned first.

    timm's own start suits 1,000 classes: with a few, an EfficientNet's weights are ten times as large. At exactly zero,
    the first step would give the backbone no gradient, and the trial of speed-ups would have nothing to compare.
    """
    classifiers = head.classifier if (head := task_head(model)) else model.get_classifier()
    for layer in classifiers if isinstance(classifiers, tuple) else [classifiers]:
        if isinstance(layer, nn.Linear | nn.Conv2d) and (spread := layer.weight.square().mean().sqrt()) > 0:
            layer.weight.mul_(_CLASSIFIER_SPREAD / spread)


def _check_frozen(model: nn.Module, first: PhaseModel) -> None:
    """Planning, a resume and the other replicas build it without pretrained weights."""
    fixed = {name for name, each in model.named_parameters() if each.is_floating_point() and not each.requires_grad}
    if names := sorted(fixed - set(first.frozen)):
        raise UserError(
            f"{first.recipe.model.name} freezes {quoted(names, 3)} only when `pretrained` is true, and it is also "
            "built without. Freeze them in both cases, or name them in train.freeze."
        )


def new_state(model: nn.Module, phase_models: list[PhaseModel], backend: Backend) -> State:
    """One optimizer serves all phases. It makes a parameter's state when that first has a gradient."""
    train = phase_models[0].recipe.train
    set_frozen(model, phase_models[-1].stateless)
    state = State(model, build_optimizer(model, train, backend.traits))
    state.average = ModelEma(model, train.ema) if train.ema else None
    state.frozen = frozen_on(backend, phase_models[0].encoding.main, phase_models[0].recipe.run.seed)
    return state


def share(backend: Backend, snapshot: Snapshot | None) -> Snapshot | None:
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
