import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import dualtrain
from dualtrain.cli.main import app
from dualtrain.recipe.grid import split_values
from tests.support.results import read_table
from tests.support.tiny import write_recipe

RATES = {"train.lr": [1e-5, 0.1]}
BY_LOSS = {"task.metrics": ["loss"]}


def test_values_split_at_commas_outside_brackets_and_quotes():
    assert split_values("k=[1,2],{a: 1, b: 2},'x,y',3") == ["k=[1,2]", "k={a: 1, b: 2}", "k='x,y'", "k=3"]


@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_its_runs_equal_single_ones(recipe, tmp_path, capsys):
    file, folder = write_recipe(tmp_path / "recipe.yaml", recipe), tmp_path / "run"
    command = [
        "sweep",
        str(file),
        "train.lr=1e-5,0.1",
        "task.metrics=loss",
        "run.checkpoint_every=0.01s",
        "--seeds",
        "2",
    ]
    code = "import tests.support.network; from dualtrain.cli.main import main; main()"
    with subprocess.Popen([sys.executable, "-c", code, *command], stderr=subprocess.DEVNULL) as child:
        while not list(folder.glob("train.lr=0.1/seed-0/checkpoints/step-*")):
            assert child.poll() is None
            time.sleep(0.005)
        os.kill(child.pid, signal.SIGKILL)
    assert not (folder / "sweep.csv").exists()
    app(command, standalone_mode=False)
    assert "already finished" in capsys.readouterr().err
    singles = [
        dualtrain.train(recipe, BY_LOSS | {"run.seed": seed, "run.dir": tmp_path / str(seed)}) for seed in (0, 1)
    ]
    for seed, single in enumerate(singles):
        assert (folder / f"train.lr=0.1/seed-{seed}/predictions.csv").read_bytes() == (
            single.dir / "predictions.csv"
        ).read_bytes()
    best, other = read_table(folder / "sweep.csv")
    assert float(best["loss"]) == pytest.approx(np.mean([single.metrics["loss"] for single in singles]))
    assert (best["train.lr"], best["verdict"], other["verdict"]) == ("0.1", "best", "worse")
    assert "The seed alone moves loss" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_halving_stops_the_worse_half_and_one_time_limit_holds_for_all(recipe, tmp_path):
    late = dualtrain.sweep(
        recipe, RATES, BY_LOSS | {"run.time_limit": "1h"}, seeds=1, halve=True, started=time.time() - 3600
    )
    assert late.status == "stopped" and [row.verdict for row in late.rows] == ["unfinished"] * 2
    for _ in range(2):
        result = dualtrain.sweep(recipe, RATES, BY_LOSS, seeds=1, halve=True)
        assert [(row.values["train.lr"], row.verdict) for row in result.rows] == [
            (0.1, "best"),
            (1e-5, "stopped early"),
        ]
    assert max(path.name for path in tmp_path.glob("run/*1e-05/seed-0/checkpoints/*")) == "step-00000004.safetensors"
    assert result.rows[0].scores == [dualtrain.train(recipe, BY_LOSS | {"run.dir": tmp_path / "one"}).metrics["loss"]]


def test_settings_that_validate_on_other_samples_get_no_verdict(recipe):
    result = dualtrain.sweep(recipe, {"data.fraction": [0.5, 1]}, {"train.epochs": 1}, seeds=1)
    assert [row.verdict for row in result.rows] == ["best", "other samples"] and np.isnan(result.cross_fitted)


def test_a_setting_that_diverges_does_not_end_the_sweep(recipe):
    result = dualtrain.sweep(recipe, {"train.lr": [1e30, 0.1]}, seeds=1)
    assert [row.verdict for row in result.rows] == ["best", "diverged"] and "can't be told" in result.conclusion


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train.lr": ["1e-3", 0.001]}, "the same run"),
        ({"train.lr": 0.1}, "needs a list"),
        ({"train.lrr": [1, 2]}, "Did you mean train.lr"),
        ({"run.seed": [1, 2]}, "--seeds"),
        ({"model.name": ["tiny_norm_net", "resnet19"]}, "With model.name=resnet19"),
        ({"train.lr": range(1, 100), "train.epochs": range(1, 100)}, "up to 1,000"),
    ],
)
def test_a_mistake_is_refused_before_any_run(recipe, tmp_path, values, message):
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.sweep(recipe, values)
    assert not list(tmp_path.glob("run/*"))
