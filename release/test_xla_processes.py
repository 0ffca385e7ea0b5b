"""For `make check-versions`: the launcher's use of torch_xla's inner parts, in processes too slow for CI."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from dualtrain.backends.targets import xla_traits
from dualtrain.backends.xla import launcher as xla_launch
from tests.support.layouts import ROOT, finish


def in_new_process(call):
    command = [sys.executable, "-c", f"from release.test_xla_processes import *; {call}"]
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
    replica = xla_launch._Replica(multiply, xla_traits("fp32"), None, Path(folder))
    for index in (0, 1):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(replica, index).result()
    print(xla_launch.fetch(replica.mailbox / "result-000001"))


@pytest.mark.xla
def test_fp32_products_are_exact(tmp_path):
    result = in_new_process(f"run_as_on_a_tpu({str(tmp_path)!r})")
    assert result.returncode == 0, result.stderr
    assert "operand_precision={highest,highest}" in result.stdout
