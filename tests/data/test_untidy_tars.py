import io
import json
import shutil
import tarfile

import pytest
from PIL import Image

import dualtrain
from dualtrain.data.dataset import Dataset
from dualtrain.recipe.schema import Data, Hardware
from dualtrain.resolving.resolver import resolve
from tests.data.test_containers import TFRECORD
from tests.support.tiny import tiny_pixels


def png(index):
    Image.fromarray(tiny_pixels(index)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members):
    """A member's content is bytes, or the name of the one that it links to."""
    path.parent.mkdir(exist_ok=True, parents=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.LNKTYPE, content, b""
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return path


@pytest.fixture
def opened(tmp_path):
    return lambda path, **keys: Dataset(Data(path=str(path), **keys), Hardware(cache_dir=str(tmp_path / "cache")), True)


def pairs(image, label, count=4):
    members = [[(image.format(n), png(n)), (label.format(n), label_file(label, n))] for n in range(count)]
    return [member for sample in members for member in sample]


def label_file(name, number):
    return json.dumps({"label": number % 2} if name.endswith("json") else number % 2).encode()


FORMS = {
    "labels after all images": pairs("{}.png", "{}.json")[::2] + pairs("{}.png", "{}.json")[1::2],
    "in two folders": pairs("./images/{}.png", "./labels/{}.cls"),
    "named sidecars": pairs("p{}.v2.png", "p{}.v2.json"),
    "dots in names": pairs("scan.{}.png", "scan.{}.json"),
    "capitals": pairs("{}.PNG", "{}.CLS"),
    "with strangers": [("README.md", b""), ("meta.json", b"{}"), ("._0.png", b"x"), *pairs("{}.png", "{}.json")],
    "class folders": [(f"pets/{n % 2}/{n}.png", png(n)) for n in range(4)],
    "a stray text": [("0/0.txt", b"note"), *((f"{n % 2}/{n}.png", png(n)) for n in range(4))],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_tidy_tars_samples(tmp_path, opened, form):
    dataset = opened(write_tar(tmp_path / "no-extension", FORMS[form]))
    assert [dataset.read(index) for index in range(len(dataset))] == list(map(png, range(4)))
    assert dataset.column("label").to_pylist() == ["0", "1", "0", "1"]
    assert len(dataset.notes) == (form == "with strangers")


def test_a_link_is_a_sample(tmp_path, opened):
    path = write_tar(tmp_path / "a.tar", [("a/0.png", png(0)), ("b/1.png", png(1)), ("b/2.png", "a/0.png")])
    assert opened(path).read(2) == png(0) and opened(path).column("label").to_pylist() == ["a", "b", "b"]


def test_a_linked_sidecar_is_read(tmp_path, opened):
    path = write_tar(tmp_path / "a.tar", [("0.png", png(0)), ("0.txt", b"x"), ("1.png", png(1)), ("1.txt", "0.txt")])
    assert opened(path).column("txt").to_pylist() == ["x", "x"]


def test_outer_folders_that_may_be_the_classes_are_refused(tmp_path):
    def opened(outer, keys=()):
        for name in outer:
            write_tar(tmp_path / outer[0] / f"{name}.tar", [(f"{name}/{n}/0.png", png(n)) for n in range(2)])
        recipe = {"data": {"path": tmp_path / outer[0], "validation": None}, "model": {"name": "none"}}
        return resolve(dualtrain.load_recipe(recipe | {"hardware": {"cache_dir": tmp_path / "cache"}}, keys)).dataset

    with pytest.raises(dualtrain.UserError, match="may be the folders 'cat', 'dog', or those inside"):
        opened(("cat", "dog"))
    assert len(opened(("cat", "dog"), ["task.classes=[0, 1]"])) == len(opened(("part1", "part2"))) == 4


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([("x.json", b"{}")], "no images in sample x"),
        ([("x.png", png(0)), ("x.json", b"{")], "not UTF-8 text or JSON"),
        ([("x.png", png(0))], "no label file in sample x"),
    ],
)
def test_a_bad_sample_counts_against_max_unreadable(tmp_path, opened, bad, cause):
    path = write_tar(tmp_path / "a.tar", [*bad, *pairs("{}.png", "{}.json")])
    dataset = opened(path)
    assert [dataset.read(index) for index in range(len(dataset))] == list(map(png, range(4)))
    assert cause in dataset.notes[0]
    if "label file" not in cause:
        with pytest.raises(dualtrain.UserError, match=rf"(?s)max_unreadable.*{cause}"):
            opened(path, max_unreadable=0)


@pytest.mark.parametrize(
    "names", [("d-train-0.tar", "d-val-0.tar"), ("train/0.tar", "val/0.tar"), ("train-00", "validation-00")]
)
def test_files_names_give_the_split(tmp_path, opened, names):
    for number, name in enumerate(names):
        write_tar(tmp_path / "d" / name, pairs(f"{number}-{{}}.png", f"{number}-{{}}.cls", 2))
    assert opened(tmp_path / "d").column("split").to_pylist() == ["training"] * 2 + ["validation"] * 2


def test_containers_are_known_by_their_content(tmp_path, opened):
    assert len(opened(shutil.copy(TFRECORD, tmp_path / "train-00000-of-00001"))) == len(opened(TFRECORD))
    zipped = shutil.move(shutil.make_archive(tmp_path / "a", "zip", TFRECORD.parent), tmp_path / "a.tar")
    with pytest.raises(dualtrain.UserError, match=r"is a zip file.*dualtrain pack"):
        opened(zipped)


def test_repeated_ids_are_reported(tmp_path, opened):
    assert "id of another" in opened(write_tar(tmp_path / "a.tar", pairs("a.png", "a.cls"))).notes[0]
