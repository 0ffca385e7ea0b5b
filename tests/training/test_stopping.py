import os
import signal
import subprocess
import sys
import time
from datetime import datetime

import pytest

import dualtrain
from tests.support.forks import SEARCH_PATH, Fork
from tests.support.results import read_log, read_summary
from tests.support.resumption import assert_identical, assert_resumable
from tests.support.stage import checkpoint_steps
from tests.support.tiny import pack_tiny, tiny_recipe, write_recipe

XLA = pytest.mark.xla


def assert_stopped(stage, reason):
    summary = read_summary(stage.run)
    assert (summary["status"], summary["stop_reason"]) == ("stopped", reason)
    assert checkpoint_steps(stage.run)[-1] == summary["step"] == stage.logged_step()
    assert len(set(summary["replica_checksums"])) == 1
    assert not (stage.run / "model.safetensors").exists()


def test_the_same_command_after_stop_at_step_takes_no_step_and_says_how_to_go_on(recipe, tmp_path, capsys):
    for _ in range(2):
        result = dualtrain.train(recipe, ["run.stop_at_step=3"])
        assert (result.status, result.step, result.summary["stop_reason"]) == ("stopped", 3, "stop_at_step")
        assert [row["step"] for row in read_log(result.dir)] == [1, 2, 3]
        assert "raise run.stop_at_step" in capsys.readouterr().err
    assert dualtrain.train(recipe, ["run.stop_at_step=8"]).status == "finished"
    assert_identical(result.dir, dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"}).dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "number", "target"),
    [
        ("single", signal.SIGTERM, "command"),
        ("single", signal.SIGINT, "group"),
        ("ranks", signal.SIGUSR1, "last rank"),
        ("accelerate", signal.SIGTERM, "command"),
        ("torchrun", signal.SIGINT, "group"),
        pytest.param("tpu.sh", signal.SIGUSR1, "command", marks=XLA),
        pytest.param("xla", signal.SIGINT, "group", marks=XLA),
    ],
)
def test_a_signal_stops_all_replicas_at_one_step_with_a_checkpoint(stage, capsys, layout, number, target):
    stage.start(layout, {"run.checkpoint_every": "1h"}, pause=0.01)
    stage.wait_for(lambda: stage.logged_step() >= 3)
    (os.killpg if target == "group" else os.kill)(stage.commands[-1].pid, number)
    statuses = stage.wait_for_end(60)
    # torch's launcher reports the signal that it passed on as its own failure.
    assert layout in ("accelerate", "torchrun") or set(statuses) == {0}, stage.output
    assert_stopped(stage, "signal")
    assert_resumable(stage, capsys)


@pytest.mark.slow
def test_a_run_whose_terminal_closes_saves_although_it_can_show_nothing(stage):
    window, terminal = os.openpty()
    stage.begin_output()
    path = write_recipe(stage.folder / "r.yaml", stage.recipe({"run.checkpoint_every": "1h"}))
    arguments, name = ("train", path, "--stopped-status=75"), os.ttyname(terminal)
    stage.commands = [Fork("tests.support.faults", *arguments, stdout=name, stderr=name, cwd=stage.folder)]
    stage.wait_for(lambda: stage.logged_step() >= 3)
    os.close(terminal)
    os.close(window)
    os.kill(stage.commands[0].pid, signal.SIGHUP)
    assert stage.wait_for_end(60) == [75]
    assert_stopped(stage, "signal")


