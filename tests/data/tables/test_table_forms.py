import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dualtrain
from dualtrain.data.shards import ShardSet

CLEAN = "patient,image,label\n007,1,0\n007,2,\nNA,1,1\n"
TEMPLATE = "{patient}/{image}.png"


@pytest.fixture
def packed(tmp_path):
    for shade, name in enumerate(["007/1.png", "007/2.png", "NA/1.png"]):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(tmp_path / "images" / name)

    def pack(name, content, template=TEMPLATE):
        if isinstance(content, str):
            (tmp_path / name).write_text(content)
        else:
            pq.write_table(pa.table(content), tmp_path / name)
        return dualtrain.pack(tmp_path / name, tmp_path / f"{name}-shards", image_column=template)

    return pack


@pytest.mark.parametrize(
    ("name", "content", "template"),
    [
        ("t.tsv", CLEAN.replace(",", "\t"), TEMPLATE),
        ("t.csv", "\ufeffMy scans\n\n" + CLEAN.replace(",", ";").replace("\n", "\r\n;;\r\n"), TEMPLATE),
        ("t.csv", CLEAN, "{Patient}/{IMAGE}.png"),
        ("t.parquet", {"patient": ["007", "007", "NA"], "image": [1, 2, 1], "label": [0.0, None, 1.0]}, TEMPLATE),
    ],
)
def test_each_form_gives_the_clean_tables_shards(packed, name, content, template):
    clean, other = packed("clean.csv", CLEAN), packed(name, content, template)
    assert ShardSet(clean.path).ids.to_pylist() == ["007/1.png", "007/2.png", "NA/1.png"]
    assert (other.path / "shard-000000.tar").read_bytes() == (clean.path / "shard-000000.tar").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "template", "message"),
    [
        ("t.csv", CLEAN + "007,2,1\n007,3,1\n", TEMPLATE, r"(?s)row 6: no file for 007/3\.png.*rows 3, 5: duplicates"),
        ("t.csv", CLEAN, "{patient}/{imag}.png", "Did you mean image"),
        ("t.csv", CLEAN, "{patient.__class__}", r"no column patient\.__class__"),
        ("t.csv", CLEAN, "{patient/{image}", "a brace that holds no column"),
        ("t.parquet", CLEAN, TEMPLATE, "not a whole Parquet file"),
        ("t.parquet", {"patient": ["007"], "image": [b"\xff\xd8"]}, TEMPLATE, "Column image .* holds binary"),
    ],
)
def test_a_fault_is_named(packed, name, content, template, message):
    with pytest.raises(dualtrain.UserError, match=message):
        packed(name, content, template)
