"""The real training step under a plan, on real tensors or on fake ones."""

from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed._tools.mod_tracker import ModTracker

from dualtrain.backends.tracing import TracingBackend
from dualtrain.memory.apply.policy import apply_policy
from dualtrain.models.network import place_model
from dualtrain.planning.phase_trace import fake_model
from dualtrain.training.schedule import Pace
from dualtrain.training.startup import new_state
from dualtrain.training.step import Step


class _Tracker(MemTracker):
    """Without its table of modules, which forbids calling one twice."""

    def __enter__(self):
        with mock.patch.object(ModTracker, "__enter__"):
            return super().__enter__()

    def __exit__(self, *error):
        with mock.patch.object(ModTracker, "__exit__"):
            return super().__exit__(*error)


def _step(phase_model, stage, backend, model):
    apply_policy(model, stage.policy, backend)
    grouping = phase_model.layout(backend.replicas).grouping(stage.micro_batch, backend)
    parts = new_state(model, [phase_model], backend), phase_model, backend, grouping, stage.accumulation
    return Step(*parts, images_at_once=stage.policy.images_at_once)


def real_steps(phase_model, stage, backend):
    """Two steps, so that the second holds the optimizer's state. Passes after the second would add nothing."""
    step = _step(phase_model, stage, backend, place_model(phase_model.build(backend.traits), backend))
    pair = [phase_model.blank_batch(stage.micro_batch, backend.staging) for _ in range(2)]
    for passes in (1, min(2, stage.accumulation)):
        assert step(lambda n=passes: pair[:n], Pace(1e-4)).read().applied


def fake_step_peak(phase_model, stage, target):
    """The live bytes of the real step's pass, beside gradients and AdamW's two moments, by PyTorch's own count."""
    backend, mode = TracingBackend(target), FakeTensorMode(allow_non_fake_inputs=True)
    model = fake_model(phase_model, backend, mode)
    with mode:
        step = _step(phase_model, stage, backend, model)
        pair = [phase_model.blank_batch(stage.micro_batch, backend.staging) for _ in range(2)]
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        gradients_and_moments = [t for p in model.parameters() for t in (p.grad, p.clone(), p.clone())]
        tracker = _Tracker()
        tracker.track_external(*model.state_dict().values(), *gradients_and_moments, *pair[0], *pair[1])
        with tracker:
            step.accumulate(pair[:1])
    return sum(device["Total"] for device in tracker.get_tracker_snapshot("peak").values())
