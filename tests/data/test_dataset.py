import pickle

import numpy as np
import pytest

import dualtrain
from dualtrain import UserError
from dualtrain.data.dataset import Dataset
from dualtrain.tasks.labels import read_labels
from tests.support.scans import save_set, save_table

PATIENTS = ["007", "NA", "007", "9", "NA", "007"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    images = [np.full((4 + index, 4), index, np.uint8) for index in range(6)]
    main = save_set(folder / "a", images, label="abaabb", patient=PATIENTS, side="LLRLLL")
    extra = save_set(folder / "b", [np.zeros((9, 9, 3), np.uint8)] * 2, Label="ba", patient=["007", "x"])
    return [str(dualtrain.pack(table, table.with_name("shards")).path) for table in (main, extra)]


@pytest.fixture
def opened(sources, tmp_path):
    def open_with(columns=None, **keys):
        keys = {"path": sources[0], "table": columns and save_table(tmp_path / "more.csv", **columns), **keys}
        data = dualtrain.load_recipe({"data": keys, "model": {"name": "any"}}).data
        return Dataset(data), data

    return open_with


def test_sources_follow_each_other_and_a_missing_column_is_empty(opened, sources):
    dataset = pickle.loads(pickle.dumps(opened(path=sources)[0]))
    assert "".join(dataset.column("label").to_pylist()) == "abaabbba"
    assert dataset.column("side").to_pylist()[5:] == ["L", "", ""]
    assert dataset.read(7) == opened(path=sources[1])[0].read(1)
    assert (dataset.shapes.channels, dataset.shapes.sizes[6].tolist()) == (3, [9, 9])


@pytest.mark.parametrize("split", [{"folds": 2, "group": "patient"}, {"column": "patient", "value": "007"}])
def test_a_training_only_source_leaves_the_split_alone_and_loses_the_validated_patients(opened, sources, split):
    alone = read_labels(*opened(validation=split))
    both = read_labels(*opened(path=[{"path": sources[1], "training_only": True}, sources[0]], validation=split))
    assert 0 in alone.validation and both.validation.tolist() == (alone.validation + 2).tolist()
    assert both.training.tolist() == [1, *(alone.training + 2)]


def test_a_table_adds_and_replaces_columns_by_id_and_tells_what_did_not_match(opened):
    dataset, _ = opened({"fold": "012", "LABEL": "xyz", "file": ["5.png", "gone.png", "0.png"]})
    assert "".join(dataset.column("label").to_pylist()) == "zbaabx"
    assert dataset.column("fold").to_pylist() == ["2", "", "", "", "", "0"]
    assert dataset.in_table.tolist() == [True, False, False, False, False, True]
    assert "row 3" in dataset.notes[0]


def test_a_table_joins_by_another_column_whose_cells_stay_text(opened):
    dataset, _ = opened({"patient": ["NA", "007", "7", "9"], "age": "1234"}, table_key="patient")
    assert "".join(dataset.column("age").to_pylist()) == "212412"


def test_the_fingerprint_follows_the_joined_cells_and_not_the_order_of_rows(opened):
    tables = [
        {"id": ids, "label": labels} for ids in (["0.png", "1.png"], ["1.png", "0.png"]) for labels in ("xy", "yx")
    ]
    first, swapped, _, reordered = (opened(table)[0].fingerprint for table in tables)
    assert first == reordered != swapped != opened()[0].fingerprint


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"id": ["0.png", "1.png", "0.png"]}, {}, "0.png in rows 2, 4"),
        ({"id": ["0", "1"], "x": "ab"}, {}, "such as 0.png"),
        ({"a": ["0.png", "1.png"], "b": ["1.png", "0.png"]}, {}, "data.table_key"),
        ({"patient": ["7"], "x": "a"}, {"table_key": "patient"}, "no cell of column patient"),
        ({"id": ["0.png", ""], "x": "ab"}, {}, "empty in row 3"),
        (None, {"views": {"by": "patiend", "count": 2}}, "Did you mean patient"),
        (None, {"path": []}, "list of paths"),
        (None, {"path": ["a", {"path": "b", "train_only": True}]}, "entry 2, train_only"),
    ],
)
def test_a_join_that_is_not_clear_is_refused(opened, columns, keys, message):
    with pytest.raises(UserError, match=message):
        opened(columns, **keys)


def test_views_gather_a_patients_images_in_order(opened):
    single, (dataset, _) = opened()[0], opened(views={"by": ["patient", "side"], "count": 2})
    assert dataset.ids.to_pylist() == ["007_L", "NA_L", "007_R", "9_L"]
    assert dataset.shapes.sizes[..., 0].tolist() == [[4, 9], [5, 8], [6, 0], [7, 0]]
    assert [dataset.read(slot) for slot in (1, 3, 4)] == [single.read(image) for image in (5, 4, 2)]
    assert not dataset.notes
    with pytest.raises(UserError, match="007_L has 'a' and 'b'"):
        dataset.column("label")


def test_views_past_the_count_are_left_out_only_when_asked(opened):
    assert (opened(views={"by": "patient", "count": 2})[0].owners >= 0).all()
    dataset, _ = opened(views={"by": "patient", "count": 2, "pick": "first"})
    assert dataset.column("label").to_pylist() == ["a", "b", "a"]
    assert "last 1 image(s) of 1 sample(s). The largest has 3" in dataset.notes[0]
