"""The CPU with a GPU's traits, and with a graph that binds as CUDA's does: to addresses and to Python's numbers.

As an entry module it is `tests.support.scenarios` on that device.
"""

import runpy
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dualtrain.backends.eager import launcher
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.data.copy_(new)


def pretend_gpu(monkeypatch):
    """Returns a list that gets one entry for each capture: how often it has been replayed."""
    replays = []

    def capture(_, work):
        with Recording() as recording:
            result = work()
        index = len(replays)
        replays.append(0)

        def replay():
            replays[index] += 1
            recording.replay()
            return result

        return replay

    monkeypatch.setattr(
        launcher, "cpu_traits", lambda precision: replace(cpu_traits(precision), gpu=True, sync_batch_norm_kernels=True)
    )
    monkeypatch.setattr(EagerBackend, "capture", capture)
    return replays


if __name__ == "__main__":
    pretend_gpu(pytest.MonkeyPatch())
    runpy.run_module("tests.support.scenarios", run_name="__main__")
