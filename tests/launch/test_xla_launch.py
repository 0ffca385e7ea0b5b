"""What only a real TPU needs of the launcher, shown with torch_xla's own code and no TPU."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from dualtrain.backends import xla_launch
from dualtrain.backends.targets import xla_traits
from dualtrain.errors import UserError
from tests.support.layouts import ROOT, finish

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


def test_a_missing_tpu_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    monkeypatch.setattr(xla_launch, "has_tpu", lambda: False)
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    with pytest.raises(UserError, match="no TPU chip"):
        xla_launch.XlaLauncher("auto").launch(print)


def in_new_process(call):
    command = [sys.executable, "-c", f"from tests.launch.test_xla_launch import *; {call}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return finish(subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes), None, timeout=120)


class BusyChip:
    """Unpickled in a replica's process before the device is opened: process 1 can't, and process 0 waits for it."""

    def __reduce__(self):
        return make_chip_busy, ()


def make_chip_busy():
    import torch_xla.core.xla_model as xm

    def open_device():
        if os.environ["PJRT_LOCAL_PROCESS_RANK"] == "1":
            raise RuntimeError("Device or resource busy.")
        time.sleep(600)

    xm.get_xla_supported_devices = open_device


def launch_on_a_busy_chip():
    from torch_xla.experimental import plugins

    two_chips = mock.Mock(physical_chip_count=lambda: 2)
    with mock.patch.multiple(plugins, default=lambda: two_chips, using_dynamic_plugins=lambda: True):
        xla_launch.XlaLauncher("fp32").launch(BusyChip())


@pytest.mark.xla
def test_one_busy_chip_ends_all_processes_with_its_error():
    assert (
        "process 1 could not open its device: Device or resource busy"
        in in_new_process("launch_on_a_busy_chip()").stderr
    )


def multiply(backend):
    import torch_xla

    product = backend.constant([1, 2])[:, None] @ backend.constant([3, 4])[None]
    graph = torch_xla._XLAC._get_xla_tensors_hlo([product])
    backend.end_step()
    return graph


def run_as_on_a_tpu(folder):
    """Two cores in one process, of which the second starts after the first has compiled."""
    replica = xla_launch._Replica(multiply, xla_traits("fp32"), None, Path(folder), folder)
    for index in (0, 1):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(replica, index).result()
    print(xla_launch.fetch(replica.mailbox / "result-000001"))


@pytest.mark.xla
def test_fp32_products_are_exact_and_their_graphs_are_kept(tmp_path):
    result = in_new_process(f"run_as_on_a_tpu({str(tmp_path)!r})")
    assert result.returncode == 0, result.stderr
    assert "operand_precision={highest,highest}" in result.stdout
    assert [path for path in (tmp_path / "xla/fp32/process-0").iterdir() if path.stat().st_size]
