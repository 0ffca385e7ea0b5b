"""`pack` does not finish without a whole class, or without most of the source."""

import numpy as np
import pytest

import dualtrain
from dualtrain import UserError
from dualtrain.images.bands import array_bytes
from tests.images.test_survey import BANDS, PHOTOS
from tests.support.stored import through
from tests.support.tables import write_table

JPEG, ARRAY = PHOTOS["0.jpg"], array_bytes(np.zeros((4, 4), np.uint8))
CLASSES = {f"{'ab'[number % 2]}/{number}.jpg": JPEG for number in range(8)}


@pytest.mark.parametrize("container", ["folder", "zip"])
@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"rare/x.jpg": JPEG[:200]}, "label 'rare' are unreadable"),
        ({"rare/0.npy": ARRAY}, "whole class rare"),
        ({"rare/x.nii.gz": b"scan"}, "whole class rare"),
        ({"rare/x.sxm": b"\0\1"}, "whole class rare"),
        ({f"rare/{number}.asc": b"1 2" for number in range(3)} | {"rare/about.txt": b""}, "whole class rare"),
        ({"rare/x.dm4": b"micrograph"}, "whole class rare"),
        ({f"a/scan{number}.npy": ARRAY for number in range(8)}, r"Most of .* 8 \.npy"),
        ({name.replace("jpg", "npy"): array_bytes(BANDS) for name in CLASSES}, "either may be the sample"),
        ({name.replace("jpg", "svs"): b"slide" for name in CLASSES}, "--mpp"),
        ({"metadata.csv": b"file_name,label\na/0.jpg,cat\n"}, "7 images .* have no row"),
    ],
)
def test_it_stops(tmp_path, container, more, message):
    with pytest.raises(UserError, match=message):
        through(container, CLASSES | more, tmp_path, max_unreadable=0.4)


@pytest.mark.parametrize(
    "more",
    [
        {"a/x.jpg": JPEG[:200]},
        {name.replace(".jpg", ending): ARRAY for name in CLASSES for ending in (".npy", "_mask.npy", ".json")},
        {name.replace("jpg", "npy"): array_bytes(BANDS[..., 0] // 64) for name in CLASSES},
        {name.replace("jpg", "npy"): array_bytes(BANDS.ravel()) for name in CLASSES},
        {"a/0.npy": array_bytes(BANDS)},
        {"embeddings/all.npy": ARRAY, "notes/readme.txt": b"text"},
        {"scripts/x.wasm": b"\0", "annotations/0.seg": b"\0", ".git/x.pack": b"\0", "a/x.sxm": b"\0", "x.sxm": b"\0"},
        {"about/plan.org": b"text", "mine/plan.docx": b"\0", "mine/LICENSE": b"text"},
        {"metadata.csv": b"file_name,age\na/0.jpg,3\n"},
    ],
)
def test_it_goes_on_without_what_is_no_class(tmp_path, more):
    assert len(through("folder", CLASSES | more, tmp_path, max_unreadable=0.4)) == 8


def test_a_class_of_an_unknown_format_is_noticed_inside_a_split(tmp_path):
    files = {f"all/{split}/{name}": JPEG for name in CLASSES for split in ("train", "val")}
    with pytest.raises(UserError, match="whole class rare"):
        through("zip", files | {"all/train/rare/x.sxm": b"\0"}, tmp_path)


def test_a_test_set_needs_no_metadata(tmp_path):
    files = {"train/0.jpg": JPEG, "test/0.jpg": JPEG, "train/metadata.csv": b"file_name,label\n0.jpg,cat\n"}
    assert through("folder", files, tmp_path).column("label").to_pylist() == ["", "cat"]


def test_a_part_stops_for_a_class_of_a_table_that_no_part_can_read(tmp_path):
    rows = [{"image": f"{at}.jpg", "finding": int(at in (3, 33))} for at in range(40)]
    for row in rows:
        (tmp_path / row["image"]).write_bytes(JPEG[:200] if row["finding"] else JPEG)
    with pytest.raises(UserError, match="finding '1' are unreadable"):
        dualtrain.pack(write_table(tmp_path / "t.csv", rows), tmp_path / "shards", part="1/2", max_unreadable=0.2)
