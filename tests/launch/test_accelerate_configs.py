import os
import subprocess
import sys

import pytest

from tests.support.forks import SEARCH_PATH
from tests.support.layouts import ROOT, finish, free_port


def accelerate(config, *arguments):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", ROOT / "launch/accelerate" / config]
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": SEARCH_PATH, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.slow
def test_the_one_gpu_config_starts_one_process(tmp_path):
    (tmp_path / "show.py").write_text("import os; print(os.environ.get('RANK'), os.environ['ACCELERATE_USE_CPU'])")
    assert finish(accelerate("one-gpu.yaml", tmp_path / "show.py")).stdout == "None False\n"


@pytest.mark.slow
def test_the_several_gpus_config_starts_a_rank_for_each():
    arguments = ["--num_processes", 3, "--main_process_port", free_port(), "--no_python", "printenv", "RANK"]
    assert sorted(finish(accelerate("several-gpus.yaml", *arguments)).stdout.split()) == ["0", "1", "2"]


@pytest.mark.slow
def test_the_several_machines_config_shares_the_ranks_out():
    arguments = ["--num_processes", 4, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    arguments += ["--no_python", "printenv", "RANK"]
    machines = [accelerate("several-machines.yaml", "--machine_rank", rank, *arguments) for rank in (0, 1)]
    try:
        assert [sorted(finish(machine, timeout=200).stdout.split()) for machine in machines] == [["0", "1"], ["2", "3"]]
    finally:
        for machine in machines:
            machine.terminate()
