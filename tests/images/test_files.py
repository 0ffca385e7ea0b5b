import pickle

import numpy as np
import pytest
from PIL import Image

from dualtrain.commands.pack import pack
from dualtrain.data.shards import ShardSet
from dualtrain.errors import UserError
from dualtrain.images.settings import Packing
from dualtrain.images.shapes import UnreadableImage
from dualtrain.inference.inputs import RawOptions, raw_files
from dualtrain.inference.raw import RawSamples


def files_in(path, packing):
    return RawSamples(raw_files(path, RawOptions(), packing), packing, None, [])


def read(files, index):
    files.cut(index)
    return files.read(index)


def write_image(path, shape=(30, 50, 3), dtype=np.uint8, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, shape).astype(dtype)).save(path, **options)


def test_ids_are_sorted_paths_without_hidden_files(tmp_path):
    for name in ["b/2.JPG", "a b/é.1.png", "z.webp", ".x.jpg", ".cache/y.jpg", "__MACOSX/b/2.jpg"]:
        write_image(tmp_path / name)
    (tmp_path / "notes.txt").write_text("no image")
    assert files_in(tmp_path, Packing()).ids.to_pylist() == ["a b/é.1.png", "b/2.JPG", "z.webp"]


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    write_image(tmp_path / "elsewhere/1.jpg")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/cats").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert files_in(tmp_path / "set", Packing()).ids.to_pylist() == ["cats/1.jpg"]


@pytest.mark.parametrize("options", [{}, {"size": 20}, {"size": "20x40", "format": "jpeg"}])
def test_predict_sees_what_pack_stores_in_all_8_orientations(tmp_path, options):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        write_image(tmp_path / f"raw/{orientation}.jpg", exif=exif)
    write_image(tmp_path / "raw/deep.tif", (40, 30), np.uint16)
    pack(tmp_path / "raw", tmp_path / "out", **options)
    shards = ShardSet(tmp_path / "out")
    files = pickle.loads(pickle.dumps(files_in(tmp_path / "raw", shards.packing)))

    assert files.ids == shards.ids
    assert np.array_equal(files.shapes.sizes[:, 0], shards.shapes.sizes)
    assert (files.shapes.channels, files.shapes.bits) == (3, 8 if "format" in options else 16)
    assert [read(files, i) for i in range(9)] == [shards.read(i) for i in range(9)]


def test_one_file_is_a_source(tmp_path):
    write_image(tmp_path / "a.png", (30, 50))
    files = files_in(tmp_path / "a.png", Packing())
    assert (files.ids.to_pylist(), files.shapes.sizes[:, 0].tolist()) == (["a.png"], [[30, 50]])
    assert read(files, 0) == (tmp_path / "a.png").read_bytes()


def test_unreadable_files_keep_their_place(tmp_path):
    (tmp_path / "a.jpg").write_text("<html>")
    (tmp_path / "b.jpg").symlink_to(tmp_path / "gone")
    (tmp_path / "c.heic").write_bytes(b"\0\0\0\x18ftypheic")
    write_image(tmp_path / "d.png", (30, 50))
    files = files_in(tmp_path, Packing())
    assert files.shapes.sizes[:, 0].tolist() == [[1, 1], [1, 1], [1, 1], [30, 50]]
    assert files.shapes.channels == 1
    for index, reason in enumerate(["a.jpg: not a JPEG", "b.jpg: No such file", "c.heic: not a JPEG"]):
        with pytest.raises(UnreadableImage, match=reason):
            read(files, index)


def test_a_file_that_changes_size_after_listing_is_unreadable(tmp_path):
    write_image(tmp_path / "a.png")
    files = files_in(tmp_path, Packing())
    write_image(tmp_path / "a.png", (60, 60, 3))
    with pytest.raises(UnreadableImage, match="changed"):
        read(files, 0)


@pytest.mark.parametrize(
    ("name", "message"), [(".", "holds no images"), ("absent", "does not exist"), ("a.xlsx", "Give a CSV")]
)
def test_a_path_without_images_is_refused(tmp_path, name, message):
    (tmp_path / "a.xlsx").write_text("image\n")
    with pytest.raises(UserError, match=message):
        files_in(tmp_path / name, Packing())
