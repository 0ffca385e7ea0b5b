"""Each command on another device than the CPU, where a tensor that is left behind raises an error.

tests/cuda/test_commands.py does the same on a GPU.
"""

import pytest
import torch

from dualtrain.backends.processes.mailbox import fetch
from tests.support import devices, layouts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(table_shards, tmp_path_factory):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch has no devices that are written in Python")
    folder = tmp_path_factory.mktemp("devices")
    places = devices.train_on_the_cpu(table_shards, folder), table_shards, folder
    layouts.run("single", *places, entry="tests.support.other_device", timeout=120)
    return fetch(folder / "results"), devices.results_on(*places, "cpu", backend="cpu")


@pytest.mark.parametrize("command", devices.COMMANDS)
def test_on_another_device_a_command_gives_what_it_does_on_the_cpu(results, command):
    elsewhere, on_the_cpu = results
    devices.assert_alike(elsewhere[command], on_the_cpu[command])
