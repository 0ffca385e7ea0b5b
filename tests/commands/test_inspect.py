import json
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import dualtrain
from dualtrain.cli.main import app
from dualtrain.commands.inspect import contact_sheet
from dualtrain.transforms import preprocessor
from tests.support.scans import save_set
from tests.support.tiny import tiny_pixels

SPLIT = ["data.validation={column: split, value: val}"]


@pytest.fixture
def shards(tmp_path):
    """Images 0, 1 and 7 are equal. Patient c is on both sides of the split, and so is clinic x."""
    images = [tiny_pixels(0 if index in (1, 7) else index, 16 if index in (0, 1, 7) else 20) for index in range(8)]
    columns = {
        "label": "aaaaabba",
        "patient_id": "aabbccde",
        "clinic": "xxxxxxyy",
        "split": ["train"] * 5 + ["val"] * 3,
    }
    return dualtrain.pack(save_set(tmp_path, images, **columns), tmp_path / "shards").path


def test_it_counts_and_finds_duplicates_and_leaks(shards):
    plain = dualtrain.inspect(shards)
    assert (plain.samples, plain.files, plain.heights, plain.channels) == (8, 1, (16, 20, 20), 3)
    assert plain.balance == {"a": {"all": 6}, "b": {"all": 2}}
    assert plain.duplicates == [["0.png", "1.png", "7.png"]]
    assert (plain.unreadable, plain.changed_shards, plain.leaks, plain.duplicates_across_split) == ({}, [], {}, [])
    split = dualtrain.inspect(shards, SPLIT, group="Clinic")
    assert split.balance["b"] == {"training": 0, "validation": 2}
    assert (split.leaks, split.duplicates_across_split) == ({"clinic": ["x"], "patient_id": ["c"]}, plain.duplicates)
    grouped = dualtrain.inspect(shards, ["data.validation={folds: 2, group: patient_id}"])
    assert grouped.leaks == {"patient_id": []}


def test_the_command_names_damage_and_fails(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = CliRunner().invoke(app, ["inspect", "shards", *SPLIT])
    assert whole.exit_code == 0 and "Values of patient_id in both training and validation: 1\n  c" in whole.stdout
    tar, image = shards / "shard-000000.tar", (tmp_path / "images/3.png").read_bytes()
    tar.write_bytes(tar.read_bytes().replace(image, image[::-1]))
    damaged = CliRunner().invoke(app, ["inspect", "shards", "--json"])
    found = json.loads(damaged.stdout)
    assert (damaged.exit_code, list(found["unreadable"]), found["changed_shards"]) == (1, ["3.png"], [str(tar)])
    assert Image.open("contact-sheet.jpg").width > 256


def test_a_recipes_sheet_shows_what_the_first_step_is_given(recipe, tmp_path, monkeypatch):
    overrides = {"augment.crop_scale": [0.3, 1], "augment.flip": "both", "run.stop_at_step": 1}
    shown, given, resample = [], [], preprocessor.resample
    monkeypatch.setattr(contact_sheet, "write_sheet", lambda path, tiles: shown.extend(image for image, _ in tiles))
    monkeypatch.setattr(
        preprocessor, "resample", lambda *arguments: given.append(resample(*arguments)) or given[-1].clone()
    )
    dualtrain.inspect(recipe, overrides, sheet=tmp_path / "sheet.png")
    dualtrain.train(recipe, overrides)
    trained = np.concatenate(given[-4:]).transpose(0, 2, 3, 1) * 255
    assert np.abs(np.stack(shown) - trained).max() <= 0.51


def test_a_users_picture_is_not_written_over(shards, tmp_path):
    mine = shutil.copy(tmp_path / "images/0.png", tmp_path / "mine.png")
    with pytest.raises(dualtrain.UserError, match="dualtrain did not write it"):
        dualtrain.inspect(shards, sheet=mine)
    assert mine.read_bytes() == (tmp_path / "images/0.png").read_bytes()
    for _ in range(2):
        assert dualtrain.inspect(shards, sheet=tmp_path / "sheet.png", quick=True).unreadable is None
