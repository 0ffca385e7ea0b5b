import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from PIL import Image

import dualtrain
from dualtrain.data.dataset import Dataset
from dualtrain.packing.regions import cutting
from dualtrain.recipe.schema import Data
from tests.support.scans import save_set
from tests.support.tiny import tiny_pixels

OPTIONS = {"size": 12, "shard_size": 25}
KILLED_AT_60 = f"""
import os, signal, sys, dualtrain
from dualtrain.packing.writer import ShardSetWriter as Writer
add = Writer.add
Writer.add = lambda self, n, *rest: os.kill(os.getpid(), signal.SIGKILL) if n == 60 else add(self, n, *rest)
dualtrain.pack(*sys.argv[1:], **{OPTIONS})
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    table = save_set(folder, [tiny_pixels(index) for index in range(100)], label=["a", "b"] * 50)
    assert subprocess.run([sys.executable, "-c", KILLED_AT_60, table, folder / "out"]).returncode == -signal.SIGKILL
    return folder


@pytest.fixture
def table(killed, tmp_path):
    shutil.copytree(killed, tmp_path, dirs_exist_ok=True)
    return tmp_path / "table.csv"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("change", "most_packed"),
    [
        (lambda folder: None, 45),
        (lambda folder: os.truncate(folder / "out/shard-000001.tar", 1000), 75),
        (lambda folder: os.truncate(folder / "out/journal.unfinished", 2000), 90),
        (lambda folder: Image.new("RGB", (16, 16)).save(folder / "images/40.png"), 60),
    ],
    ids=["as it was left", "a cut tar", "a cut journal", "a changed image"],
)
def test_a_killed_pack_goes_on_to_the_bytes_of_an_unbroken_one(table, tmp_path, monkeypatch, change, most_packed):
    change(tmp_path)
    unbroken, packed, pack_image = dualtrain.pack(table, tmp_path / "unbroken", **OPTIONS), [], cutting.pack_image
    monkeypatch.setattr(cutting, "pack_image", lambda path, *rest: packed.append(path) or pack_image(path, *rest))
    assert contents(dualtrain.pack(table, tmp_path / "out", **OPTIONS).path) == contents(unbroken.path)
    assert 40 <= len(packed) <= most_packed


def test_other_options_do_not_destroy_the_work_done(table, tmp_path):
    before = contents(tmp_path / "out")
    with pytest.raises(dualtrain.UserError, match=r"size was \[12, 12\], not \[8, 8\]"):
        dualtrain.pack(table, tmp_path / "out", **OPTIONS | {"size": 8})
    assert contents(tmp_path / "out") == before


def test_parts_listed_in_order_are_the_whole_and_a_missing_one_is_refused(table, tmp_path):
    parts = [dualtrain.pack(table, tmp_path / f"part{number}", part=f"{number}/3").address for number in (1, 2, 3)]
    joined, whole = Dataset(Data(path=parts)), Dataset(Data(path=dualtrain.pack(table, tmp_path / "whole").address))
    assert (joined.ids, joined.notes) == (whole.ids, [])
    assert [joined.read(index) for index in range(100)] == [whole.read(index) for index in range(100)]
    with pytest.raises(dualtrain.UserError, match="lacks part 2/3"):
        dualtrain.train(
            {"data": {"path": parts[::2]}, "model": {"name": "test_resnet"}, "run": {"dir": tmp_path / "r"}}
        )


def test_a_few_unreadable_files_are_listed_and_left_out(table, tmp_path):
    (tmp_path / "images/70.png").write_text("<html>")
    result = dualtrain.pack(table, tmp_path / "few")
    assert (result.samples, list(result.unreadable)) == (99, ["70.png"])
    assert json.loads((result.path / "unreadable.jsonl").read_text())["row"] == 72
    with pytest.raises(dualtrain.UserError, match="more than --max-unreadable 0 allows"):
        dualtrain.pack(table, tmp_path / "none", max_unreadable=0)


def test_what_the_disk_cannot_hold_is_refused_after_a_few_images(table, tmp_path, monkeypatch):
    needed, packed, pack_image = dualtrain.pack(table, tmp_path / "whole").bytes, [], cutting.pack_image
    monkeypatch.setattr(cutting, "pack_image", lambda path, *rest: packed.append(path) or pack_image(path, *rest))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0.9 * needed))
    with pytest.raises(dualtrain.UserError, match=r"100 images to pack: about .* --part 1/2"):
        dualtrain.pack(table, tmp_path / "refused", workers=2)
    assert len(packed) == 16 and not (tmp_path / "refused").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.1 * needed))
    assert dualtrain.pack(table, tmp_path / "fits").bytes == needed
