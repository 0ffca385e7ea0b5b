"""Columns as targets, inputs, folds and subsets."""

import numpy as np
import pytest

import dualtrain
from dualtrain.data.class_names import look_alikes
from dualtrain.data.dataset import Dataset
from dualtrain.loading.sampler import SampleOrder, balanced_frequencies
from dualtrain.tasks.labels import read_labels
from tests.support.tables import table_row, write_table
from tests.support.tiny import tiny_recipe

ROWS = [table_row(index) for index in range(96)]


@pytest.fixture
def labels(table_shards, tmp_path):
    def read(*overrides, cells=None):
        if cells:
            rows = [{"image": row["image"], "own": cells[index % len(cells)]} for index, row in enumerate(ROWS)]
            overrides += (f"data.table={write_table(tmp_path / 'own.csv', rows)}",)
        recipe = tiny_recipe(table_shards, tmp_path, overrides)
        return read_labels(Dataset(recipe.data), recipe.data, recipe.task)

    return read


@pytest.mark.parametrize(
    ("cells", "overrides", "classes", "values"),
    [
        (["0", "1"], [], ["0", "1"], [0, 1]),
        (["1.0", "0.25"], [], ["0", "1"], [1, 0.25]),
        (["True", "False"], [], ["False", "True"], [1, 0]),
        (["benign", "malignant"], [], ["benign", "malignant"], [0, 1]),
        (["cancer", "normal"], ["task.positive=cancer"], ["normal", "cancer"], [1, 0]),
    ],
)
def test_binary_labels_as_people_write_them(labels, cells, overrides, classes, values):
    found = labels("task.kind=binary", "data.label=own", *overrides, cells=cells)
    assert (found.classes, found.targets["label"][:2, 0].tolist()) == (classes, values)


def test_listed_labels_equal_their_columns(labels):
    listed, columns = (labels("task.kind=multilabel", f"data.label={label}") for label in ("tags", "[is_red, is_warm]"))
    assert listed.classes == ["red", "warm"] and np.array_equal(listed.targets["label"], columns.targets["label"])


def test_inputs_are_standardised_on_the_training_samples_and_flag_blanks(labels):
    found = labels("data.inputs=[age, sparse]")
    ages, blank = found.inputs[:64, 0], found.inputs[:64, 1] == 1
    assert np.flatnonzero(blank).tolist() == [0, 16, 32, 48] and not ages[blank].any()
    assert (ages[~blank].mean(), ages[~blank].std()) == pytest.approx((0, 1), abs=1e-6)
    assert found.inputs[:2, 2:].tolist() == [[0, 0, 0], [0, 1, 0]]
    commas = labels("data.inputs=own", cells=["1,5", "2,5", "NA"]).inputs
    assert np.array_equal(commas, labels("data.inputs=own", cells=["1.5", "2.5", ""]).inputs)


@pytest.mark.parametrize(
    ("overrides", "cells", "message"),
    [
        (["task.kind=binary"], None, "a binary task needs two classes"),
        (["task.kind=regression"], None, "'blue' for 0000.png, which is not a plain number"),
        (["task.kind=regression", "data.label=own"], ["1,500", "2"], "'1,500' for 0000.png"),
        (["task.kind=regression", "data.label=age"], None, "age is empty for 6 of 96"),
        (["task.kind=multilabel", "data.label=[is_red, amount]"], None, "amount is 100 for 0000.png"),
        (["data.label=[is_red, is_warm]"], None, "must add up to 1.*multilabel"),
        (["data.inputs=own"], ["1", "2", "3", "old"], "'old' for 0003.png.*data.categorical"),
        (["data.inputs=Label"], None, "which is the label"),
        (["data.validation.group=side"], None, "share their side with a validation"),
    ],
)
def test_columns_that_do_not_suit_the_task_are_refused(labels, overrides, cells, message):
    with pytest.raises(dualtrain.UserError, match=message):
        labels(*overrides, cells=cells)


@pytest.mark.parametrize(
    "task",
    [
        [],
        ["task.kind=regression", "data.label=amount"],
        ["task.kind=multilabel", "data.label=tags"],
        ["task.kind=retrieval"],
    ],
)
@pytest.mark.parametrize("fraction", [1, 0.5])
def test_no_group_lies_in_two_folds_and_a_subset_keeps_groups_whole(labels, task, fraction):
    splits = [f"data.validation={{folds: 3, fold: {fold}, group: patient}}" for fold in range(3)]
    folds = [labels(*task, split, f"data.fraction={fraction}") for split in splits]
    held = np.concatenate([fold.validation for fold in folds])
    assert len(set(held)) == len(held) and 96 * fraction <= len(held) <= 96 * fraction + 24 * (fraction < 1)
    for fold in folds:
        assert set(np.bincount(fold.validation // 4)) <= {0, 4}
        assert sorted([*fold.training, *fold.validation]) == sorted(held)


def test_a_subset_keeps_a_rare_class(labels):
    found = labels("data.label=own", "data.fraction=0.1", cells=["a"] * 47 + ["b"])
    assert found.encoding.main.counts == [7, 1] and found.strata[found.validation].sum() == 1


@pytest.mark.parametrize(("strength", "rare"), [(1, 500), (0.5, 125)])
def test_balanced_sampling_gives_the_rare_class_its_share_evenly(strength, rare):
    strata = (np.arange(1000) < 20).astype(int)
    order = SampleOrder(np.arange(1000), 100, 0, frequencies=balanced_frequencies(strata, strength))
    first, second = (
        np.bincount(np.concatenate([order.batch(step) for step in steps]), minlength=1000)
        for steps in (range(10), range(10, 20))
    )
    assert first[:20].sum() == pytest.approx(rare, abs=5) and np.ptp(first[:20]) <= 1 and first[20:].max() == 1
    assert not np.array_equal(first, second)


def test_classes_that_look_alike_are_found():
    assert look_alikes(["1", "1.0", "01", "2", "Benign", "benign ", "bad"]) == [["1", "1.0"], ["Benign", "benign "]]
