"""A plugin that gives each way the fault which $FAULTS names for it, in the trial's processes alone."""

import json
import os
import time

import torch

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.processes.signals import SUPERVISED
from dualtrain.training import step
from dualtrain.training.trial import attempt

_PAUSE_SECONDS = 0.3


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


def _install():
    faults, on = json.loads(os.environ["FAULTS"]), []
    accumulate = step.Step.accumulate

    def faulty(self, *args, **kwargs):
        total = accumulate(self, *args, **kwargs)
        committed = {faults[speedup] for speedup in on}
        for fault in committed:
            _commit(fault, self._parameters)
        if {"slower", "faster"} & {*faults.values()}:
            time.sleep(_PAUSE_SECONDS * (1 + ("slower" in committed) - ("faster" in committed)))
        return total

    step.Step.accumulate, attempt._TIMED_SECONDS = faulty, 0
    EagerBackend.compile = lambda _, function, **__: on.append("compile") or function
    EagerBackend.capture = lambda _, work: on.append("cuda_graph") or work
    EagerBackend.search_kernels = lambda _, search: on.extend(["autotune"] * search)


if SUPERVISED in os.environ:
    _install()
