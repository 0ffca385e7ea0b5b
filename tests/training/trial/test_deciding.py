import json
import shutil
import time
from dataclasses import replace

import psutil
import pytest
import torch
from torch.torch_version import TorchVersion

import dualtrain
from dualtrain import plugins
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.processes import isolated
from dualtrain.training import phases
from dualtrain.training.trial import deciding
from dualtrain.training.trial.agreement import Reference
from dualtrain.training.trial.attempt import Measurement
from dualtrain.training.trial.deciding import Trial
from tests.support import layouts
from tests.support.child import fork_child
from tests.support.layouts import ROOT
from tests.support.pretended_gpu import pretend_gpu
from tests.support.reference import train_plainly
from tests.support.results import largest_difference, read_weights
from tests.support.tiny import tiny_recipe, write_recipe

SETTINGS = {"model.name": "test_efficientnet", "train.image_size": 64, "train.lr": 0.01, "train.norm_batch": 8}
FORCED = {"hardware.trial": True}
FIELDS = ("compiled", "graphed", "autotuned")


def stage_of(run, index=0):
    return json.loads((run / "plan.json").read_text())["stages"][index]


def speedups_of(run, index=0):
    return [field for field in FIELDS if stage_of(run, index)[field]]


@pytest.fixture(scope="module")
def plain_weights(tiny_shards, tmp_path_factory):
    return read_weights(dualtrain.train(tiny_recipe(tiny_shards, tmp_path_factory.mktemp("plain"), SETTINGS)).dir)


