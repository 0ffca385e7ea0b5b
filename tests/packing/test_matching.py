import pytest

from dualtrain.data.tables.table import read_table
from dualtrain.errors import UserError
from dualtrain.packing.matching import table_samples


def match(tmp_path, text, files, images=None, column=None):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "train.csv").write_text(text, encoding="utf-8")
    return table_samples(read_table(tmp_path / "train.csv"), images and tmp_path / images, column)


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("a", "a.JPG"),
        ("a.jpg", "a.JPG"),
        ("1.2.840", "1.2.840.png"),
        ("a.jpg", "a.jpg.png"),
        ("x/y z", "x/y z.tiff"),
        ("x\\y.png", "x/y.png"),
        ("caf\u00e9", "cafe\u0301.jpg"),
    ],
)
def test_a_cell_finds_its_file_and_stays_the_id(tmp_path, cell, file):
    samples = match(tmp_path, f"name,label\n{cell},x\n", [f"images/{file}", "images/a.json"])
    assert (samples.ids, samples.path(0)) == ([cell], tmp_path / "images" / file)


def test_a_cell_may_be_an_absolute_path(tmp_path):
    assert match(tmp_path, f"path\n{tmp_path}/x/a.jpg\n", ["x/a.jpg"]).path(0) == tmp_path / "x/a.jpg"


@pytest.mark.parametrize("folder", [".", "images", "train", "train_images", "photos", "jpeg/train"])
def test_the_image_folder_is_found(tmp_path, folder):
    assert match(tmp_path, "k,label\na,x\n", [f"{folder}/a.jpg", "test/b.jpg"]).folder == tmp_path / folder


def test_images_win_over_masks(tmp_path):
    samples = match(tmp_path, "mask,image\nmasks/a.png,a\n", ["images/a.jpg", "masks/a.png"])
    assert samples.path(0) == tmp_path / "images/a.jpg"


def test_labels_that_happen_to_name_files_are_not_the_image_column(tmp_path):
    text = "target,key\n" + "".join(f"{i % 2},{i}\n" for i in range(8))
    assert match(tmp_path, text, [f"{i}.jpg" for i in range(8)]).image_column == "key"


def test_options_settle_what_is_ambiguous(tmp_path):
    files = ["x/a.jpg", "x/b.jpg", "y/a.jpg", "y/b.jpg"]
    with pytest.raises(UserError, match=r"Left and Right .* --image-column"):
        match(tmp_path, "Left,Right\na,b\n", files)
    with pytest.raises(UserError, match=r"/x and in .*/y\. Choose with --images"):
        match(tmp_path, "Left,Right\na,b\n", files, column="right")
    assert match(tmp_path, "Left,Right\na,b\n", files, "y", "right").path(0) == tmp_path / "y/b.jpg"


def test_every_faulty_row_is_named_in_one_message(tmp_path):
    text = "image,label\na,x\ngone,x\nb,x\n\na.jpg,y\n,z\nb.png,x\n"
    with pytest.raises(UserError) as refusal:
        match(tmp_path, text, ["a.jpg", "b.jpg", "b.png"])
    assert [line.strip() for line in str(refusal.value).splitlines()[1:-1]] == [
        "row 3: no file for gone",
        "row 4: b may be b.jpg or b.png; write the whole name",
        "row 7: the cell is empty",
        "rows 2, 6: duplicates, each names a.jpg",
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("key,label\nq,x\n", {}, r"key \(q\), label \(x\).*--images.*--image-column"),
        ("image,label\na,x\n", {"column": "imgae"}, "Did you mean image"),
        ("image,label\na,x\n", {"images": "absent"}, "--images .*absent is not a folder"),
        ("image,label\nq,x\n", {"images": "."}, "row 2: no file for q"),
        ("a,x\nb,y\n", {}, "has no header"),
        ("image,label\na,x,1\nb,y,2\n", {}, "row 2 names the image a.*a name for every column"),
        ("image,label\na,x\nb,y\nTotal,2\n", {}, "row 4: no file for Total"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, text, options, message):
    with pytest.raises(UserError, match=message):
        match(tmp_path, text, ["a.jpg", "b.jpg"], **options)
