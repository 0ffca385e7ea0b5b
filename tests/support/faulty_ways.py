"""A plugin that gives each way the fault which $FAULTS names for it, in the trial's processes alone."""

import json
import os
import time

import torch

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.processes.signals import SUPERVISED
from dualtrain.training import step
from dualtrain.training.trial import attempt

_PAUSE_SECONDS = 0.05


def _commit(fault, parameters):
    if fault == "crash":
        os.abort()
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "memory":
        raise torch.OutOfMemoryError("injected")
    elif fault == "error":
        raise ValueError("no such kernel")
    elif fault == "wrong":
        parameters[3].grad.mul_(1.02)
    time.sleep({"slower": 4, "faster": 0}.get(fault, 1) * _PAUSE_SECONDS)


def _install():
    faults, on = json.loads(os.environ["FAULTS"]), []
    accumulate = step.Step.accumulate

    def faulty(self, *args, **kwargs):
        total = accumulate(self, *args, **kwargs)
        _commit(faults.get(max(on, key=list(faults).index, default=None)), self._parameters)
        return total

    step.Step.accumulate, attempt._TIMED_SECONDS = faulty, 0
    EagerBackend.compile = lambda _, function, **__: on.append("compile") or function
    EagerBackend.capture = lambda _, work: on.append("cuda_graph") or work
    EagerBackend.search_kernels = lambda _, search: on.extend(["autotune"] * search)


if SUPERVISED in os.environ:
    _install()
