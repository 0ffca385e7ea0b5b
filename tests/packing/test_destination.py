import signal
import subprocess
import sys

import pytest
from PIL import Image

from dualtrain.commands.pack import pack
from dualtrain.data.shards import ShardSet
from dualtrain.errors import RunError, UserError
from dualtrain.packing.destination import claim

KILLED_PACK = """
import os, pathlib, signal, sys
from dualtrain.packing.destination import claim
out = pathlib.Path(sys.argv[1])
with claim(out) as manifest:
    for name in ("shard-000000.tar", "shard-000007.tar", "index.parquet"):
        (out / name).write_bytes(b"half")
    manifest.write(b'{"format": ')
    manifest.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "raw").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "raw/a.png")
    return tmp_path / "raw"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_another_packing_is_left_alone(source, tmp_path):
    before = contents(pack(source, tmp_path / "out").path)
    with pytest.raises(UserError, match="already holds a packing"):
        pack(source, tmp_path / "out", size=4)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["notes.txt", "shard-000000.tar", "index.parquet", "manifest.json"])
def test_a_users_files_are_left_alone(source, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(UserError, match=f"not empty: it holds {name}"):
        pack(source, tmp_path / "out")
    assert contents(tmp_path / "out") == {name: b"mine"}


def test_a_file_is_no_destination(source):
    with pytest.raises(UserError, match="Not a directory"):
        pack(source, source / "a.png")


def test_two_packs_cannot_share_a_folder(source, tmp_path):
    with claim(tmp_path / "out"):
        (tmp_path / "out/shard-000000.tar").write_text("under way")
        with pytest.raises(UserError, match="Another pack is writing"):
            pack(source, tmp_path / "out")
        assert (tmp_path / "out/shard-000000.tar").read_text() == "under way"


def test_a_killed_pack_does_not_open_and_can_be_repeated(source, tmp_path):
    out = tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED_PACK, out]).returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="unfinished"):
        ShardSet(out)
    assert contents(pack(source, out).path) == contents(pack(source, tmp_path / "clean").path)


def test_a_full_disk_is_one_message_and_the_pack_can_be_finished(source, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(RunError, match="No space left"):
        pack(source, tmp_path / "out")
    with pytest.raises(UserError, match="unfinished"):
        ShardSet(tmp_path / "out")
    monkeypatch.undo()
    assert contents(pack(source, tmp_path / "out").path) == contents(pack(source, tmp_path / "clean").path)
