from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import dualtrain
from dualtrain.commands import probe as command
from dualtrain.inference import features as stored
from tests.support.results import read_table
from tests.support.tables import table_row
from tests.support.tiny import tiny_pixels, tiny_recipe

IDS = [table_row(index)["image"] for index in range(96)]
COLOURS = np.stack([tiny_pixels(index).mean((0, 1)) for index in range(96)]).astype(np.float32)


@pytest.fixture
def probe(table_shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("all.parquet")

    def probe(keys=(), features="all.parquet", **options):
        recipe = tiny_recipe(table_shards, tmp_path, {"data.validation": {"folds": 3}} | dict(keys))
        return dualtrain.probe(recipe, features, "out.csv", **{"model": "linear"} | options)

    return probe


def write(name, rows=slice(None), channels=3):
    values = np.ascontiguousarray(COLOURS[rows, :channels])
    stored.write_features(
        Path(name), pa.array(IDS[rows]), values, np.ones(len(values), bool), np.zeros(len(values), bool)
    )
    return name


def test_features_in_another_order_give_the_same_predictions(probe):
    expected = probe().to_arrow()
    assert probe(features=write("reversed.parquet", slice(None, None, -1))).to_arrow() == expected
    assert expected["id"].to_pylist() == IDS


def test_each_of_several_targets_is_learned(probe):
    result = probe({"task.kind": "multitarget", "data.label": ["label", "is_red"]})
    rows = read_table(result.path)
    for column in ("label", "is_red"):
        assert np.mean([row[f"prediction_{column}"] == str(table_row(n)[column]) for n, row in enumerate(rows)]) > 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "forest"}, "svm or linear"),
        ({"c": 0}, "--c above 0"),
        ({"test": "all.parquet"}, "come together"),
        ({"keys": {"data.validation": None}}, "needs data.validation"),
        ({"test": "all.parquet", "test_out": "./out.csv"}, "name one file"),
        ({"test": "narrow.parquet", "test_out": "test.csv"}, "different models"),
        ({"features": "some.parquet"}, "lacks 6 of the recipe's samples, such as 0090.png"),
        ({"features": __file__}, "not a file of `dualtrain embed`"),
        ({"model": "svm", "keys": {"data.label": "patient"}}, "3 training samples of each class"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(probe, tmp_path, options, message):
    write("narrow.parquet", channels=2)
    write("some.parquet", slice(90))
    with pytest.raises(dualtrain.UserError, match=message):
        probe(**options)
    assert not list(tmp_path.glob("*.csv"))


def test_too_many_samples_for_an_svm_and_a_newer_file_are_refused(probe, monkeypatch):
    monkeypatch.setattr(command, "MAX_SVM_SAMPLES", 63)
    with pytest.raises(dualtrain.UserError, match="An SVM takes up to 63 samples"):
        probe(model="svm")
    monkeypatch.setattr(stored, "VERSION", stored.VERSION - 1)
    with pytest.raises(dualtrain.UserError, match="newer dualtrain"):
        probe()
