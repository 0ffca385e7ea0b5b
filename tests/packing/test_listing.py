"""Each way to hold one small data set packs to what its folder does."""

import io
import json
import pickle
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dualtrain
from dualtrain.data.shards import ShardSet
from dualtrain.packing.listing import list_samples
from tests.support.scans import save_table
from tests.support.tiny import tiny_pixels

ROWS = [(split, label, number) for split in ("train", "val") for label in "ab" for number in range(2)]


def png(index):
    Image.fromarray(tiny_pixels(index)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def packed(source, out, **options):
    shards = ShardSet(dualtrain.pack(source, out, **options).path)
    columns = [shards.column(name).to_pylist() for name in ("split", "label")]
    return list(zip(*columns, map(shards.read, range(len(shards))), strict=True))


EXPECTED = [(split, label, png(index)) for index, (split, label, _) in enumerate(ROWS)]
FOLDERS = {f"{split}/{label}/{number}.png": png(index) for index, (split, label, number) in enumerate(ROWS)}


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_of_class_folders_whatever_its_name(tmp_path, form, capsys):
    write(tmp_path / "in/pets-v2", FOLDERS | {"README.md": "", "__MACOSX/._1.png": "x", "a.xml": "", "b.xml": ""})
    archive = shutil.move(shutil.make_archive(tmp_path / "a", form, tmp_path / "in"), tmp_path / "download")
    assert packed(archive, tmp_path / "out") == EXPECTED
    assert "Skipped 3 file(s)" in (said := capsys.readouterr().err) and "2 .xml, 1 .md" in said
    samples = list_samples(archive, None, None)
    assert pickle.loads(pickle.dumps(samples)).path(0).read_bytes() == png(0)
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(dualtrain.UserError, match="Copy it again|Unpack it"):  # noqa: RUF043
        dualtrain.pack(archive, tmp_path / "cut")


def test_a_compressed_webdataset(tmp_path):
    for index, (split, label, data) in enumerate(EXPECTED):
        write(
            tmp_path / "in",
            {f"{index}.png": data, f"{index}.cls": label, f"{index}.json": json.dumps({"split": split})},
        )
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        tar.add(tmp_path / "in", ".")
    assert packed(tmp_path / "a.tgz", tmp_path / "out") == EXPECTED


@pytest.mark.parametrize("given", ["", "val/metadata.jsonl"])
def test_metadata_files_beside_the_images(tmp_path, given):
    for split in ("train", "val"):
        own = [(index, label) for index, (side, label, _) in enumerate(EXPECTED) if side == split]
        rows = [
            {"file_name": f"{index}.png", "label": label} | ({"split": split} if given else {}) for index, label in own
        ]
        lines = "\ufeff" + "\r\n".join(map(json.dumps, rows)) + "\r\n\r\n"
        write(tmp_path / "in" / split, {f"{index}.png": png(index) for index, _ in own} | {"metadata.jsonl": lines})
    assert packed(tmp_path / "in" / given, tmp_path / "out") == EXPECTED[4 if given else 0 :]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"file_name": "1.png"', "row 2, is not JSON"),
        ("[1]", "row 2, is not an object"),
        ('{"file_name": "9.png"}', "row 2, names '9.png'"),
    ],
)
def test_a_faulty_line_is_named(tmp_path, line, message):
    write(tmp_path / "in", {"0.png": png(0), "1.png": png(1), "metadata.jsonl": f'{{"file_name": "0.png"}}\n{line}\n'})
    with pytest.raises(dualtrain.UserError, match=message):
        dualtrain.pack(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("bare", [False, True], ids=["bytes and path", "bytes"])
def test_parquet_files_that_hold_their_images(tmp_path, bare):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["a", "b"]}}}}
    (tmp_path / "in/data").mkdir(parents=True)
    for name, rows in (("train", EXPECTED[:4]), ("validation", EXPECTED[4:])):
        images = [data if bare else {"bytes": data, "path": None} for *_, data in rows]
        table = pa.table({"img": images, "label": [0, 0, 1, 1]}, metadata={"huggingface": json.dumps(features)})
        pq.write_table(table, tmp_path / f"in/data/{name}-00000-of-00001.parquet", row_group_size=3)
    names = {"train": "training", "val": "validation"}
    assert packed(tmp_path / "in", tmp_path / "out") == [(names[split], *rest) for split, *rest in EXPECTED]


@pytest.mark.parametrize("options", [{}, {"images": "."}, {"image_column": "part_*/images/{image}"}])
def test_images_spread_over_folders(tmp_path, monkeypatch, options):
    monkeypatch.chdir(write(tmp_path, {f"part_{index % 3}/images/p{index}.png": png(index) for index in range(8)}))
    splits, labels, _ = zip(*EXPECTED, strict=True)
    table = save_table(tmp_path / "t.csv", image=[f"p{index}" for index in range(8)], split=splits, label=labels)
    assert packed(table, tmp_path / "out", **options) == EXPECTED


def test_a_mask_never_stands_in_for_a_missing_image(tmp_path):
    write(tmp_path, {f"{folder}/{index}.png": png(index) for folder in ("images", "masks") for index in range(20)})
    (tmp_path / "images/7.png").unlink()
    with pytest.raises(dualtrain.UserError, match="no file for 7"):
        dualtrain.pack(save_table(tmp_path / "t.csv", image=list(range(20))), tmp_path / "out")


def test_a_table_beside_flat_images_is_mentioned_and_an_image_is_known_without_its_extension(tmp_path, capsys):
    write(tmp_path / "in", {"1.png": png(0), "2": png(1), "labels.csv": "image\n1.png\n", "LICENSE": "free"})
    assert dualtrain.pack(tmp_path / "in", tmp_path / "out").samples == 2
    said = capsys.readouterr().err
    assert "labels.csv as SOURCE" in said and "1 without an extension" in said


@pytest.mark.parametrize("stranger", ["metadata.csv", "hashes.parquet"])
def test_a_table_beside_class_folders_does_not_take_them_over(tmp_path, stranger):
    folder = write(tmp_path / "in", FOLDERS)
    if stranger == "metadata.csv":
        save_table(folder / stranger, file_name=["0.png", "gone.png"])
    else:
        pq.write_table(pa.table({"md5": [b"\xff" * 16] * 20}), folder / stranger)
    assert packed(folder, tmp_path / "out") == EXPECTED


def test_a_zips_utf_8_names_need_no_flag(tmp_path):
    archive = shutil.make_archive(
        tmp_path / "a", "zip", write(tmp_path / "in", {"QQrable/0.png": png(0), "b/0.png": png(1)})
    )
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"QQrable", "\u00e9rable".encode()))
    assert list_samples(tmp_path / archive, None, None).columns["label"] == ["b", "\u00e9rable"]


def test_lists_of_hugging_faces_classes_keep_their_names(tmp_path):
    feature = {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": ["elm", "oak"]}}
    table = pa.table({"image": [png(0), png(1)], "tags": [[0, 1], [1]]})
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": {"tags": feature}}})}),
        tmp_path / "a.parquet",
    )
    assert list_samples(tmp_path / "a.parquet", None, None).columns["tags"] == ['["elm", "oak"]', '["oak"]']
