import pytest

from dualtrain.data.tables.table import read_table
from dualtrain.errors import UserError

CLEAN = {"image": ["007", "NA", "猫 1.b"], "label": ["a", "", "c"], "size": ["1,5", "2,0", "3,25"]}
COMMAS = 'image,label,size\n007,a,"1,5"\nNA,,"2,0"\n猫 1.b,c,"3,25"\n'
SEMICOLONS = "image;label;size\n007;a;1,5\nNA;;2,0\n猫 1.b;c;3,25\n"


def read(tmp_path, content):
    path = tmp_path / "t.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path)


@pytest.mark.parametrize(
    "text",
    [
        COMMAS,
        "\ufeff" + COMMAS,
        COMMAS.replace("\n", "\r\n"),
        COMMAS.replace("\n", "\r"),
        COMMAS.rstrip(),
        COMMAS.replace("\n", "\n\n,,\n"),
        COMMAS.replace("\n", ",,\n"),
        "My photos\n\n" + COMMAS,
        "My photos,,\nExported today,,\n,,\n" + COMMAS,
        "Photos, all of them\n" + COMMAS,
        ' image , label, size\n007 , a, "1,5" \n NA, , "2,0"\n猫 1.b ,c , "3,25"\n',
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        "Photos, all of them\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "|"),
    ],
)
def test_every_way_of_saving_gives_the_clean_table(tmp_path, text):
    assert read(tmp_path, text).columns == CLEAN


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("image\na,1\nb\nc\n", {"image": ["a,1", "b", "c"]}),
        (",image\n0,a\n1,b\n", {"column_1": ["0", "1"], "image": ["a", "b"]}),
        ("image,label,note\na,x\nb,y,z\n", {"image": ["a", "b"], "label": ["x", "y"], "note": ["", "z"]}),
        ("image,tags\na,x;y;z\nb,x;y;w\n", {"image": ["a", "b"], "tags": ["x;y;z", "x;y;w"]}),
        ("Title,\nimage,label\na,\nb,\nc,\n", {"image": ["a", "b", "c"], "label": ["", "", ""]}),
        ("image,mask\na," + "1 " * 99_999 + "1", {"image": ["a"], "mask": ["1 " * 99_999 + "1"]}),
    ],
    ids=["one column", "pandas index", "short row", "lists in cells", "title and no labels", "long cell"],
)
def test_unusual_shapes(tmp_path, text, columns):
    assert read(tmp_path, text).columns == columns


def test_rows_are_numbered_as_lines_of_the_file(tmp_path):
    table = read(tmp_path, 'Title\nimage,note\n\na,"two\nlines"\nb,x\n')
    assert (table.rows, table.columns["note"]) == ([4, 6], ["two\nlines", "x"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "is empty"),
        ("image,label\n", "no rows"),
        ("image,label\na,x\nb,y,z\nc,x\n", "row 3, has 3 cells"),
        ('image,label\na,x\nb,"y\nc,z\n', "row 3, opens a quote"),
        ("image,label,label\na,x,y\n", "two columns named label"),
        ("a,b;c\n1,2;3\n", "commas or by semicolons"),
        ("image,label\na,é\n".encode("cp1252"), r"not UTF-8 text \(row 2\)"),
        ("image,label\na,x\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_json_lines_below_a_comment_are_not_taken_for_a_csv(tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        '# exported\n{"image": "a.png", "label": "cat"}\n{"image": "b.png", "label": "dog"}\n'
    )
    with pytest.raises(UserError, match="row 1, is not JSON"):
        read_table(tmp_path / "rows.jsonl")
