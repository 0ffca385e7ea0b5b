import hashlib
import json
import os
import pickle
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from dualtrain.commands.pack import pack
from dualtrain.data.shards import ShardSet, is_shard_set
from dualtrain.errors import UserError
from dualtrain.images.shapes import UnreadableImage


@pytest.fixture
def out(tmp_path):
    """Five images of 10x20 to 14x20 px in three shards."""
    random = np.random.default_rng(0)
    for i in range(5):
        Image.fromarray(random.integers(0, 256, (10 + i, 20), dtype=np.uint8)).save(tmp_path / f"{i}.png")
    (tmp_path / "t.csv").write_text("image,Label,width\n" + "".join(f"{i},00{i},NA\n" for i in range(5)))
    return pack(tmp_path / "t.csv", tmp_path / "out", size=64, shard_size=2).path


def edit_manifest(out, **changes):
    path = out / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replace_index(out, index):
    pq.write_table(index, out / "index.parquet")
    edit_manifest(out, index_sha256=hashlib.sha256((out / "index.parquet").read_bytes()).hexdigest())


def test_it_describes_the_images_and_the_table(out):
    shards = ShardSet(out)
    assert (len(shards), shards.path, shards.packing.size) == (5, out, (64, 64))
    assert shards.shapes.sizes.tolist() == [[10 + i, 20] for i in range(5)]
    assert (shards.shapes.sizes.dtype, shards.shapes.channels, shards.shapes.bits) == (np.int32, 1, 8)
    assert shards.columns == ["image", "Label", "width"]
    assert shards.column("label").to_pylist() == ["000", "001", "002", "003", "004"]
    assert shards.column("width").to_pylist() == ["NA"] * 5
    with pytest.raises(UserError, match=r"no column lable\. Did you mean Label\?"):
        shards.column("lable")


def test_threads_read_the_right_bytes_and_leave_no_file_open(out):
    shards = ShardSet(out)
    with ThreadPoolExecutor(4) as pool:
        read = list(pool.map(shards.read, np.tile(np.arange(5), 40)))
    assert read == [(out.parent / f"{i}.png").read_bytes() for i in range(5)] * 40
    assert not [file for file in psutil.Process().open_files() if str(out) in file.path]


def test_a_pickle_holds_the_path_and_works_from_another_directory(out, monkeypatch):
    monkeypatch.chdir(out.parent)
    pickled = pickle.dumps(ShardSet("out"))
    monkeypatch.chdir(out)
    assert len(pickled) < len(str(out)) + 200
    assert pickle.loads(pickled).read(4) == (out.parent / "4.png").read_bytes()


def test_the_fingerprint_follows_content_not_path_or_shard_count(out):
    table = out.parent / "t.csv"
    seen = {ShardSet(out).fingerprint}
    assert pack(table, out.parent / "one_shard", size=64).fingerprint in seen
    table.write_text(table.read_text().replace("003", "009"))
    seen.add(pack(table, out.parent / "relabelled", size=64).fingerprint)
    Image.new("L", (20, 10)).save(out.parent / "0.png")
    seen.add(pack(table, out.parent / "repainted", size=64).fingerprint)
    assert len(seen) == 3


def test_a_truncated_or_missing_shard_is_refused_by_name(out):
    os.truncate(out / "shard-000001.tar", 2048)
    with pytest.raises(UserError, match=r"shard-000001\.tar is truncated"):
        ShardSet(out)
    (out / "shard-000001.tar").unlink()
    with pytest.raises(UserError, match=r"shard-000001\.tar is missing"):
        ShardSet(out)


def test_a_changed_byte_is_unreadable_and_a_short_read_is_an_os_error(out):
    shards = ShardSet(out)
    with (out / "shard-000000.tar").open("r+b") as tar:
        tar.seek(512)
        tar.write(b"?")
    with pytest.raises(UnreadableImage, match="checksum"):
        shards.read(0)
    os.truncate(out / "shard-000001.tar", 600)
    with pytest.raises(OSError, match=r"shard-000001\.tar"):
        shards.read(2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 99}, "Upgrade dualtrain"),
        ({"version": "one"}, "damaged"),
        ({"format": "other"}, "not a dualtrain manifest"),
        ({"shards": []}, "damaged"),
        ({"packing": {"size": [0, 1], "format": None, "quality": 90}}, "damaged"),
        ({"packing": {}}, "damaged"),
    ],
)
def test_a_manifest_that_is_not_understood_is_refused(out, changes, message):
    edit_manifest(out, **changes)
    with pytest.raises(UserError, match=message):
        ShardSet(out)


@pytest.mark.parametrize("name", ["../outside.tar", "{parent}/outside.tar", "pipe:cat outside.tar"])
def test_a_shard_name_cannot_leave_the_folder_or_be_a_command(out, name):
    (out / "shard-000000.tar").rename(out.parent / "outside.tar")
    shards = json.loads((out / "manifest.json").read_text())["shards"]
    shards[0]["name"] = name.format(parent=out.parent)
    edit_manifest(out, shards=shards)
    with pytest.raises(UserError, match=r"manifest\.json is damaged"):
        ShardSet(out)


@pytest.mark.parametrize("name", ["manifest.json", "index.parquet"])
def test_a_cut_or_missing_manifest_or_index_is_refused_by_name(out, name):
    for damage in (lambda: os.truncate(out / name, 20), (out / name).unlink):
        damage()
        assert is_shard_set(out)
        with pytest.raises(UserError, match=name):
            ShardSet(out)


def test_an_index_that_points_outside_its_shards_is_refused(out):
    index = pq.read_table(out / "index.parquet")
    replace_index(out, index.set_column(1, "offset", pa.array([10**9] * 5)))
    with pytest.raises(UserError, match="does not describe the shards"):
        ShardSet(out)


def test_other_folders_are_not_shard_sets(out):
    (out.parent / "app").mkdir()
    (out.parent / "app/manifest.json").write_text('{"name": "an app"}')
    for path in (out.parent, out.parent / "app", out.parent / "absent", out.parent / "t.csv"):
        assert not is_shard_set(path)
        with pytest.raises(UserError, match="dualtrain pack"):
            ShardSet(path)


def test_a_million_samples_open_quickly_and_without_python_objects(out):
    count = 1_000_000
    index = pq.read_table(out / "index.parquet").take(np.zeros(count, int))
    ids = pa.array(np.arange(count)).cast(pa.string())
    replace_index(out, index.set_column(index.column_names.index("id"), "id", ids))
    first = json.loads((out / "manifest.json").read_text())["shards"][0]
    edit_manifest(out, shards=[first | {"samples": count, "images": count}])

    tracemalloc.start()
    start = time.process_time()
    shards = ShardSet(out)
    cpu_seconds = time.process_time() - start
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(shards) == count
    assert cpu_seconds < 2
    assert held_bytes < 40 * count  # One Python string is larger.


def test_importing_pack_and_the_sources_does_not_import_torch():
    code = "import sys, dualtrain.commands.pack, dualtrain.images.files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
