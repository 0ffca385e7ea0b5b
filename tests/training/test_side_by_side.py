import os
import threading
from dataclasses import replace

import pytest

import dualtrain
from dualtrain.backends.processes.lane import Lane
from dualtrain.backends.targets import named_target
from dualtrain.system.cgroups import LANES, usable_cores
from dualtrain.system.host_budget import host_budget_bytes
from dualtrain.training import side_by_side
from dualtrain.training.job import Job
from dualtrain.training.side_by_side import PendingRun, count_alone, suits_one_device
from tests.support.results import largest_difference, read_summary, read_table, read_weights
from tests.support.tiny import tiny_recipe

MODEL = {"model.name": "test_resnet", "model.dropout": 0.3, "train.image_size": 32}
"""One that a fresh process knows."""


def folds(count):
    return {"data.validation": {"folds": count, "fold": "all"}, "train.epochs": 1, "hardware.replicas": 2}


@pytest.mark.slow
def test_a_fold_that_fails_stops_no_other_and_the_results_are_those_of_one_device(tiny_shards, tmp_path, capsys):
    recipe, run = tiny_recipe(tiny_shards, tmp_path / "run", folds(4) | MODEL), tmp_path / "run"
    (run / "fold-1").mkdir(parents=True)
    (obstacle := run / "fold-1/plan.json").touch()
    with pytest.raises(dualtrain.UserError, match=r"fold-1: .*plan\.json exists"):
        dualtrain.train(recipe)
    said = capsys.readouterr().err
    assert "4 runs, 2 at a time" in said and "of 4 runs finished\n  fold-" in said
    for fold in (0, 2, 3):
        assert f"fold-{fold}: Finished" in said and len(read_summary(run / f"fold-{fold}")["replica_checksums"]) == 1
    obstacle.unlink()
    dualtrain.train(recipe, {"hardware.replicas": 1})
    assert capsys.readouterr().err.count("Nothing to do") == 3
    alone = dualtrain.train(recipe, {"hardware.replicas": 1, "run.dir": tmp_path / "alone"}).dir
    assert read_table(run / "predictions.csv") == read_table(alone / "predictions.csv")
    assert largest_difference(read_weights(run / "fold-3"), read_weights(alone / "fold-3")) == 0


@pytest.fixture
def placed(monkeypatch):
    """Lanes and ranks that train in this process, one at a time. It lists each run's title and devices."""
    places, train, one_at_a_time = [], PendingRun.train, threading.Lock()

    def train_here(run, launcher, work):
        with one_at_a_time:
            places.append((run.title, getattr(launcher, "ranks", 1)))
            return train(run, getattr(launcher, "inner", launcher), work)

    monkeypatch.setattr(PendingRun, "train", train_here)
    monkeypatch.setattr(Lane, "call", lambda _, work, on_line: work())
    return places


@pytest.mark.parametrize(
    ("keys", "devices"),
    [({}, [1, 1, 2]), ({"hardware.side_by_side": True}, [1, 1, 1]), ({"hardware.replicas": 5}, [1, 1, 1])],
    ids=["auto", "demanded", "a batch that can't be shared"],
)
def test_the_fold_that_is_left_over_gets_all_devices(tiny_shards, tmp_path, placed, keys, devices):
    assert dualtrain.train(tiny_recipe(tiny_shards, tmp_path, folds(3) | keys)).status == "finished"
    assert sorted(placed) == [(f"fold-{fold}", count) for fold, count in enumerate(devices)]


def test_a_sweeps_run_that_does_not_suit_one_device_gets_all_afterwards(recipe, placed, monkeypatch):
    monkeypatch.setattr(side_by_side, "suits_one_device", lambda job, *_: job.recipe.train.lr != 0.1)
    result = dualtrain.sweep(recipe, {"train.lr": [0.1, 1e9]}, {"hardware.replicas": 2}, seeds=1)
    assert [row.verdict for row in result.rows] == ["best", "diverged"]
    assert placed[2:] == [(f"{result.rows[0].title}, seed 0", 2)]


def test_after_the_time_limit_no_further_fold_begins(tiny_shards, tmp_path, placed):
    stopped = dualtrain.train(tiny_recipe(tiny_shards, tmp_path, folds(5) | {"run.time_limit": "1s"}), started=0)
    assert (stopped.status, stopped.summary["stop_reason"]) == ("stopped", "time_limit") and 1 <= len(placed) <= 2


@pytest.mark.parametrize(("runs", "devices", "alone"), [(5, 2, 4), (1, 2, 0), (5, 8, 0), (7, 8, 7), (4, 4, 4)])
def test_runs_take_one_device_each_unless_many_would_be_idle(runs, devices, alone):
    assert count_alone(runs, devices) == alone


def test_a_run_needs_room_on_its_device_and_on_the_host(recipe):
    job, card = Job.prepare(recipe), named_target("t4", "auto")
    assert suits_one_device(job, card, 2)
    assert not suits_one_device(job, replace(card, process_bytes=10**15), 2)
    assert not suits_one_device(job, replace(card, capacity_bytes=card.overhead_bytes + 100), 2)


def test_each_lane_has_its_own_card_and_a_share_of_the_host(recipe, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)))
    monkeypatch.setattr("dualtrain.system.cgroups.Cgroups.core_limits", lambda _: [])
    lane, hardware = Lane(1, 2, on_gpu=True), recipe.hardware.model_copy(update={"host_memory": "30GB"})
    lane.close()
    monkeypatch.setenv(LANES, lane._variables[LANES])
    assert (lane._variables["CUDA_VISIBLE_DEVICES"], usable_cores(), host_budget_bytes(hardware)) == ("GPU-b", 2, 15e9)
