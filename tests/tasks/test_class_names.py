"""Classes and categories are settled, or the command stops."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dualtrain
from dualtrain.data.dataset import Dataset
from dualtrain.data.inputs import encode_inputs
from dualtrain.data.tables.numbers import numbers
from dualtrain.data.tables.table import read_table
from dualtrain.inference.submission import Submission
from dualtrain.recipe.task import TaskSection
from dualtrain.tasks.base import INPUT, LabelColumns
from dualtrain.tasks.classification.exclusive import Multiclass
from dualtrain.tasks.labels import read_labels
from tests.support.scans import save_set, save_table
from tests.support.tiny import tiny_pixels

COUNT = 24
IDS = [f"{index}.png" for index in range(COUNT)]
MULTILABEL, BINARY, REGRESSION = ({"task.kind": kind} for kind in ("multilabel", "binary", "regression"))
GRADES = ["low", "mid", "high"]
IGNORE = {"data.blank_labels": "ignore"}


def repeated(cells):
    return [cells[index % len(cells)] for index in range(COUNT)]


class NewData:
    def __init__(self, **columns):
        self.columns, self.ids = columns, pa.array(IDS)

    def column(self, name):
        return pa.array(self.columns[name])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    table = save_set(folder, list(map(tiny_pixels, range(COUNT))), label=repeated("pq"), part=["t"] * 18 + ["v"] * 6)
    return dualtrain.pack(table, folder / "shards").path


@pytest.fixture
def read(shards, tmp_path):
    """Gives the labels for columns whose cells are repeated. The last 6 samples are validated on."""

    def read(keys=(), **columns):
        table = save_table(tmp_path / "t.csv", image=IDS, **{name: repeated(each) for name, each in columns.items()})
        data = {"path": str(shards), "table": str(table), "validation": {"column": "part", "value": "v"}}
        recipe = dualtrain.load_recipe({"data": data, "model": {"name": "none"}}, dict(keys))
        return read_labels(Dataset.of(recipe), recipe.data, recipe.task)

    return read


@pytest.mark.parametrize(
    "ordered",
    [
        ["score6", "score9", "score10"],
        ["-1.5", "-1", "0.5", "2", "10"],
        ["2_mild", "9_bad", "10_worst"],
        ["grade-1", "grade-2", "grade-10"],
        ["t_-2", "t_-1", "t_0"],
        ["3+4", "4+3", "4+4"],
        ["0-9", "10-19", "20-99", "100+"],
    ],
)
def test_classes_sort_by_their_numbers_which_kappa_accepts(read, ordered):
    labels = read({"task.metrics": "kappa"}, label=ordered[::-1])
    assert labels.classes == ordered
    assert [labels.classes[int(place)] for place in labels.truth[:, 0]] == repeated(ordered[::-1])


@pytest.mark.parametrize(
    ("keys", "cells", "classes", "truth"),
    [
        ({}, ["1", "1.0", "2"], ["1", "2"], [0, 0, 1]),
        ({}, ["caf\u00e9", "cafe\u0301", "red  oak", "red oak"], ["caf\u00e9", "red oak"], [0, 0, 1, 1]),
        ({}, ["a", "A", "b", "B"], ["A", "B", "a", "b"], [2, 0, 3, 1]),
        ({}, ["?", "-", "+"], ["+", "-", "?"], [2, 1, 0]),
        ({}, ["ka", "na", "ma"], ["ka", "ma", "na"], [0, 2, 1]),
        ({}, ["None", "#1", "#FF0000"], ["#1", "#FF0000", "None"], [2, 0, 1]),
        ({"data.label_map": {"Cat": "cat"}}, ["cat", "Cat", "dog"], ["cat", "dog"], [0, 0, 1]),
        ({"data.label_map": {"A": "big"}}, ["a", "A", "b"], ["a", "b", "big"], [0, 2, 1]),
        ({"data.label_map": {"Aa": "x", "AA": "y"}}, ["Aa", "AA"], ["x", "y"], [0, 1]),
        ({"task.classes": ["Cat", "cat"]}, ["cat", "Cat"], ["Cat", "cat"], [1, 0]),
        ({"task.classes": ["dog", "cat"]}, ["cat", "Cat", "dog"], ["dog", "cat"], [1, 1, 0]),
        ({"task.classes": ["NA", "EU"]}, ["EU", "NA"], ["NA", "EU"], [1, 0]),
        ({"task.classes": GRADES, "task.metrics": "kappa"}, ["high", "low"], GRADES, [2, 0]),
        (BINARY | {"task.classes": ["well", "ill"]}, ["ill", "well"], ["well", "ill"], [1, 0]),
        (BINARY | {"task.classes": ["no", "x"]}, ["x", ""], ["no", "x"], [1, 0]),
        (IGNORE, ["cat", "#N/A", "dog", "#VALUE!"], ["cat", "dog"], [0, np.nan, 1, np.nan]),
        (IGNORE | BINARY, ["yes", "NA", "no", "?"], ["no", "yes"], [1, np.nan, 0, np.nan]),
        (IGNORE | MULTILABEL, ["elm", "#N/A", "oak", "elm oak"], ["elm", "oak"], [1, np.nan, 0, 1]),
        (MULTILABEL | {"task.classes": ["oak", "ash", "elm"]}, ["elm", "elm|oak"], ["oak", "ash", "elm"], [0, 1]),
        (IGNORE | REGRESSION, ["1.5", "#DIV/0!", "2"], ["label"], [1.5, np.nan, 2]),
    ],
)
def test_cells_are_read_as_they_were_meant(read, keys, cells, classes, truth):
    labels = read(keys, label=cells)
    assert labels.classes == classes
    np.testing.assert_array_equal(labels.truth[: len(cells), 0], truth)


@pytest.mark.parametrize(
    ("keys", "cells", "message"),
    [
        ({}, ["cat", "cat", "Cat", "dog"], "both 'cat' and 'Cat'.*data.label_map.*task.classes"),
        ({}, ["red_oak", "red oak", "elm"], "both 'red oak' and 'red_oak'"),
        ({}, ["cat", "dog", "dog."], "both 'dog' and 'dog.'"),
        ({}, ["cat", "dog", "\uff44og"], "both 'dog' and"),
        ({}, ["M", "m", "F"], "both 'M' and 'm'"),
        ({}, ["A"] * 11 + ["B"] * 12 + ["a"], "both 'A' and 'a'"),
        (MULTILABEL, ["Elm|Oak", "elm"], "both 'Elm' and 'elm'"),
        ({"task.kind": "retrieval"}, ["Willy", "willy", "Moby"], "both 'Willy' and 'willy'"),
        ({}, ["a", "b", "#N/A"], "'#N/A' for 8 sample.*2.png.*missing value"),
        ({}, ["a", "b", "NaN"], "'NaN'.*missing value"),
        (MULTILABEL, ["a", "b", "#REF!"], "'#REF!'.*missing value"),
        ({"data.label_map": {None: "a"}}, ["a", "b", "#NV"], "'#NV'.*missing value"),
        (IGNORE, ["Asia", "Europe", "NA"], "'NA'.*may be a class or a missing value"),
        ({}, ["images", "masks"], "names of folders"),
        ({}, ["train", "test"], "names of folders"),
        ({}, [n / 7 for n in range(12)], "task.kind=regression"),
        (REGRESSION, ["700", "1.250"], "'1.250' for 1.png, which is ambiguous"),
        (REGRESSION, ["2,5", "1.200"], "'1.200' for 1.png, which is ambiguous"),
        (REGRESSION, ["3"], "the same for every sample"),
        (MULTILABEL, ["Bare Ground", "Bare Rock", "Oak"], "'Bare Ground' may be one label or several"),
        (MULTILABEL | {"task.separator": " "}, ["Elm|Oak", "Elm"], "'Elm|Oak' would count as labels"),
        ({"task.metrics": "kappa"}, ["low", "high", "medium"], "kappa needs the classes in order"),
        ({"task.metrics": "kappa"}, ["<10", "10-20", ">20"], "kappa needs the classes in order"),
        ({"task.metrics": "kappa"}, ["500g", "1kg", "2kg"], "kappa needs the classes in order"),
        ({"task.classes": ["A", "b"]}, ["A", "a", "b"], "holds 'a', and the recipe's classes are 'A', 'b'"),
        ({"task.classes": ["a", "b"]}, ["a"], "training needs two classes"),
        ({"task.classes": ["a", "a"]}, ["a"], "a is listed twice"),
        (BINARY | {"task.classes": ["a", "b"], "task.positive": "a"}, ["a", "b"], "must end with task.positive"),
    ],
)
def test_labels_that_may_not_be_what_was_meant_are_refused(read, keys, cells, message):
    with pytest.raises(dualtrain.UserError, match=message):
        read(keys, label=cells)


def test_several_targets_and_auxiliary_ones_take_their_listed_classes(read):
    keys = {"task.kind": "multitarget", "data.label": ["size", "side"]}
    keys["task.classes"] = ["size=S", "size=M", "size=L", "side=right", "side=left"]
    keys["task.auxiliary"] = [{"label": "size", "classes": ["L", "S"]}]
    assert np.hstack(list(read(keys, size="LS", side=["left", "right"]).targets.values()))[:2].tolist() == [
        [0, 0, 1, 0, 1, 0],
        [1, 0, 0, 1, 0, 1],
    ]


def test_columns_that_differ_only_by_case_stay_apart(read):
    keys = MULTILABEL | {"data.label": ["A", "a"], "data.label_map": {"A": {"0": "0.25"}}}
    assert read(keys, A="10", a="01").truth[:2].tolist() == [[1, 0], [0.25, 1]]
    letters = Multiclass(["A", "B", "a"], indexed=True)
    assert Submission("s.csv", ["id", "a", "A", "b"], []).sources(letters, False) == [2, 0, 1]


def test_new_data_may_spell_a_class_in_another_way_unless_that_is_another_letter():
    animals, letters = (Multiclass(names, indexed=True) for names in (["1", "cat"], ["A", "b"]))
    assert animals.read_known(LabelColumns(NewData(y=["Cat", "1.0"]), ["y"], INPUT, TaskSection()))[:, 0].tolist() == [
        1,
        0,
    ]
    with pytest.raises(dualtrain.UserError, match="holds 'a'"):
        letters.read_known(LabelColumns(NewData(y=["a", "b"]), ["y"], INPUT, TaskSection()))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Male", "male", "female", "#N/A"], [[1, 0], [1, 0], [0, 1], [0, 0]]),
        (["F", "M", "m"], [[1, 0], [0, 1], [0, 1]]),
        (["A", "a"], [[1, 0], [0, 1]]),
        (["1", "#N/A", "3"], [[-1, 0], [0, 1], [1, 0]]),
    ],
)
def test_an_inputs_spellings_and_missing_values_are_settled(read, cells, expected):
    assert read({"data.inputs": "x"}, x=cells).inputs[: len(cells)].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["Aa", "AA", "aa"], "'AA', 'Aa', 'aa'.*data.categorical"),
        ([f"{n} kg" for n in range(12)], "not plain numbers"),
        (["700", "1.250"], "ambiguous"),
        (["male", "female"] * 9 + ["M", "F"] * 3, "for 6 of the 6 validation samples"),
    ],
)
def test_an_input_that_would_be_misread_is_refused(read, cells, message):
    with pytest.raises(dualtrain.UserError, match=message):
        read({"data.inputs": "x"}, x=cells)


def test_a_category_that_the_runs_data_lack_is_refused_and_a_rare_one_counts_as_blank(read):
    labels = read({"data.inputs": "site"}, site=["arm", "leg"] * 11 + ["arm", "ear"])
    assert labels.inputs[-2:].tolist() == [[1, 0], [0, 0]]
    encoded = encode_inputs(NewData(site=["Leg", "ear", "", "NA"]), labels.encoding.inputs)
    assert encoded.tolist() == [[0, 1], [0, 0], [0, 0], [0, 0]]
    with pytest.raises(dualtrain.UserError, match=r"'legs' for 1 sample.*never saw.*Did you mean leg"):
        encode_inputs(NewData(site=["arm", "legs"]), labels.encoding.inputs)


def test_numbers_that_were_stored_as_numbers_are_never_ambiguous(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"x": 1.125}\n{"x": 700}\n')
    pq.write_table(pa.table({"x": [1.125, 700]}), tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", tmp_path / "t.jsonl"):
        assert numbers(NewData(**read_table(source).columns), "x", "data.inputs").tolist() == [1.125, 700]