@pytest.fixture
def recipe(recipe, tmp_path, monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(EagerBackend, "compile", lambda _, function, **__: function)
    monkeypatch.setattr(plugins, "_LOADED", {})
    return dualtrain.load_recipe(recipe, SETTINGS | {"hardware.cache_dir": tmp_path / "cache"})


@pytest.fixture
def train_with_faults(recipe, monkeypatch):
    def train(**faults):
        monkeypatch.setattr(isolated, "start_child", fork_child)
        monkeypatch.setenv("FAULTS", json.dumps(faults))
        return dualtrain.train(recipe, FORCED, plugins=ROOT / "tests/support/faulty_speedups.py").dir

    return train


@pytest.mark.slow
def test_speedups_that_hang_crash_or_give_wrong_gradients_are_dropped(
    train_with_faults, plain_weights, monkeypatch, capsys
):
    def grandchildren():
        return {each for child in psutil.Process().children() for each in child.children()}

    earlier = grandchildren()  # Other tests share this process, and its server of forks.
    monkeypatch.setattr(deciding, "COMPILING_SECONDS", 8)
    run = train_with_faults(compile="hang", cuda_graph="crash", autotune="wrong")
    dropped = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Dropped")]
    assert dropped[0] == "Dropped compiling: it gave no result within 8 s."
    assert dropped[1].startswith("Dropped a CUDA graph: it crashed with SIGABRT")
    assert dropped[2].startswith("Dropped cuDNN's search: it differs from the plain pass: the gradient of blocks.0.0.")
    assert len(dropped) == 3 and speedups_of(run) == []
    assert largest_difference(read_weights(run), plain_weights) == 0
    assert grandchildren() <= earlier, "an attempt outlives its trial"


@pytest.mark.slow
def test_speedups_that_are_slower_too_large_or_broken_are_dropped(train_with_faults, plain_weights):
    run = train_with_faults(compile="memory", cuda_graph="slower", autotune="error")
    faults = {key: verdict["fault"].split(": a pass")[0] for key, verdict in stage_of(run)["trial"]["ways"].items()}
    assert faults == {
        "compile": "it ran out of memory",
        "cuda_graph": "it is no faster",
        "autotune": "ValueError: no such kernel",
    }
    assert speedups_of(run) == [] and largest_difference(read_weights(run), plain_weights) == 0


@pytest.mark.slow
def test_a_speedup_is_taken(train_with_faults, plain_weights, capsys):
    run = train_with_faults(compile="error", cuda_graph="faster", autotune="error")
    assert "Took a CUDA graph" in capsys.readouterr().err
    assert speedups_of(run) == ["graphed"]
    assert largest_difference(read_weights(run), plain_weights) < 1e-5


@pytest.mark.slow
def test_a_model_that_another_process_cannot_build_trains_without_a_trial(recipe, capsys):
    result = dualtrain.train(recipe, FORCED | {"model.name": "tiny_norm_net"})
    assert "Going on without a trial" in capsys.readouterr().err
    assert result.status == "finished" and stage_of(result.dir)["trial"] is None


@pytest.fixture
def attempts(monkeypatch):
    """In place of the processes: a plain pass takes `attempts.seconds`, and each way halves that."""

    class Attempts(list):
        seconds = 1.0

    def measure(_, attempt, seconds):
        plan = phases.choose_phases([attempt.phase_model], attempt.target)[0]
        seen.append([field for field in FIELDS if getattr(plan, field)])
        return Measurement(plan, seen.seconds / 2 ** len(seen[-1]), {}, Reference({}, {}))

    seen = Attempts()
    monkeypatch.setattr(Trial, "_run", measure)
    return seen


@pytest.mark.slow
def test_the_verdict_is_kept_on_resume_and_serves_other_folds_and_rates(recipe, attempts, tmp_path, monkeypatch):
    run = dualtrain.train(recipe, FORCED | {"run.stop_at_step": 1}).dir
    assert attempts == [[], ["compiled"], ["compiled", "graphed"], list(FIELDS)]
    verdict, others = stage_of(run), {"train.lr": 0.02, "run.seed": 1, "train.epochs": 1}
    folds = dualtrain.train(
        recipe, FORCED | others | {"run.dir": tmp_path / "all", "data.validation": {"folds": 2, "fold": "all"}}
    )
    assert stage_of(folds.dir / "fold-0") == stage_of(folds.dir / "fold-1") == verdict
    shutil.rmtree(tmp_path / "cache")
    dualtrain.train(recipe, FORCED | {"run.stop_at_step": 2})
    assert stage_of(run) == verdict and len(attempts) == 4
    monkeypatch.setattr(phases, "versions", lambda: {"torch": "another"})
    dualtrain.train(recipe, FORCED | {"run.stop_at_step": 3})
    assert len(attempts) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "seconds", "tried", "speedups"),
    [
        ({}, 1, 4, FIELDS),
        ({}, 0.05, 1, ()),
        ({"run.stop_at_step": 2}, 1, 0, ()),
        ({"run.time_limit": "10m", "train.epochs": 1}, 1, 0, ()),
        ({"hardware.trial": False}, 1, 0, ()),
        ({"hardware.compile": False, "hardware.autotune": True}, 1, 3, ("graphed", "autotuned")),
        ({"hardware.compile": False, "hardware.autotune": True, "hardware.cuda_graph": False}, 1, 0, ("autotuned",)),
        ({"model.name": "tiny_norm_net"}, 1, 3, ("compiled", "autotuned")),
    ],
    ids=["long", "found-short", "stops-early", "time-limit", "off", "explicit", "all-explicit", "own-code"],
)
def test_auto_tries_what_is_left_to_it_when_the_run_repays_that(
    recipe, attempts, monkeypatch, keys, seconds, tried, speedups
):
    attempts.seconds = seconds
    monkeypatch.setattr(
        deciding, "REPAYS_A_TRIAL_SECONDS", 700 if "run.time_limit" in keys else 1.2
    )  # It has 16 passes.
    if "run.time_limit" in keys:
        monkeypatch.setattr(deciding, "_SLOWEST_LAUNCHES_SECONDS", 1000)
    run = dualtrain.train(recipe, keys).dir
    assert (len(attempts), tuple(speedups_of(run))) == (tried, speedups)


