import pyarrow as pa

from dualtrain.dataframes import Tabular
from dualtrain.notebook_display import fields_html


class Rows(Tabular):
    def to_arrow(self):
        return pa.table({"<id>": ["<script>$1 and $2", *map(str, range(99))], "score": [0.123456] * 100})


def test_a_table_shows_its_first_rows_and_text_stays_text():
    shown = Rows()._repr_html_()
    assert shown.count("<tr>") == 31 and "70 more rows" in shown and "<td>0.1235</td>" in shown
    assert "<script>" not in shown and "<th>&lt;id&gt;</th>" in shown
    assert "&lt;script&gt;<span>$</span>1 and <span>$</span>2" in shown


def test_fields_without_a_value_and_secrets_are_left_out():
    shown = fields_html({"path": "https://me:hunter2@example.org/shards", "unreadable": [], "samples": 1200})
    assert "hunter2" not in shown and "unreadable" not in shown and "<td>1,200</td>" in shown
