"""Figures that a run prints, stores and predicts agree with each other, at any scale."""

import json
import re
import statistics

import numpy as np
import pytest
import timm
import torch
from sklearn.metrics import confusion_matrix

import dualtrain
from tests.support.layouts import ROOT
from tests.support.results import read_table, read_weights
from tests.support.tables import table_row, write_table
from tests.support.tiny import tiny_recipe

ROWS = [table_row(index) for index in range(96)]
BINARY = {"task.kind": "binary", "data.label": "is_red", "train.epochs": 1, "task.metrics": ["f1"]}
FOLDS = {"data.validation": {"column": "fold", "fold": "all"}}


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


@pytest.mark.slow
def test_all_folds_have_one_threshold_and_their_report_has_the_score_and_the_spread(table_shards, tmp_path, capsys):
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", BINARY | FOLDS | {"run.report": True}))
    assert re.search(r"step 3/4, epoch 1/1, loss \S+, lr \S+, .* left, \S+ for all folds", capsys.readouterr().err)
    threshold, folds = run.metrics["threshold"], [each["metrics"] for each in run.summary["folds"]]
    for given in (run.dir, sorted(run.dir.glob("fold-*"))):
        rows = read_table(dualtrain.predict(given, table_shards, tmp_path / "out.csv", threshold="saved").path)
        scores = column(rows, "score_1")
        assert [row["prediction"] == "1" for row in rows] == (scores >= threshold).tolist()
    assert (scores >= threshold).sum() != (scores >= statistics.mean(each["threshold"] for each in folds)).sum()
    figures = [
        run.metrics["f1"],
        *(measure(each["f1"] for each in folds) for measure in (statistics.mean, statistics.stdev)),
    ]
    row = "<td>f1</td>" + "".join(f"<td>{figure:.4f}</td>" for figure in figures)
    assert (
        row in (run.dir / "report.html").read_text()
        and row in dualtrain.report(run.dir, tmp_path / "r.html").read_text()
    )


@pytest.mark.parametrize("pooled", [False, True])
def test_the_confusion_matrix_has_cross_fitted_thresholds_and_the_pools(table_shards, tmp_path, pooled):
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path, BINARY | {"task.pool_by": ["patient", "side"] * pooled}))
    scores, truth = column(read_table(tmp_path / "predictions.csv"), "score_1"), column(ROWS[64:], "is_red")
    if pooled:
        scores, truth = scores.reshape(-1, 2, 2).mean(1).ravel(), truth.reshape(-1, 2, 2).max(1).ravel()
    counts = json.loads((tmp_path / "review.json").read_text())["confusion"]["counts"]
    assert np.sum(counts, 1).tolist() == np.bincount(truth.astype(int)).tolist()
    assert counts != confusion_matrix(truth, scores >= 0.5).tolist()
    (_, false_alarms), (misses, hits) = counts
    assert 2 * hits / (2 * hits + false_alarms + misses) == pytest.approx(run.metrics["f1"])
    assert run.metrics["f1"] == pytest.approx(dualtrain.evaluate(run.dir).metrics["f1"].value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        BINARY,
        {
            "task.auxiliary": [{"label": "side"}],
            "model.name": "test_vit",
            "model.args": {"depth": 1},
            "train.image_size": 32,
        },
    ],
)
def test_the_manuals_lines_load_a_run_in_timm(table_shards, tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    run = dualtrain.train(
        tiny_recipe(table_shards, "runs/mine", {"model.name": "test_resnet", "train.epochs": 1} | keys)
    )
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if "timm.create_model" in block), names := {"timm": timm})
    assert all(torch.equal(tensor, names["model"].state_dict()[name]) for name, tensor in read_weights(run.dir).items())


@pytest.mark.slow
def test_regression_does_not_depend_on_its_targets_offset_or_scale(table_shards, tmp_path, capsys):
    results = {}
    for offset, scale in ((0, 1), (1e6, 0.01), (1.7e9, 1), (0, 1e-12), (-5e14, 1e12)):
        rows = [{"image": row["image"], "y": repr(offset + scale * (row["amount"] / 50))} for row in ROWS]
        keys = {"data.table": write_table(tmp_path / "t.csv", rows), "data.label": "y", "task.kind": "regression"}
        run = dualtrain.train(
            tiny_recipe(table_shards, tmp_path / f"{offset}-{scale}", keys | FOLDS | {"train.epochs": 1})
        )
        printed = float(re.search(r"Out of fold: rmse (\S+),", capsys.readouterr().err)[1])
        tables = [run.dir / "predictions.csv", dualtrain.predict(run.dir, table_shards, tmp_path / "out.csv").path]
        values = [
            (column(read_table(table), name) - offset) / scale for table in tables for name in ("score_y", "prediction")
        ]
        results[offset, scale] = np.concatenate([*values, [run.metrics["rmse"] / scale, printed / scale]])
    for found in results.values():
        assert found == pytest.approx(results[0, 1], abs=1e-3)
