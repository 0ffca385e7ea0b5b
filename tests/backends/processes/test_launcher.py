import os
import signal
import time
from functools import partial

import psutil
import pytest
import torch

import dualtrain
from dualtrain.backends.eager.launcher import EagerLauncher
from dualtrain.backends.processes.launcher import ProcessLauncher
from dualtrain.backends.selection import choose_launcher
from dualtrain.recipe.schema import Hardware


def test_a_plain_command_starts_a_rank_for_each_gpu_unless_a_launcher_has(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    alone = EagerLauncher("cuda", "auto", Hardware().cache_dir)
    assert choose_launcher(Hardware(backend="cuda")) == ProcessLauncher(alone, 4)
    assert choose_launcher(Hardware(backend="cuda", replicas=1)) == alone
    with pytest.raises(dualtrain.UserError, match="there are 4 GPUs"):
        choose_launcher(Hardware(backend="cuda", replicas=5))
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert choose_launcher(Hardware(backend="cuda")) == alone


def _fail(how, backend):
    if backend.rank == 0:
        time.sleep(600)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise dualtrain.UserError("a mistake")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [("kill", dualtrain.RunError, "Replica 1 was killed by SIGKILL"), ("raise", dualtrain.UserError, "a mistake")],
)
def test_one_ranks_failure_reaches_the_caller_and_ends_the_other(how, kind, message):
    before = set(psutil.Process().children())
    with pytest.raises(kind, match=message):
        ProcessLauncher(EagerLauncher("cpu", "auto"), 2).launch(partial(_fail, how))
    assert set(psutil.Process().children()) == before
