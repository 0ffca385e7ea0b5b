import csv
import hashlib
import json
import os
import subprocess
import sys
import tarfile
import time

import numpy as np
import pytest
import webdataset
from PIL import Image
from typer.testing import CliRunner

from dualtrain.cli.main import app
from dualtrain.commands.pack import pack
from dualtrain.data.shards import ShardSet
from dualtrain.errors import UserError
from dualtrain.images.codecs import pack_image
from dualtrain.packing.writer import ShardSetWriter

IDS = ["007", "NA", "a.b.c", "with space", "sub/dir/x", "猫", 'a,"b"', "x" * 150]
FILES = [f"images/{name}.{'png' if i % 2 else 'jpg'}" for i, name in enumerate(IDS)]


@pytest.fixture
def table(tmp_path):
    random = np.random.default_rng(0)
    for file in FILES:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (30, 40, 3), dtype=np.uint8)).save(tmp_path / file)
    with (tmp_path / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [[f"r{i}", name, "cat" if i else ""] for i, name in enumerate(IDS)]
        csv.writer(file).writerows([["id", "image", "label"], *rows])
    return tmp_path / "labels.csv"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_webdataset_library_reads_every_id_back_unaided(table, tmp_path):
    result = pack(str(table), str(tmp_path / "out"), shard_size=3)
    tars = sorted(result.path.glob("*.tar"))
    samples = list(webdataset.WebDataset(list(map(str, tars)), shardshuffle=False))

    assert [json.loads(sample["json"]) for sample in samples] == [
        {"id": name, "source_id": f"r{i}", "image": name, "label": "cat" if i else ""} for i, name in enumerate(IDS)
    ]
    originals = [(tmp_path / file).read_bytes() for file in FILES]
    assert [sample[file[-3:]] for sample, file in zip(samples, FILES, strict=True)] == originals
    assert (result.samples, result.shards, result.bytes) == (8, 3, sum(tar.stat().st_size for tar in tars))

    shards = ShardSet(result.path)
    assert shards.ids.to_pylist() == IDS
    assert shards.column("id").to_pylist() == [f"r{i}" for i in range(8)]
    assert [shards.read(i) for i in range(8)] == originals


def test_the_manifest_describes_each_tar(table, tmp_path):
    out = pack(table, tmp_path / "out", shard_size=4).path
    assert json.loads((out / "manifest.json").read_text())["shards"] == [
        {
            "name": tar.name,
            "bytes": tar.stat().st_size,
            "samples": 4,
            "images": 4,
            "sha256": hashlib.sha256(tar.read_bytes()).hexdigest(),
        }
        for tar in sorted(out.glob("*.tar"))
    ]


def test_the_same_input_gives_the_same_bytes(table, tmp_path):
    first = pack(table, tmp_path / "first", size=16, workers=1).path
    os.utime(tmp_path / FILES[0], (1, 1))
    second = pack(table, tmp_path / "second", size=16, workers=3).path
    assert sorted(os.listdir(first)) == ["index.parquet", "manifest.json", "shard-000000.tar"]
    for name in os.listdir(first):
        assert (first / name).read_bytes() == (second / name).read_bytes()


def test_shards_end_at_a_size_in_bytes_by_default(table, tmp_path, monkeypatch):
    monkeypatch.setattr("dualtrain.packing.writer.SHARD_BYTES", 10_000)
    result = pack(table, tmp_path / "out")
    assert 1 < result.shards < 8
    assert ShardSet(result.path).read(7) == (tmp_path / FILES[7]).read_bytes()


@pytest.mark.parametrize(
    ("size", "fitted"), [(20, [15, 20]), ("20", [15, 20]), ("12x100", [12, 16]), ((100, 12), [9, 12])]
)
def test_size_is_a_side_or_height_by_width(table, tmp_path, size, fitted):
    assert ShardSet(pack(table, tmp_path / "out", size=size).path).shapes.sizes.tolist() == [fitted] * 8


def test_unreadable_files_are_all_listed_and_the_mended_source_packs(table, tmp_path):
    cut, empty = tmp_path / FILES[2], tmp_path / FILES[5]
    whole = cut.read_bytes()
    cut.write_bytes(whole[:-200])
    empty.write_bytes(b"")
    with pytest.raises(UserError, match=r"(?s)2 of 8.*row 4, .*a\.b\.c\.jpg: damaged.*row 7, .*猫\.png: not a"):
        pack(table, tmp_path / "out")
    with pytest.raises(UserError, match="unfinished"):
        ShardSet(tmp_path / "out")
    cut.write_bytes(whole)
    empty.write_bytes(whole)
    assert pack(table, tmp_path / "out").samples == 8
    assert not (tmp_path / "out/unreadable.jsonl").exists()


def test_workers_stay_a_few_images_ahead_of_a_slow_disk(tmp_path, monkeypatch):
    for i in range(80):
        Image.new("L", (4, 4)).save(tmp_path / f"{i}.png")
    started, ahead, add = [], [], ShardSetWriter.add

    def counted(path, *rest):
        started.append(path)
        return pack_image(path, *rest)

    def slow_add(writer, *sample):
        time.sleep(0.005)
        ahead.append(len(started) - len(ahead))
        return add(writer, *sample)

    monkeypatch.setattr("dualtrain.packing.regions.cutting.pack_image", counted)
    monkeypatch.setattr(ShardSetWriter, "add", slow_add)
    pack(tmp_path, tmp_path / "out", workers=2)
    assert max(ahead) <= 16 + 10  # The images of the projection are kept until their turn.
    assert len(started) == 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "big"}, "--size big"),
        ({"size": 0}, "--size 0"),
        ({"size": (8, -1)}, "--size 8x-1"),
        ({"format": "webp"}, "--format webp"),
        ({"quality": 101}, "--quality 101"),
        ({"shard_size": 0}, "--shard-size 0"),
        ({"bits": 12}, "--bits 12"),
        ({"bits": 16, "format": "jpeg"}, "holds 8 bits"),
        ({"part": "0/2"}, "--part 0/2"),
        ({"part": "3/2"}, "--part 3/2"),
        ({"part": "half"}, "--part half"),
        ({"part": "1/9"}, "more parts than the 8 images"),
        ({"max_unreadable": 5}, "--max-unreadable 5 is not a share"),
        ({"workers": 0}, "workers 0"),
        ({"source": "absent.csv"}, "absent.csv does not exist"),
        ({"source": FILES[0]}, "does not take a .jpg file"),
        ({"source": "images", "image_column": "image"}, "--image-column goes with a table"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(table, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        pack(**{"source": table, "out": "out"} | options)
    assert not (tmp_path / "out").exists()


def test_the_command_takes_a_number_of_workers(tmp_path):
    result = CliRunner().invoke(app, ["pack", str(tmp_path), str(tmp_path / "out"), "--workers", "0"])
    assert "--workers 0 is not a count" in str(result.exception)


@pytest.mark.parametrize(("source", "images"), [("s3://bucket/train.csv", None), ("train.csv", "s3://bucket/images")])
def test_raw_images_in_a_bucket_are_refused_with_the_remedy(tmp_path, source, images):
    with pytest.raises(UserError, match=r"^s3://bucket/\S+ is remote.*mount"):
        pack(source, tmp_path / "out", images=images)


def test_a_shard_has_the_bytes_that_the_webdataset_library_would_write(table, tmp_path):
    shard = pack(table, tmp_path / "out").path / "shard-000000.tar"
    with tarfile.open(shard) as ours, webdataset.TarWriter(str(tmp_path / "x.tar"), encoder=False, mtime=0) as theirs:
        for member in ours:
            key, extension = member.name.split(".", 1)
            theirs.write({"__key__": key, extension: ours.extractfile(member).read()})
    assert shard.read_bytes() == (tmp_path / "x.tar").read_bytes()


def test_packing_does_not_wait_for_torch_to_be_imported(table, tmp_path):
    program = "import sys, dualtrain; dualtrain.pack(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program, table, tmp_path / "out"]).returncode == 0
