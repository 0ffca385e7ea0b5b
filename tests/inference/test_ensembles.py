import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import dualtrain
from dualtrain.packing.regions.cutting import Cutter
from tests.support.results import read_table
from tests.support.tables import table_row, write_table
from tests.support.tiny import tiny_recipe

ROWS = [table_row(index) for index in range(96)]


@pytest.fixture(scope="module")
def runs(table_shards, tmp_path_factory):
    settings = {"task.kind": "binary", "data.label": "is_red"}
    others = {
        "a": {"data.inputs": "side"},
        "b": {"train.image_size": [12, 16], "data.fit": "crop", "data.inputs": "age"},
    }
    return [
        dualtrain.train(tiny_recipe(table_shards, tmp_path_factory.mktemp(name), settings | keys))
        for name, keys in others.items()
    ]


@pytest.fixture
def predict(runs, table_shards, tmp_path):
    def rows(chosen=runs[:1], input=table_shards, **options):
        return read_table(dualtrain.predict([run.dir for run in chosen], input, tmp_path / "out.csv", **options).path)

    return rows


def positive(rows):
    return np.array([float(row["score_1"]) for row in rows])


@pytest.mark.slow
def test_an_ensemble_is_its_runs_mean_and_decodes_each_file_once(predict, runs, table_shards, monkeypatch):
    alone, calls, cut = [positive(predict([run])) for run in runs], [], Cutter.__call__
    monkeypatch.setattr(Cutter, "__call__", lambda self, file: calls.append(file) or cut(self, file))
    assert positive(predict(runs, table_shards.parent / "table.csv")) == pytest.approx(np.mean(alone, 0), abs=1e-5)
    assert sorted(calls) == list(range(96)) and np.abs(alone[0] - alone[1]).max() > 0.01


def test_flips_are_the_mean_over_mirrored_files(predict, table_shards, tmp_path):
    (tmp_path / "images").mkdir()
    for row in ROWS:
        ImageOps.mirror(Image.open(table_shards.parent / "images" / row["image"])).save(
            tmp_path / "images" / row["image"]
        )
    plain, mirrored = positive(predict()), positive(predict(input=write_table(tmp_path / "mirrored.csv", ROWS)))
    assert positive(predict(flips="horizontal")) == pytest.approx((plain + mirrored) / 2, abs=1e-5)
    assert np.abs(plain - mirrored).max() > 1e-3


def test_like_takes_the_column_that_it_names_before_ids_that_look_the_same(predict, tmp_path):
    table = write_table(
        tmp_path / "t.csv", [{"image": row["image"], "visit": f"{n // 48:04d}.png"} for n, row in enumerate(ROWS)]
    )
    like = write_table(tmp_path / "sample.csv", [{"visit": f"{n:04d}.png", "target": 0} for n in (0, 1)])
    expected = positive(predict()).reshape(2, 48).mean(1)
    (tmp_path / "out.csv").unlink()
    assert [float(row["target"]) for row in predict(like=like, table=table)] == pytest.approx(expected, abs=1e-5)


