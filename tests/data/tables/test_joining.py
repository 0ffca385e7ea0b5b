import unicodedata

import pyarrow as pa
import pytest

from dualtrain.data.tables.joining import join_table
from dualtrain.data.tables.table import read_table
from tests.support.scans import save_table


@pytest.mark.parametrize(("packed_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_an_accent_matches_however_it_is_stored(tmp_path, packed_form, table_form):
    ids = pa.array([unicodedata.normalize(packed_form, name) for name in ("café.jpg", "naïve.jpg")])
    cells = [unicodedata.normalize(table_form, name) for name in ("naïve.jpg", "café.jpg")]
    table, notes = read_table(save_table(tmp_path / "new.csv", image=cells, label=["b", "a"])), []
    joined, _ = join_table(table, None, ids, {"label": pa.array(["old", "old"])}, notes)
    assert joined["label"].to_pylist() == ["a", "b"]
    assert not notes


def test_columns_that_differ_only_by_case_stay_apart(tmp_path):
    table = read_table(save_table(tmp_path / "new.csv", image=["0.png"], a=["small"], A=["capital"]))
    joined, _ = join_table(table, None, pa.array(["0.png"]), {"a": pa.array(["old"])}, [])
    assert {name: cells.to_pylist() for name, cells in joined.items()} == {"a": ["small"], "A": ["capital"]}
