"""What only a real TPU needs of the launcher, shown with torch_xla's own code and no TPU."""

import os
import sys
from unittest import mock

import pytest

from dualtrain.backends.xla import launcher as xla_launch
from dualtrain.errors import UserError
from tests.support.layouts import run

V5E = {"TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1", "TPU_HOST_BOUNDS": "1,1,1"}
NOTEBOOK = V5E | {"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
SECOND_HOST = {"TPU_ACCELERATOR_TYPE": "v4-16", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1", "TPU_HOST_BOUNDS": "1,1,2"}
SECOND_HOST |= {"TPU_WORKER_HOSTNAMES": "a,b", "CLOUD_TPU_TASK_ID": "1"}
SECOND_HOST |= {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_PROCESS_PORT": "8471"}


@pytest.mark.xla
@pytest.mark.parametrize(
    ("variables", "chips", "places"), [(NOTEBOOK, 8, range(8)), (SECOND_HOST, 4, range(4, 8))], ids=["v5e-8", "pod"]
)
def test_each_chips_process_gets_a_place_of_its_own(variables, chips, places):
    from torch_xla._internal import tpu

    for chip, place in zip(range(chips), places, strict=True):
        machine = variables | {"PJRT_DEVICE": "TPU", "TPU_SKIP_MDS_QUERY": "1"}
        with mock.patch.dict(os.environ, machine), xla_launch._environment():
            tpu.configure_topology(chip, chips)
            addresses = os.environ["TPU_PROCESS_ADDRESSES"].split(",")
            assert (int(os.environ["CLOUD_TPU_TASK_ID"]), len(set(addresses))) == (place, 8)
            assert addresses[place].endswith(f":{os.environ['TPU_PROCESS_PORT']}")
            assert tpu.TpuPlugin().client_create_options()["max_inflight_computations"] == 2


def test_a_job_on_one_chip_keeps_its_port():
    chosen = {"PJRT_DEVICE": "TPU", "TPU_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_PORT": "9000"}
    with mock.patch.dict(os.environ, chosen), xla_launch._environment():
        assert os.environ["TPU_PROCESS_PORT"] == "9000"


def test_the_chips_processes_share_the_hosts_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    monkeypatch.setattr(xla_launch, "usable_cores", lambda: 96)
    monkeypatch.setattr(xla_launch, "tpu_chips", lambda: 8)
    with xla_launch._environment():
        assert os.environ["OMP_NUM_THREADS"] == "12"


def test_a_missing_tpu_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    monkeypatch.setattr(xla_launch, "has_tpu", lambda: False)
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    with pytest.raises(UserError, match="no TPU chip"):
        xla_launch.XlaLauncher("auto").launch(print)


@pytest.mark.xla
def test_rehearsed_replicas_meet_while_their_uploads_are_under_way():
    done = run("xla", "broadcast", entry="tests.support.broadcasts", replicas=2)
    assert done.stdout.splitlines()[-1] == "[[5.0], [5.0]]"