@pytest.mark.parametrize("layout", ["single", "ranks", pytest.param("xla", marks=XLA)])
@pytest.mark.slow
def test_a_signal_during_set_up_stops_the_run_before_step_1(stage, capsys, layout):
    (stage.folder / "hold").touch()
    stage.start(layout)
    stage.wait_for((stage.folder / "building").exists)
    os.killpg(stage.commands[-1].pid, signal.SIGTERM)
    stage.wait_for(lambda: "Asked to stop" in stage.output)
    (stage.folder / "hold").unlink()
    assert set(stage.wait_for_end()) == {0}, stage.output
    assert_stopped(stage, "signal")
    assert checkpoint_steps(stage.run) == [0]
    assert_resumable(stage, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", pytest.param("xla", marks=XLA)])
def test_ctrl_c_again_ends_a_run_that_hangs(stage, layout):
    (stage.folder / "hold").touch()
    stage.start(layout)
    stage.wait_for((stage.folder / "building").exists)
    os.killpg(stage.commands[0].pid, signal.SIGINT)
    stage.wait_for(lambda: "Asked to stop" in stage.output)
    time.sleep(3.5)
    os.killpg(stage.commands[0].pid, signal.SIGINT)
    assert stage.wait_for_end(60) != [0]
    assert "Traceback" not in stage.output


class Clock:
    """`time.time`, on which nothing takes any time but the network's passes."""

    def __init__(self, monkeypatch):
        self.now = self.start = datetime(2030, 1, 1).timestamp()
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr("tests.support.faults.pause", self.pass_time)

    def pass_time(self, training):
        self.now += 60


@pytest.mark.parametrize(("minutes", "step", "validations"), [(10, 3, 0), (25, 4, 0), (48, 7, 1), (70, 8, 1)])
@pytest.mark.slow
def test_the_time_limit_holds_in_training_and_in_validation(tmp_path, monkeypatch, minutes, step, validations):
    """A step takes 2 minutes and a validation 30, so the epochs' steps end at 8 and 46, and the run at 76."""
    overrides = {"model.name": "faulty_net", "hardware.micro_batch": 8}
    recipe = tiny_recipe(pack_tiny(tmp_path, validation=240), tmp_path / "run", overrides)
    unbroken = dualtrain.train(recipe, {"run.dir": tmp_path / "unbroken"})
    clock = Clock(monkeypatch)
    result = dualtrain.train(recipe, {"run.time_limit": f"{minutes}m"})
    assert minutes - 8 < (clock.now - clock.start) / 60 < minutes
    assert (result.status, result.summary["stop_reason"]) == ("stopped", "time_limit")
    assert result.step == checkpoint_steps(result.dir)[-1] == step
    assert len(read_log(result.dir, "validation")) == validations
    assert not (result.dir / "predictions.csv").exists()
    assert dualtrain.train(recipe).status == "finished"
    assert_identical(result.dir, unbroken.dir)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=XLA)])
def test_one_deadline_stops_all_replicas(stage, layout):
    stage.start(layout, {"run.time_limit": "12s"}, pause=0.01)
    assert set(stage.wait_for_end()) == {0}, stage.output
    assert_stopped(stage, "time_limit")


def test_in_a_notebook_the_time_limit_counts_from_the_kernels_start(recipe, monkeypatch):
    monkeypatch.setattr("ipykernel.kernelbase.Kernel.initialized", lambda: True)
    monkeypatch.setattr("psutil.Process.create_time", lambda _: time.time() - 3600)
    result = dualtrain.train(recipe, ["run.time_limit=59m"])
    assert (result.status, result.step) == ("stopped", 0)
    monkeypatch.setattr("ipykernel.kernelbase.Kernel.initialized", lambda: False)  # Only imported.
    assert dualtrain.train(recipe, ["run.time_limit=59m"]).status == "finished"


@pytest.mark.parametrize(("parent", "counts_from_parent"), [("ipykernel_launcher", True), ("scheduler", False)])
def test_a_command_in_a_notebooks_cell_counts_from_the_kernels_start(tmp_path, parent, counts_from_parent):
    child = (
        "import psutil; from dualtrain.system.clock import *; print(psutil.Process().create_time() - command_start())"
    )
    (tmp_path / f"{parent}.py").write_text(
        f"import subprocess, sys, time\ntime.sleep(0.5)\nsubprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    variables = {**os.environ, "PYTHONPATH": SEARCH_PATH}
    head_start = float(subprocess.check_output([sys.executable, "-m", parent], cwd=tmp_path, env=variables))
    assert head_start > 0.45 if counts_from_parent else head_start == 0
