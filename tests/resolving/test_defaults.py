"""What the resolver chooses from the data, and that `init`, `train` and a resume all agree on it."""

import json
import re

import numpy as np
import pytest

import dualtrain
from dualtrain.resolving import training_defaults
from dualtrain.resolving.resolver import resolve
from dualtrain.training.job import Job
from tests.support.results import largest_difference, read_weights
from tests.support.scans import save_set, save_table
from tests.support.tiny import tiny_pixels

COUNT = 240
TINY = {"model": {"name": "tiny_norm_net", "pretrained": False}, "train": {"epochs": 1}, "hardware": {"backend": "cpu"}}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    table = save_set(folder, [tiny_pixels(index, 8) for index in range(COUNT)], label=["a", "b", "b"] * (COUNT // 3))
    return dualtrain.pack(table, folder / "shards").path


@pytest.fixture
def bare(shards, tmp_path):
    """A recipe that leaves all to the data, whose columns have these cells over and over."""

    def bare(keys=(), rows=COUNT, **columns):
        cells = {name: [values[row % len(values)] for row in range(rows)] for name, values in columns.items()}
        table = save_table(tmp_path / "table.csv", image=[f"{row}.png" for row in range(rows)], **cells)
        content = TINY | {"data": {"path": shards, "table": table}, "run": {"dir": tmp_path / "run", "report": False}}
        return dualtrain.load_recipe(content, dict(keys))

    return bare


def sides(recipe):
    """The rows that are trained on, and those that are validated on."""
    job = Job.of_data(recipe)
    rows = np.array([int(name.removesuffix(".png")) for name in job.dataset.image_ids.to_pylist()])
    return rows[job.labels.training], rows[job.labels.validation]


@pytest.mark.parametrize(
    ("columns", "trained", "validated"),
    [
        ({"split": ["train", "train", "Val", "test"], "label": ["a", "b", "a", ""]}, {0, 1}, {2}),
        ({"split": ["train", "val", "Val ", "TEST"]}, {0}, {1, 2}),
        ({"Usage": ["Training", "Training", "PublicTest", "dev"]}, {0, 1}, {3}),
        ({"is_valid": [0, 0, 1, 0]}, {0, 1, 3}, {2}),
        ({"is_training_img": [1, 1, 0, 0]}, {0, 1}, {2, 3}),
        ({"fold": [0, 1, 2, 2]}, {1, 2, 3}, {0}),
        ({"fold": [0, 1, -1, "test"]}, {1, 2}, {0}),
        ({"split": ["tr", "tr", "va", "te"]}, {0, 1}, {2}),
        ({"fold": [0, 1, 2, 2], "test": ["positive", "negative"], "valid": [True, True, True, False]}, {1, 2, 3}, {0}),
        ({"mode": ["train", "extra", "val", "test"]}, {0, 1}, {2}),
        ({"cohort": ["training", "training", "internal_validation", "external_test"]}, {0, 1}, {2}),
        ({"split": ["train", "valid", "val", "test-dev"]}, {0}, {1, 2}),
        ({"split": ["train", "train", "dev", "eval"]}, {0, 1}, {2}),
        ({"fold": [0, 1, 2, 2], "object": ["train", "test tube", "car", "bus"]}, {1, 2, 3}, {0}),
        ({"set": ["train", "train", "train", "test"]}, {0, 1, 2}, {0, 1, 2}),
    ],
)
def test_the_split_that_the_data_state_is_honoured(bare, columns, trained, validated):
    assert [set(rows % 4) for rows in sides(bare(**columns))] == [trained, validated]


@pytest.mark.parametrize(
    ("keys", "trained"),
    [
        ({"data.validation": None}, {0, 1}),
        ({"data.validation.folds": 3}, {0, 1}),
        ({"data.validation": {"column": "split", "value": "val"}}, {0}),
        ({"data.validation": {"column": "split", "value": "test"}}, {0, 1}),
        ({"data.validation": None, "data.where.split": ["train", "test"]}, {0, 2}),
    ],
)
def test_a_test_set_is_trained_on_only_if_it_is_listed(bare, keys, trained):
    assert set(sides(bare(keys, split=["train", "val", "test"], label="ab"))[0] % 3) == trained


def test_numbered_classes_may_have_a_named_one_beside_them(bare):
    assert resolve(bare(label=[*range(30), "other"])).recipe.task.kind == "multiclass"


def test_the_batch_suits_what_a_fraction_leaves(bare):
    assert resolve(bare({"data.fraction": 0.1}, label="ab")).recipe.train.batch_size == 8


@pytest.mark.parametrize(
    ("keys", "trained", "batch_size"),
    [
        ({"data.where.few": ["yes"], "data.validation.folds": 2}, 5, 4),
        ({"data.where.few": ["yes"], "data.validation.folds": 5}, 8, 8),
        ({}, 3, 2),
    ],
)
def test_the_chosen_batch_shrinks_only_to_what_the_training_samples_fill(bare, keys, trained, batch_size):
    few, split = ["yes"] * 10 + ["no"] * (COUNT - 10), ["train"] * 3 + ["val"] * (COUNT - 3)
    job = Job.of_data(bare(keys, label="ab", few=few, split=split))
    assert (len(job.labels.training), job.recipe.train.batch_size) == (trained, batch_size)


@pytest.mark.parametrize(("cells", "value"), [(["val", "Val", "valid"], "val"), ([""], "")])
def test_the_chosen_batch_counts_other_spellings_and_blank_cells_as_held_out(bare, cells, value):
    split = (["train"] * 3 + cells * COUNT)[:COUNT]
    job = Job.of_data(bare({"data.validation": {"column": "split", "value": value}}, label="ab", split=split))
    assert (len(job.labels.training), job.recipe.train.batch_size) == (3, 2)


@pytest.mark.parametrize("others", [["b"] * 3, ["b", "b", "c", "c", "d", "e"]])
def test_the_chosen_batch_fits_when_one_patient_has_most_samples(bare, others):
    patients = others + ["a"] * (COUNT - len(others))
    folds = [
        Job.of_data(bare({"data.validation.fold": fold}, label="ab", patient=patients))
        for fold in range(len(set(patients)))
    ]
    assert min(len(job.labels.training) for job in folds) == len(others)
    assert {job.recipe.train.batch_size for job in folds} == {2 if len(others) == 3 else 4}


def test_the_chosen_batch_stays_a_multiple_of_the_norm_batch(bare):
    recipe = bare({"train.norm_batch": 4}, label="ab", split=["train"] * 3 + ["val"] * (COUNT - 3))
    assert resolve(recipe).recipe.train.batch_size == 4


@pytest.mark.parametrize("given", [{}, {"train.warmup_epochs": 0.5}])
def test_only_a_key_that_the_user_set_is_noted_as_having_no_effect(bare, given):
    keys = {"model": {"name": "test_resnet", "pretrained": True}, "train.batch_size": 128, "train.image_size": 32}
    job = Job.prepare(resolve(bare(keys | given, label="ab")), ())
    assert job.recipe.train.warmup_epochs == 0.5
    assert any("train.warmup_epochs" in note for note in job.notes()) == bool(given)


def test_ids_that_are_named_after_their_split_are_not_the_split(bare):
    roles = ["train", "train", "val", "test"]
    recipe = bare(subject=[f"{roles[row % 4]}_{row}" for row in range(40)], split=roles)
    assert [set(rows) for rows in sides(recipe)] == [{*range(0, COUNT, 4), *range(1, COUNT, 4)}, {*range(2, COUNT, 4)}]


def test_a_fold_alone_counts_among_the_stated_ones(bare):
    assert set(sides(bare({"data.validation.fold": 2}, kfold=[1, 2, 3, 4]))[1] % 4) == {2}


@pytest.mark.parametrize(
    "name",
    [
        "patient_id",
        "PatientID",
        "Patient ID",
        "subject",
        "anon_patient_no",
        "StudyInstanceUID",
        "lesion_id",
        "USUBJID",
        "patient_nbr",
        "patient_id_x",
        "Medical Record Number",
        "mouse_id",
        "id_paciente",
        "video_path",
    ],
)
def test_a_column_that_names_a_patient_stays_on_one_side(bare, name):
    trained, validated = sides(bare(**{name: range(40)}))
    assert len(validated) and not set(trained % 40) & set(validated % 40)


@pytest.mark.parametrize(
    ("columns", "group"),
    [
        ({"study_id": range(80), "patient_id": range(40)}, "patient_id"),
        ({"patient_id": range(40), "study": range(5)}, "patient_id"),
        ({"patient_id": [*range(40), *[""] * 40], "case_id": range(80)}, ["patient_id", "case_id"]),
        ({"patient_age": range(40), "study_date": range(40), "age_group": range(6), "group": "xy"}, None),
        ({"patient_id": ["unknown"]}, None),
        ({"person_id": range(8), "label": "abcdefgh"}, None),
        ({"animal": "uvwxyz", "label": "abcdefghijkl"}, None),
        ({"patient_id": range(40), "label": [20.5 + patient / 4 for patient in range(40)]}, "patient_id"),
    ],
)
def test_the_group_is_the_coarsest_column_that_names_a_patient(bare, columns, group):
    assert resolve(bare(**columns)).recipe.data.validation.group == group


def test_few_patients_give_few_folds_and_their_spellings_are_one(bare):
    recipe = bare(patient=["p1", "P2", "7", "P1 ", "p2", "7.0"], label="aaaaaabbbbbb")
    trained, validated = sides(recipe)
    assert resolve(recipe).recipe.data.validation.folds == 3 and not set(trained % 3) & set(validated % 3)


LEAKY = {"split": ["train"] * 7 + ["val"], "patient_id": [0, 1, 2, 3, 4, 5, 6, 6]}
BY_COLUMN = {"data.validation": {"column": "split", "value": "val"}}


def test_a_stated_split_that_leaks_loses_those_training_samples_unless_it_is_meant(bare):
    assert set(sides(bare(**LEAKY))[0] % 8) == set(range(6))
    assert set(sides(bare(BY_COLUMN | {"data.validation.leaks": "allow"}, **LEAKY))[0] % 8) == set(range(7))


@pytest.mark.parametrize(
    ("keys", "columns", "message"),
    [
        (BY_COLUMN, LEAKY, "30 training samples, such as 6.png, share their patient_id"),
        ({"data.validation.group": None}, {"patient_id": range(40)}, "data.validation.group=patient_id"),
        ({"data.validation.group": "exam"}, {"patient": range(41), "exam": range(82)}, "share their patient"),
        ({}, {"split": ["train"] * 4 + ["val"], "patient_id": range(7)}, "most of the training set"),
        ({}, {"label": [*(each / 4 for each in range(30)), "pending"]}, "cells such as 'pending' are not plain"),
        ({}, {"label": [f"{each}%" for each in range(30)]}, "seems to hold amounts"),
        ({}, {"label": [f"{each * 137:,}" for each in range(30)]}, "seems to hold amounts"),
        ({}, {"partition": [0, 0, 1, 2]}, "Column partition looks like a split"),
        ({"data.where.split.without": "x"}, {"split": ["train", "test", "x"]}, "'test', which is a test set"),
        ({"data.where.site": "north"}, {"site": ["north", "North"]}, "does not match 'North'"),
        ({"data.label": "target"}, {"target": range(60)}, "classes or amounts"),
        ({}, {"rows": 200, "fold": [0, 1]}, "no row for 40 of 240 images"),
        ({}, {"rows": 200, "label": "ba"}, "no row for 40 of 240 images"),
        ({}, {"rows": 10, "label": "xy"}, "no row for 230 of 240 images"),
    ],
)
def test_what_would_give_a_false_score_stops(bare, keys, columns, message):
    with pytest.raises(dualtrain.UserError, match=message):
        Job.of_data(bare(keys, **columns))


def test_a_table_may_correct_a_few_labels_or_choose_the_rows(bare):
    assert resolve(bare(rows=3, label="b")).dataset.column("label").to_pylist()[:4] == list("bbba")
    assert len(resolve(bare({"data.table_missing": "drop"}, rows=200, label="xy")).dataset) == 200


@pytest.mark.parametrize(
    ("label", "cells", "kind", "positive"),
    [
        ("label", range(60), "multiclass", None),
        ("species", range(100, 280, 3), "multiclass", None),
        ("age", range(1, 61), "regression", None),
        ("label", [0.5, 1.25, 7], "regression", None),
        ("label", ["Elm", "Oak", "Elm|Oak"], "multilabel", None),
        ("label", ["yes", "no"], "binary", None),
        ("label", ["cancer", "healthy"], "binary", "cancer"),
        ("label", ["ant", "bee", "bee", "bee"], "binary", "ant"),
        ("label", ["ant", "bee"], "binary", "bee"),
    ],
)
def test_the_task_follows_from_the_labels(bare, label, cells, kind, positive):
    task = resolve(bare({"data.label": label}, **{label: cells})).recipe.task
    assert (task.kind, task.positive) == (kind, positive)


@pytest.mark.parametrize("keys", [{"model.arcface": {}}, {"task.metrics": ["kappa"]}, {"task.kind": "multiclass"}])
def test_two_classes_stay_multiclass_where_the_recipe_was_written_for_that(bare, keys):
    assert resolve(bare(keys, label="ab")).recipe.task.kind == "multiclass"


def test_init_and_train_choose_alike_and_a_resume_keeps_the_choices(tmp_path, monkeypatch, capsys):
    columns = {"target": ["sick"] * 4 + ["healthy"] * 56, "patient": [row % 20 for row in range(60)]}
    table = save_set(tmp_path, list(map(tiny_pixels, range(60))), split=["train"] * 50 + ["test"] * 10, **columns)
    shards = dualtrain.pack(table, tmp_path / "shards").path
    written = dualtrain.load_recipe(dualtrain.init(shards, tmp_path / "init.yaml"))
    printed = re.findall(r"  (?:data|task|train\.balance).*", capsys.readouterr().err)
    recipe = TINY | {"data": {"path": shards}, "run": {"report": False}}
    whole = dualtrain.train(recipe, {"run.dir": tmp_path / "whole"}).dir
    assert "train.balance: 0.5  # The largest class has 46" in printed[-1]
    assert set(printed) <= set(capsys.readouterr().err.splitlines())
    stored = dualtrain.load_recipe(whole / "recipe.yaml")
    assert (stored.data, stored.task) == (written.data, written.task)
    assert "test set" in json.loads((whole / "run.json").read_text())["choices"]["data.where.split"]

    dualtrain.train(recipe, {"run.dir": tmp_path / "cut", "run.stop_at_step": 2})
    monkeypatch.setattr(training_defaults, "size_step", lambda _: (64, True))  # As a later release might.
    resumed = dualtrain.train(recipe, {"run.dir": tmp_path / "cut"}).dir
    assert largest_difference(read_weights(resumed), read_weights(whole)) == 0


def test_a_key_that_was_given_and_is_now_left_out_is_a_change(bare):
    dualtrain.train(bare({"train.batch_size": 16, "run.stop_at_step": 1}, label="ab"))
    with pytest.raises(dualtrain.UserError, match=r"train\.batch_size was 16 and is now 32"):
        dualtrain.train(bare(label="ab"))
