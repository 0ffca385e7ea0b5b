"""Slurm's variables, also for what one node can't show. release/test_slurm.py runs on a real Slurm."""

import os
import time

import pytest

from dualtrain.errors import UserError
from dualtrain.system import clock, slurm
from tests.support.job_arrays import array_variables

STEP = {"SLURM_JOB_ID": "41", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "7", "SLURM_PROCID": "6"}
STEP |= {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_NODEID": "3", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("hosts", "first"), [("gpu[07-09],fat1", "gpu07"), ("fat1,gpu[1-3]", "fat1"), ("r[2,4]n[01-02]", "r2n01")]
)
def test_tasks_on_several_nodes_meet_at_the_first(monkeypatch, hosts, first):
    monkeypatch.setattr(os, "environ", STEP | {"SLURM_STEP_NODELIST": hosts})
    found = slurm.rank_variables()
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
    assert [found[name] for name in names] == ["6", "7", "0", "1", first]
    os.environ["SLURM_STEP_ID"] = "1"
    assert slurm.rank_variables()["MASTER_PORT"] != found["MASTER_PORT"]


@pytest.mark.parametrize("given", [{"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, STEP | {"SLURM_PTY_PORT": "4000"}])
def test_a_batch_script_and_an_interactive_shell_are_no_ranks(monkeypatch, given):
    monkeypatch.setattr(os, "environ", given)
    assert slurm.rank_variables() == {}


@pytest.mark.parametrize("ids", [[4], [0, 1], [3, 5], [1, 4, 7], list(range(1, 10))])
def test_each_piece_of_work_has_one_owner_in_an_array_of_any_size(monkeypatch, ids):
    owned = []
    for own in ids:
        monkeypatch.setattr(os, "environ", array_variables(own, ids))
        owned += filter(slurm.ArrayTask.here().owns, range(5))
    assert sorted(owned) == [0, 1, 2, 3, 4]


def test_an_array_that_is_not_evenly_spaced_is_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", array_variables(2, [1, 2, 4]))
    with pytest.raises(UserError, match="--array=1-3"):
        slurm.ArrayTask.here()


@pytest.mark.parametrize("given", [{}, {"SLURM_ARRAY_TASK_MIN": "one"}])
def test_a_task_that_knows_only_its_own_number_is_told_what_it_lacks(monkeypatch, given):
    monkeypatch.setattr(os, "environ", {"SLURM_ARRAY_TASK_ID": "2"} | given)
    with pytest.raises(UserError, match="SLURM_ARRAY_TASK_MIN is"):
        slurm.ArrayTask.here()


@pytest.mark.parametrize(("left", "seconds"), [("4:59", 299), ("1-02:00:05", 93605), ("UNLIMITED", None)])
def test_an_older_slurm_is_asked_for_the_time_that_is_left(monkeypatch, tmp_path, left, seconds):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho {left}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    assert clock.deadline(0, None) == (seconds and pytest.approx(time.time() + seconds, abs=30))


def test_without_squeue_a_run_goes_on_and_says_what_to_set(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")  # As in a container that was not given the array's own id.
    assert clock.deadline(0, None) is None and "Set run.time_limit" in capsys.readouterr().err


def test_the_earlier_of_the_jobs_end_and_the_time_limit_counts(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "5000")
    assert [clock.deadline(1000, limit) for limit in (None, "1h", "2h")] == [5000, 4600, 5000]
