"""With `train.final_weights=best`, no figure is measured on the samples that chose the epoch."""

import shutil

import numpy as np
import pytest
from sklearn.metrics import log_loss

import dualtrain
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.selection import cross_fitted_best
from dualtrain.runs.truth import read_truth
from tests.support.results import read_log, read_table
from tests.support.tables import table_row, write_table
from tests.support.tiny import tiny_recipe

EPOCHS = 6
TRUTH = np.array([table_row(index)["secret"] == "yes" for index in range(64, 96)])
# The images say nothing of this label, so the epochs differ by chance alone.
KEYS = {"task.kind": "binary", "data.label": "secret", "task.metrics": ["loss"], "train.epochs": EPOCHS}
KEYS |= {"train.schedule": "constant", "train.lr": 0.3}
BEST = KEYS | {"train.final_weights": "best"}


def chances(run):
    return np.array([float(row["score_yes"]) for row in read_table(run / "predictions.csv")])


@pytest.fixture(scope="module")
def best(table_shards, tmp_path_factory):
    """It is stopped halfway and resumed."""
    recipe = tiny_recipe(table_shards, tmp_path_factory.mktemp("best"), BEST)
    dualtrain.train(recipe, {"run.stop_at_step": 13})
    return dualtrain.train(recipe)


@pytest.fixture(scope="module")
def epochs(table_shards, tmp_path_factory):
    """For each epoch, a run that ends there. With a constant rate, they all take the same steps."""
    folder = tmp_path_factory.mktemp("epochs")
    recipes = (tiny_recipe(table_shards, folder / str(n), KEYS | {"train.epochs": n + 1}) for n in range(EPOCHS))
    return [dualtrain.train(recipe).dir for recipe in recipes]


@pytest.fixture(scope="module")
def expected(best, epochs):
    """The loss, when each part is scored at the epoch that has the least loss on the other parts."""
    parts, tables, held_out = (
        read_truth(RunFolder(best.dir)).cases.cross_folds,
        list(map(chances, epochs)),
        np.zeros(32),
    )
    for rows in (parts == part for part in range(5)):
        held_out[rows] = min(tables, key=lambda each: log_loss(TRUTH[~rows], each[~rows]))[rows]
    return pytest.approx(log_loss(TRUTH, held_out), abs=1e-5)


def test_train_and_evaluate_report_the_cross_fitted_figure_and_predictions_are_the_best_weights(best, expected):
    least = min(row["loss"] for row in read_log(best.dir, "validation"))
    assert best.metrics["loss"] == expected and dualtrain.evaluate(best.dir).metrics["loss"].value == expected
    assert log_loss(TRUTH, chances(best.dir)) == pytest.approx(least, abs=1e-5)
    assert best.metrics["loss"] > least + 1e-3


def test_the_threshold_for_new_data_is_that_of_the_final_weights(best, epochs):
    same_weights = epochs[best.summary["best_step"] // 4 - 1]
    assert best.metrics["threshold"] == RunFolder(same_weights).finished_summary()["metrics"]["threshold"]
    assert dualtrain.evaluate(best.dir).temperature.value == dualtrain.evaluate(same_weights).temperature.value


def test_the_samples_that_chose_the_weights_are_not_scored_anew(best, table_shards, tmp_path):
    with pytest.raises(dualtrain.UserError, match="chose its weights"):
        dualtrain.evaluate(best.dir, flips="horizontal")
    validation = write_table(tmp_path / "validation.csv", list(map(table_row, range(64, 96))))
    with pytest.raises(dualtrain.UserError, match="They chose its best epoch"):
        dualtrain.evaluate(best.dir, validation, images=table_shards.parent / "images")


def test_results_that_are_rebuilt_without_checkpoints_keep_the_figure(best, expected, table_shards, tmp_path):
    run = shutil.copytree(best.dir, tmp_path / "run", ignore=shutil.ignore_patterns("step-*", "predictions.csv"))
    assert dualtrain.train(tiny_recipe(table_shards, run, BEST)).metrics["loss"] == expected


def test_a_sweep_cross_fits_its_pick_in_the_same_way(epochs, expected):
    assert cross_fitted_best([[str(run)] for run in epochs]) == expected
