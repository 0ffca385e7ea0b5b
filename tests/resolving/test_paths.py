"""Splits and patients that only the paths state, or that several sources state in different ways."""

import csv
import zlib

import numpy as np
import pytest
from PIL import Image

import dualtrain
from dualtrain.training.job import Job

TINY = {"model": {"name": "tiny_norm_net", "pretrained": False}, "hardware": {"backend": "cpu"}}
TINY |= {"train": {"epochs": 1, "image_size": 8}, "run": {"report": False, "trackers": []}}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(names, folder, **columns):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(zlib.crc32(name.encode()))
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / name)
    columns = {"image": names, "label": ["ab"[row % 2] for row in range(len(names))]} | columns
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return folder / "labels.csv"


def pack(names, folder, **columns):
    return str(dualtrain.pack(save(names, folder / "raw", **columns), folder / "shards", workers=1).path)


def sides(path):
    job = Job.of_data(dualtrain.load_recipe(TINY, {"data.path": path}))
    return [set(job.dataset.ids.take(rows).to_pylist()) for rows in (job.labels.training, job.labels.validation)]


@pytest.mark.parametrize("pattern", ["data/{}/{}.png", "test/{}/x/{}.png", "x/{}_{}.png"])
def test_a_split_in_a_tables_paths_is_honoured(tmp_path, pattern):
    train, val, test = ([pattern.format(role, row) for row in range(8)] for role in ("train", "val", "test"))
    assert sides(pack(train + val + test, tmp_path)) == [set(train), set(val)]


@pytest.mark.parametrize(
    ("folders", "columns"),
    [
        (["train", "test", "car"], {}),
        (["train", "val", "test"], {"fold": [0, 1, 2] * 8}),
        (["train", "val", "test"], {"subset": ["train", "train", "val"] * 8}),
    ],
)
def test_folders_that_are_no_split_leave_nothing_out(tmp_path, folders, columns):
    names = [f"{folder}/{row}.png" for folder in folders for row in range(8)]
    assert set.union(*sides(pack(names, tmp_path, **columns))) == set(names)


def test_a_test_source_is_left_out_beside_one_with_a_split(tmp_path):
    names = [f"{row}.png" for row in range(12)]
    stated = pack(names, tmp_path / "main", Split=["train"] * 8 + ["val"] * 4)
    assert sides([stated, pack(["x.png", "y.png"], tmp_path / "test")]) == [set(names[:8]), set(names[8:])]


@pytest.mark.parametrize("pattern", ["x/patient{:03}/{}.png", "sub-{}_slice{}.png", "p10/P{}/{}.png"])
def test_a_patient_in_the_paths_stays_on_one_side(tmp_path, pattern):
    patients = {pattern.format(patient, row): patient for patient in range(10) for row in range(4)}
    trained, validated = (set(map(patients.get, side)) for side in sides(pack(list(patients), tmp_path)))
    assert len(validated) == 2 and not trained & validated


def test_folders_of_people_who_are_the_classes_are_no_groups(tmp_path):
    names = [f"person{person}/{row}.png" for person in range(4) for row in range(5)]
    _, validated = sides(pack(names, tmp_path, label=[name[:7] for name in names]))
    assert len({name[:7] for name in validated}) == 4


def test_two_sources_may_spell_the_patients_column_differently(tmp_path):
    patients, paths = [row // 2 for row in range(40)], []
    for source, column in (("a", "patient_id"), ("b", "Subject")):
        names = [f"{patient}_{source}{row}.png" for row, patient in enumerate(patients)]
        paths.append(pack(names, tmp_path / source, **{column: patients}))
    trained, validated = ({name.split("_")[0] for name in side} for side in sides(paths))
    assert len(validated) == 4 and not trained & validated


def test_a_link_to_a_runs_weights_and_new_images_of_its_patients_are_recognised(tmp_path):
    shards = pack([f"patient{patient}/{row}.png" for patient in range(10) for row in range(2)], tmp_path / "old")
    dualtrain.train(TINY, {"data.path": shards, "run.dir": "first"})
    (tmp_path / "best.safetensors").symlink_to(tmp_path / "first" / "model.safetensors")
    with pytest.raises(dualtrain.UserError, match="was trained on 4 of the 4 validation samples"):
        dualtrain.train(TINY, {"data.path": shards, "model.init_from": "best.safetensors", "data.validation.fold": 1})
    later = save([f"patient{patient}/{row}.png" for patient in range(10) for row in (8, 9)], tmp_path / "new")
    assert len(dualtrain.evaluate("first", later, backend="cpu").rows) == 4
