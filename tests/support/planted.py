"""Faults for `doctor --full` to find. Each spoils the runs on the device, and leaves the reference alone."""

import time
from unittest import mock

import torch

from dualtrain.training import step
from dualtrain.training.prefetcher import Prefetcher
from dualtrain.training.state import State


def _after(owner, name, afterwards):
    original = getattr(owner, name)

    def patched(self, *arguments, **options):
        result = original(self, *arguments, **options)
        afterwards(self)
        return result

    return mock.patch.object(owner, name, patched)


def _nudge_rank_1(self):
    next(self._state.model.parameters()).data += 1e-7 * self._backend.rank


FAULTS = {
    "agreement": lambda: _after(step.Step, "accumulate", lambda self: self._parameters[-1].grad.mul_(0.9)),
    "replicas": lambda: _after(step.Step, "_update", _nudge_rank_1),
    "resume": lambda: _after(State, "restore", lambda self: self.optimizer.state.clear()),
    "memory": lambda: _after(step.Step, "_pass", lambda _: torch.ones(40_000_000)),
    "speed": lambda: _after(Prefetcher, "_advance", lambda _: time.sleep(1.5)),
}


def with_fault(name, work, backend):
    (jobs,) = work.args
    if jobs[0].recipe.run.dir.endswith("reference"):
        return work(backend)
    with FAULTS[name]():
        return work(backend)
