import json

import pytest
import torch

import dualtrain
from dualtrain.training import startup
from dualtrain.training.cuda_graph import ReplayedPass
from dualtrain.training.state import Progress, State
from tests.support.layouts import run
from tests.support.pretended_gpu import pretend_gpu
from tests.support.reference import train_plainly
from tests.support.results import largest_difference, read_log, read_summary, read_weights
from tests.support.tasks import STAGED, TASKS
from tests.support.tiny import tiny_recipe, write_recipe

GRAPH = {"hardware.cuda_graph": True}


@pytest.fixture
def replays(monkeypatch):
    return pretend_gpu(monkeypatch)


def test_a_replayed_run_equals_a_plain_loop_and_captures_once_an_epoch(recipe, replays):
    result = dualtrain.train(recipe, GRAPH)
    assert largest_difference(read_weights(result.dir), train_plainly(recipe).weights) < 1e-4
    assert replays == [1, 16, 16]  # The rehearsal, and then 4 steps of 4 passes until each validation.


@pytest.mark.parametrize("name", [*TASKS, "staged"])
def test_each_task_learns_the_same_when_it_is_replayed(table_shards, tmp_path, replays, name):
    keys = TASKS.get(name, STAGED) | {"model.dropout": 0.2}
    plain, replayed = (
        dualtrain.train(tiny_recipe(table_shards, tmp_path / str(on), keys | {"hardware.cuda_graph": on})).dir
        for on in (False, True)
    )
    assert sum(replays) > 8
    assert largest_difference(read_weights(plain), read_weights(replayed)) < 1e-6
    assert [row["loss"] for row in read_log(replayed)] == pytest.approx([row["loss"] for row in read_log(plain)])


def test_a_lower_loss_scale_reaches_the_graph(recipe, replays, monkeypatch):
    progress = Progress(loss_scale=2.0**24)
    monkeypatch.setattr(startup, "State", lambda model, optimizer: State(model, optimizer, progress))
    result = dualtrain.train(recipe, GRAPH | {"hardware.precision": "fp16"})
    assert progress.loss_scale < 2**24 and result.summary["dropped_steps"] == 0
    assert largest_difference(read_weights(result.dir), train_plainly(recipe).weights) < 0.01


def test_a_weight_that_has_moved_is_captured_anew(recipe, replays, monkeypatch):
    clear = ReplayedPass.clear_gradients

    def move_and_clear(self):
        self._trained[0].data = self._trained[0].data.clone()
        clear(self)

    monkeypatch.setattr(ReplayedPass, "clear_gradients", move_and_clear)
    dualtrain.train(recipe, GRAPH)
    assert replays == [1] + [4] * 8


def test_a_cpu_says_that_it_has_no_graph(recipe, capsys):
    result = dualtrain.train(recipe, GRAPH)
    assert "hardware.cuda_graph has no effect here, since it needs a GPU" in capsys.readouterr().err
    assert not json.loads((result.dir / "plan.json").read_text())["stages"][0]["graphed"]


@pytest.mark.slow
def test_two_ranks_replay_join_norms_and_wait_for_a_trial_as_on_gpus(recipe, tmp_path):
    cases = {
        "replayed": GRAPH,
        "joined": GRAPH | {"train.norm_batch": 16},
        "tried": {"model.name": "test_vit", "hardware.trial": True, "hardware.compile": False}
        | {"hardware.cuda_graph": False, "hardware.cache_dir": tmp_path / "cache"},
    }
    for name, keys in cases.items():
        write_recipe(tmp_path / f"{name}.yaml", dualtrain.load_recipe(recipe, keys | {"run.dir": tmp_path / name}))
    said = run("ranks", "train", tmp_path, entry="tests.support.pretended_gpu").stderr
    stages = {name: json.loads((tmp_path / name / "plan.json").read_text())["stages"][0] for name in cases}
    assert (stages["replayed"]["graphed"], stages["joined"]["graphed"]) == (True, False)
    assert said.count("no effect here, since the replicas exchange BatchNorm statistics") == 1
    assert stages["tried"]["trial"]["ways"]["autotune"]["seconds"] > 0
    for name in ("replayed", "joined"):
        expected = train_plainly(dualtrain.load_recipe(recipe, cases[name]), torch.float32).weights
        assert largest_difference(read_weights(tmp_path / name), expected) < 1e-4
    assert all(len(set(read_summary(tmp_path / name)["replica_checksums"])) == 1 for name in cases)
