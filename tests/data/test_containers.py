import gzip
import io
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image

import dualtrain
from dualtrain.data.containers import indexes
from dualtrain.data.dataset import Dataset
from dualtrain.recipe.schema import Data
from tests.support.results import largest_difference, read_table, read_weights
from tests.support.tiny import CLASSES, tiny_pixels

TFRECORD = Path(__file__).parents[1] / "fixtures/tensorflow/colours.tfrec"


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def tars(tmp_path):
    """The tiny data set, from the webdataset library alone."""
    (tmp_path / "tars").mkdir()
    with webdataset.ShardWriter(str(tmp_path / "tars/shard-%06d.tar"), maxcount=30, verbose=0) as writer:
        for index in range(80):
            extra = {"split": "train" if index < 64 else "val", "size": [index, 1]}
            writer.write({"__key__": f"a/{index:04d}", "png": tiny_pixels(index), "cls": index % 3, "json": extra})
    return tmp_path / "tars"


def opened(path, **features):
    return Dataset(Data(path=[{"path": str(path), **features}]))


def write_tar(path, *samples):
    with webdataset.TarWriter(str(path), encoder=False) as writer:
        for index, sample in enumerate(samples):
            writer.write({"__key__": str(index), **sample})
    return path


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_tars_of_the_webdataset_library_train_as_packed_shards_do(tars, recipe, tmp_path):
    assert sorted(CLASSES) == list(CLASSES)
    before = sorted(os.listdir(tars))
    foreign = dualtrain.train(recipe, {"data.path": f"{tars}/shard-{{000000..000002}}.tar"})
    packed = dualtrain.train(recipe, {"run.dir": tmp_path / "packed"})
    assert largest_difference(read_weights(foreign.dir), read_weights(packed.dir)) == 0
    assert sorted(os.listdir(tars)) == before
    assert read_table(dualtrain.predict(foreign.dir, tars, tmp_path / "all.csv").path)[5]["id"] == "a/0005"


def test_a_folder_a_star_and_braces_name_the_same_data_which_is_indexed_once(tars, monkeypatch):
    first = opened(tars)
    monkeypatch.setattr(indexes, "open_stream", None)
    for again in (opened(tars / "*.tar"), opened(tars / "shard-00000{0,1,2}.tar"), pickle.loads(pickle.dumps(first))):
        assert (again.fingerprint, again.read(79)) == (first.fingerprint, first.read(79))
    assert first.column("size")[3].as_py() == "[3, 1]"


def test_a_changed_tar_and_a_damaged_index_are_indexed_again(tars, tmp_path):
    whole = opened(tars).fingerprint
    for index in (tmp_path / "home").rglob("*.parquet"):
        os.truncate(index, 50)
    assert opened(tars).fingerprint == whole
    shutil.copy(tars / "shard-000002.tar", tars / "shard-000000.tar")
    assert len(opened(tars)) == 70


def test_a_tfrecord_file_that_tensorflow_wrote_trains(recipe, tmp_path):
    source = {"path": str(TFRECORD), "image_feature": "image", "id_feature": "image_name"}
    overrides = {"data.path": [source], "data.label": "target", "data.validation": {"folds": 5}, "train.epochs": 25}
    run = dualtrain.train(recipe, overrides | {"train.batch_size": 24, "train.norm_batch": 12})
    assert run.metrics["accuracy"] == 1
    rows = read_table(dualtrain.predict(run.dir, TFRECORD, tmp_path / "all.csv").path)
    assert [(row["id"], row["prediction"]) for row in rows] == [(f"{i:03d}", str(i % 3)) for i in range(30)]


def test_features_become_columns_and_need_no_naming_where_they_are_plain():
    dataset = opened(TFRECORD)
    assert {name: dataset.column(name)[7].as_py() for name in dataset.columns} == {
        "image_name": "007",
        "target": "1",
        "age": "0.7",
        "box": f"-1 7 {2**40}",
    }
    assert (dataset.ids[7].as_py(), dataset.shapes.sizes[7].tolist()) == ("007", [16, 17])


@pytest.mark.parametrize(
    ("change", "features", "message"),
    [
        (lambda data: data[:-3], {}, "truncated or damaged"),
        (lambda data: data[:900] + b"?" + data[901:], {}, "truncated or damaged"),
        (lambda data: data + b"12345", {}, "truncated or damaged"),
        (lambda data: b"", {}, "is empty"),
        (gzip.compress, {}, "is compressed"),
        (bytes, {"image_feature": "imag"}, "no imag in record 1.*Did you mean image"),
        (bytes, {"id_feature": "blob"}, "no blob in record 1 that could be its id_feature"),
    ],
)
def test_a_tfrecord_that_cannot_be_used_is_refused_by_name(tmp_path, change, features, message):
    (tmp_path / "a.tfrec").write_bytes(change(TFRECORD.read_bytes()))
    with pytest.raises(dualtrain.UserError, match=rf"a\.tfrec .*{message}"):
        opened(tmp_path / "a.tfrec", **features)


def test_a_tar_cut_anywhere_or_missing_is_refused_by_name(tars):
    path = tars / "shard-000001.tar"
    with tarfile.open(path) as tar:
        members = tar.getmembers()
    for length in (members[30].offset, members[20].offset_data + 1, members[9].offset + 100, 10):
        os.truncate(path, length)
        with pytest.raises(dualtrain.UserError, match=r"shard-000001\.tar is truncated"):
            opened(tars)
    with pytest.raises(dualtrain.UserError, match=r"shard-000003\.tar does not exist"):
        opened(tars / "shard-{000002..000003}.tar")


def test_other_image_forms_are_converted_and_a_broken_one_is_unreadable(tmp_path):
    colour, exif = Image.new("RGB", (20, 10), (200, 30, 30)), Image.Exif()
    exif[0x0112] = 6
    forms = [
        {"jpg": encoded(colour, "JPEG", exif=exif)},
        {"webp": encoded(colour, "WEBP")},
        {"png": encoded(colour.convert("RGBA"), "PNG")},
        {"jpg": encoded(colour.convert("CMYK"), "JPEG")},
    ]
    path = write_tar(tmp_path / "a.tar", *forms, {"jpg": b"<html>"})
    dataset = opened(path)
    assert dataset.shapes.sizes[:4].tolist() == [[20, 10], [10, 20], [10, 20], [10, 20]]
    for index in range(4):
        pixels = np.asarray(Image.open(io.BytesIO(dataset.read(index)))).astype(int)
        assert pixels.shape == (*dataset.shapes.sizes[index], 3) and np.abs(pixels - (200, 30, 30)).max() < 8
    assert list(dualtrain.inspect(path).unreadable) == ["4"]


def test_nothing_in_a_tar_is_unpickled_and_two_images_need_a_name(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    image, mask = (encoded(Image.new("L", (side, side)), "PNG") for side in (4, 6))
    path = write_tar(tmp_path / "a.tar", {"png": image, "mask.png": mask, "pyd": pickle.dumps(Trap()), "cls": b"1"})
    with pytest.raises(dualtrain.UserError, match=r"2 images in sample 0.*image_feature"):
        opened(path)
    assert opened(path, image_feature="png").read(0) == image
    assert not (tmp_path / "sprung").exists()
