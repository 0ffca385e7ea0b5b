"""Every task, head, loss and augmentation learns, predicts as it validated, and is the same on every layout."""

import numpy as np
import pytest

import dualtrain
from tests.support.results import largest_difference, read_table, read_weights
from tests.support.scenarios import observations, train_all
from tests.support.tasks import STAGED, TASKS
from tests.support.tiny import tiny_recipe

GOALS = {
    "soft": ("accuracy", 0.7),
    "inputs": ("roc_auc", 0.9),
    "multilabel": ("roc_auc", 0.85),
    "targets": ("roc_auc", 0.85),
    "retrieval": ("map5", 0.8),
}


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.slow
def test_it_learns_and_predicts_from_raw_files_as_it_validated(table_shards, tmp_path, name):
    result = dualtrain.train(
        tiny_recipe(table_shards, tmp_path / "run", {"train.epochs": 12, "train.norm_batch": 16} | TASKS[name])
    )
    if name == "regression":
        assert result.metrics["rmse"] < 25  # The spread is 41.
    else:
        assert result.metrics[GOALS[name][0]] > GOALS[name][1]
    again = read_table(dualtrain.predict(result.dir, table_shards.parent / "table.csv", tmp_path / "again.csv").path)[
        64:
    ]
    for row, expected in zip(again, read_table(result.dir / "predictions.csv"), strict=True):
        scores = [key for key in expected if key.startswith("score_")]
        assert row["id"] == expected["id"] and (name == "regression" or row["prediction"] == expected["prediction"])
        assert np.allclose([float(row[key]) for key in scores], [float(expected[key]) for key in scores], 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_replicas_learn_the_same_and_xla_neither_falls_back_nor_compiles_again(table_shards, tmp_path, layout):
    settings = {**TASKS, "staged": STAGED}
    recipes = {name: tiny_recipe(table_shards, tmp_path / f"alone-{name}", keys) for name, keys in settings.items()}
    longer = {
        f"{name}_longer": dualtrain.load_recipe(recipes[name], {"train.epochs": 3}) for name in TASKS if layout == "xla"
    }
    train_all(layout, tmp_path, recipes | longer, replicas=2)
    for name, recipe in recipes.items():
        assert largest_difference(read_weights(tmp_path / name), read_weights(dualtrain.train(recipe).dir)) < 1e-4, name
    for name in longer:
        seen = observations(tmp_path, name)[0]
        assert seen["after"]["fallbacks"] == []
        assert seen["after"]["compilations"] == seen["before"]["compilations"] > 0, name


def test_mixing_is_refused_where_a_replica_has_no_whole_pair(recipe):
    with pytest.raises(dualtrain.UserError, match="pairs that mixup"):
        dualtrain.plan(recipe, ["augment.mixup=1", "train.batch_size=8"], target="tpu-v3-8")