@pytest.mark.slow
def test_a_demanded_speedup_is_kept_with_a_warning_though_it_loses(recipe, attempts, monkeypatch, capsys):
    measure = Trial._run
    monkeypatch.setattr(Trial, "_run", lambda *arguments: replace(measure(*arguments), seconds=1.0))
    run = dualtrain.train(recipe, FORCED | {"hardware.compile": True}).dir
    assert "Keeping compiling, as hardware.compile demands, though it is no faster" in capsys.readouterr().err
    assert speedups_of(run) == ["compiled"]


@pytest.mark.slow
def test_compiling_is_tried_again_where_launches_hid_its_gain(recipe, attempts, monkeypatch):
    measure = Trial._run

    def launch_bound(*arguments):
        measured = measure(*arguments)
        return measured if measured.plan.graphed else replace(measured, seconds=1.0)

    monkeypatch.setattr(Trial, "_run", launch_bound)
    run = dualtrain.train(recipe, FORCED).dir
    assert attempts == [[], ["compiled"], ["graphed"], ["compiled", "graphed"], list(FIELDS)]
    assert speedups_of(run) == list(FIELDS)


def test_a_later_run_says_what_the_verdict_dropped(recipe, attempts, monkeypatch, tmp_path, capsys):
    measure = Trial._run
    monkeypatch.setattr(Trial, "_run", lambda *arguments: replace(measure(*arguments), seconds=1.0))
    for name in ("first", "second"):
        dualtrain.train(recipe, FORCED | {"run.dir": tmp_path / name, "run.stop_at_step": 1})
    assert capsys.readouterr().err.count("which dropped compiling and a CUDA graph and cuDNN's search. Delete") == 1
    assert len(attempts) == 4


def test_an_older_torch_gets_no_graph_around_recomputation(recipe, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1"))
    keys = {"hardware.cuda_graph": True}
    assert dualtrain.plan(recipe, keys).plan.stage.graphed
    assert not dualtrain.plan(recipe, keys | {"hardware.memory": "min"}).plan.stage.graphed
    assert capsys.readouterr().err.count("the plan recomputes, which needs torch 2.10") == 1


@pytest.mark.slow
def test_ranks_with_joined_norms_go_on_together_when_a_verdict_fails_on_one(tiny_shards, tmp_path):
    recipe = tiny_recipe(tiny_shards, tmp_path / "run", {"train.norm_batch": 16})
    path = write_recipe(tmp_path / "recipe.yaml", recipe)
    result = layouts.run("ranks", "train", path, entry="tests.support.one_compiler", timeout=180)
    assert result.stderr.count("Dropped the speed-ups") == 1
    assert largest_difference(read_weights(tmp_path / "run"), train_plainly(recipe).weights) < 1e-4


@pytest.mark.slow
def test_each_stage_has_its_own_verdict(recipe, attempts):
    staged = {"stages": [{"epochs": 1, "freeze": "backbone"}, {"epochs": 1, "image_size": 48}]}
    run = dualtrain.train(recipe, FORCED | staged).dir
    assert len(attempts) == 8 and speedups_of(run, 0) == speedups_of(run, 1) == list(FIELDS)


@pytest.mark.slow
def test_a_verdict_that_fails_on_this_machine_is_dropped(recipe, attempts, plain_weights, monkeypatch, capsys):
    def without_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(EagerBackend, "compile", lambda *_, **__: without_compiler)
    run = dualtrain.train(recipe, FORCED).dir
    assert "fail here: RuntimeError: Failed to find C compiler." in capsys.readouterr().err
    assert speedups_of(run) == [] and largest_difference(read_weights(run), plain_weights) == 0


def test_a_request_to_stop_ends_the_trial_and_leaves_no_verdict(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(EagerBackend, "interrupted", lambda _: True)
    result = dualtrain.train(recipe, FORCED, started=time.time())
    assert (result.summary["stop_reason"], result.step, stage_of(result.dir)["trial"]) == ("signal", 0, None)
    assert not list((tmp_path / "cache/trials").glob("*.json"))