def test_like_fills_a_column_with_the_class_that_it_names(predict, tmp_path):
    expected = 1 - positive(predict())[5]
    like = write_table(tmp_path / "sample.csv", [{"name": "0005", "0": 0}])
    assert float(predict(like=like)[0]["0"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("content", ["name,target,notes\n0005,1,mine\n", "name,target\n0007,1\n"])
def test_like_replaces_its_own_output_and_no_table_that_resembles_it(predict, tmp_path, content):
    like = write_table(tmp_path / "sample.csv", [{"name": "0005", "target": 0}])
    assert predict(like=like) == predict(like=like)
    (tmp_path / "out.csv").write_text(content)
    with pytest.raises(dualtrain.UserError, match="has changed since dualtrain wrote it"):
        predict(like=like)


def test_a_stopped_run_predicts_and_starts_another_with_its_best_averaged_weights(recipe, tiny_shards, tmp_path):
    settings = {"train.epochs": 3, "train.ema": 0.5, "run.stop_at_step": 5}
    stopped = dualtrain.train(recipe, settings)
    rows = read_table(dualtrain.predict(stopped.dir, tiny_shards, tmp_path / "out.csv").path)[64:]
    loss = -np.mean(
        [np.log(float(row[f"score_{truth['label']}"])) for row, truth in zip(rows, ROWS[64:], strict=False)]
    )
    assert loss == pytest.approx(stopped.metrics["loss"], abs=1e-4)
    for name, start in {"a": stopped.dir, "b": min((stopped.dir / "checkpoints").iterdir())}.items():
        assert dualtrain.train(recipe, {"model.init_from": start, "run.dir": tmp_path / name}).status == "finished"


def test_pooling_and_the_saved_threshold(predict, runs):
    single, rows = positive(predict()), predict(pool_by="patient,side", pool="max", threshold="saved")
    expected = {f"p{n // 4}_{'LR'[n % 2]}": max(single[n], single[n + 2]) for n in range(96) if n % 4 < 2}
    assert dict(zip((row["id"] for row in rows), positive(rows), strict=True)) == pytest.approx(expected)
    assert [row["prediction"] == "1" for row in rows] == (positive(rows) >= runs[0].metrics["threshold"]).tolist()


def test_like_gives_the_samples_rows_and_columns_or_says_what_is_missing(predict, tmp_path):
    single = positive(predict())
    like = write_table(tmp_path / "sample.csv", [{"name": name, "target": 0} for name in ("0005", "0002")])
    assert predict(like=like) == [{"name": f"{n:04d}", "target": str(single[n])} for n in (5, 2)]
    write_table(like, [{"name": "0005", "target": 0}, {"name": "9999", "target": 0}])
    with pytest.raises(dualtrain.UserError, match="such as 9999"):
        predict(like=like)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 2}, "from 0 to 1"),
        ({"flips": "yes"}, "--flips"),
        ({"pool_by": "nurse"}, "nurse"),
        ({"gallery": "x"}, "--gallery"),
    ],
)
def test_options_that_do_not_apply_are_refused(predict, options, message):
    with pytest.raises(dualtrain.UserError, match=message):
        predict(**options)


def test_a_run_with_inputs_asks_for_a_table(predict, table_shards):
    with pytest.raises(dualtrain.UserError, match="Column side is needed"):
        predict(input=table_shards.parent / "images")


@pytest.mark.parametrize("model", ["svm", "linear"])
@pytest.mark.parametrize(
    ("settings", "metric", "good"),
    [
        ({}, "accuracy", lambda value: value > 0.75),
        ({"task.kind": "multilabel", "data.label": "tags"}, "roc_auc", lambda value: value > 0.9),
        ({"task.kind": "regression", "data.label": "amount"}, "rmse", lambda value: value < 25),
    ],
)
def test_a_probe_learns_from_features_over_the_recipes_folds(table_shards, tmp_path, model, settings, metric, good):
    recipe = tiny_recipe(table_shards, tmp_path, settings | {"data.validation": {"folds": 3, "group": "patient"}})
    features = dualtrain.embed(recipe, tmp_path / "features.parquet")
    result = dualtrain.probe(recipe, features.path, tmp_path / "out.csv", model=model)
    assert features.values.shape == (96, 6) and good(result.metrics[metric]), result.metrics
    assert [row["id"] for row in read_table(result.path)] == features.ids


def test_an_address_is_refused_as_out(runs, table_shards):
    with pytest.raises(dualtrain.UserError, match="must be a local file"):
        dualtrain.predict(runs[0].dir, table_shards, "s3://bucket/out.csv")


def test_views_join_across_parts_and_outlast_an_unreadable_one_only_when_asked(table_shards, tmp_path):
    raw = shutil.copytree(table_shards.parent / "images", tmp_path / "images").parent
    table = write_table(raw / "table.csv", ROWS[:92])
    parts = [dualtrain.pack(table, tmp_path / f"part-{n}", part=f"{n}/2").path for n in (1, 2)]  # p11 is in both.
    settings = {"data": {"path": parts, "label": "split", "views": {"by": "patient", "count": 4}, "validation": None}}
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", settings))
    assert json.loads((run.dir / "run.json").read_text())["data"]["samples"] == 23
    (raw / "images/0000.png").write_bytes(b"cut")
    assert dualtrain.predict(run.dir, table).unreadable == ["p0"]
    assert dualtrain.predict(run.dir, table, fill_unreadable=True).unreadable == []
