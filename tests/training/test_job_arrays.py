"""The tasks of a job array, one after another in this process."""

from functools import partial

import pytest

import dualtrain
from tests.support.job_arrays import as_task
from tests.support.results import read_summary, read_table
from tests.support.tiny import tiny_recipe

FOLDS = {"data.validation": {"folds": 3, "fold": "all"}, "train.epochs": 1}


@pytest.mark.slow
def test_the_last_task_writes_the_out_of_fold_predictions_of_one_process(tiny_shards, tmp_path):
    recipe = tiny_recipe(tiny_shards, tmp_path / "run", FOLDS)
    for task in (4, 3, 1):
        waiting = as_task(task, 4, partial(dualtrain.train, recipe))
        assert waiting.summary["stop_reason"] == "other_tasks" and not (waiting.dir / "predictions.csv").exists()
    assert sorted(path.name for path in waiting.dir.glob("fold-*")) == ["fold-0", "fold-2"]
    last, alone = as_task(2, 4, partial(dualtrain.train, recipe)), dualtrain.train(recipe, {"run.dir": tmp_path / "a"})
    assert (last.status, read_summary(last.dir)["metrics"]) == ("finished", alone.metrics)
    assert read_table(last.dir / "predictions.csv") == read_table(alone.dir / "predictions.csv")


def test_folds_of_another_recipe_are_never_joined(tiny_shards, tmp_path):
    recipe = tiny_recipe(tiny_shards, tmp_path, FOLDS)
    as_task(2, 2, partial(dualtrain.train, recipe))
    with pytest.raises(dualtrain.UserError, match=r"train\.lr"):
        as_task(1, 2, partial(dualtrain.train, recipe, {"train.lr": 0.2}))
    assert not (tmp_path / "predictions.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rates", "halve", "tasks", "verdict"),
    [([1e9, 0.1], False, [3, 1, 2], "diverged"), ([0.1, 1e-6], True, [1, 2, 1], "stopped early")],
)
def test_a_sweep_ends_with_one_processs_table(recipe, tmp_path, monkeypatch, rates, halve, tasks, verdict):
    monkeypatch.setattr("dualtrain.reporting.page._svg", lambda *_, **__: "")  # Drawing would take most of the time.
    sweep = partial(dualtrain.sweep, recipe, {"train.lr": rates}, seeds=1, halve=halve)
    *earlier, last = (as_task(task, 3, sweep) for task in tasks)
    assert {each.stop_reason for each in earlier} == {"other_tasks"} and last.status == "finished"
    sweep({"run.dir": tmp_path / "alone"})
    rows = read_table(tmp_path / "run/sweep.csv")
    assert rows == read_table(tmp_path / "alone/sweep.csv") and rows[-1]["verdict"] == verdict
