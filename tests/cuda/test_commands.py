"""The commands other than `train`, against the CPU."""

import pytest

from tests.support import devices

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def results(table_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    places = devices.train_on_the_cpu(table_shards, folder), table_shards, folder
    return {name: devices.results_on(*places, name, backend=name) for name in ("cuda", "cpu")}


@pytest.mark.parametrize("command", devices.COMMANDS)
def test_a_command_gives_what_it_does_on_the_cpu(results, command):
    devices.assert_alike(results["cuda"][command], results["cpu"][command])
