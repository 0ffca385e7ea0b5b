import csv
from collections import Counter

import pytest
from PIL import Image

import dualtrain
from dualtrain.data.dataset import Dataset
from dualtrain.recipe.schema import Data
from dualtrain.tasks.labels import read_labels

ROWS = [
    {"image": f"{i}.png", "label": "rare" if i < 10 else "common", "grade": ["10", "9", "-1"][i % 3], "family": i // 4}
    | {"fold": f"0{i % 2}", "site": "a"}
    for i in range(60)
]


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    with (folder / "table.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ROWS[0])
        writer.writeheader()
        writer.writerows(ROWS)
    for row in ROWS:
        Image.new("L", (2, 2)).save(folder / row["image"])
    shards = Dataset(Data(path=str(dualtrain.pack(folder / "table.csv", folder / "shards").path)))
    return lambda **keys: read_labels(shards, Data(path="unused", **keys))


def test_numeric_classes_are_in_the_order_of_their_values(labels):
    grades = labels(label="grade")
    assert grades.classes == ["-1", "9", "10"]
    assert [grades.classes[target] for target in grades.strata] == [row["grade"] for row in ROWS]


def test_a_column_holds_out_the_rows_with_exactly_that_text(labels):
    split = labels(validation={"column": "fold", "value": "01"})
    assert (split.training.tolist(), split.validation.tolist()) == (list(range(0, 60, 2)), list(range(1, 60, 2)))
    assert split.encoding.main.counts == [25, 5]


def test_folds_are_stratified_and_cover_every_sample_once(labels):
    folds = [labels(validation={"folds": 5, "fold": fold}).validation.tolist() for fold in range(5)]
    assert sorted(index for fold in folds for index in fold) == list(range(60))
    assert all(Counter(ROWS[index]["label"] for index in fold) == {"rare": 2, "common": 10} for fold in folds)


def test_no_group_is_on_both_sides_of_a_fold(labels):
    for fold in range(3):
        split = labels(validation={"folds": 3, "fold": fold, "group": "family"})
        training, validation = ({ROWS[i]["family"] for i in part} for part in (split.training, split.validation))
        assert validation
        assert training == set(range(15)) - validation


def test_without_validation_all_samples_train(labels):
    assert labels(validation=None).training.tolist() == list(range(60))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": "site"}, "needs two classes"),
        ({"label": "image"}, "too few samples per class"),
        ({"validation": {"column": "fold", "value": "1"}}, "It holds '00', '01'"),
        ({"validation": {"folds": 3, "group": "famly"}}, "Did you mean family"),
        ({"validation": {"folds": 3, "group": "site"}}, "data.validation"),
    ],
)
def test_a_split_that_cannot_work_is_refused(labels, keys, message):
    with pytest.raises(dualtrain.UserError, match=message):
        labels(**keys)
