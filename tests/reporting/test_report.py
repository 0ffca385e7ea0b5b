import html
import re
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

import dualtrain
from dualtrain.reporting.advice import advice
from tests.support.results import read_log
from tests.support.tables import table_row, write_table
from tests.support.tiny import tiny_recipe


def test_the_report_is_one_offline_file_that_shows_text_as_typed_and_compares_runs(table_shards, tmp_path):
    names = ["<b>x</b>", "{{ 7 * 7 }}", "$a^$ & c"]
    rows = [{"image": table_row(index)["image"], "own": names[index // 5 % 3]} for index in range(96)]
    settings = {"data.table": write_table(tmp_path / "own.csv", rows), "data.label": "own", "run.report": True}
    recipe = tiny_recipe(table_shards, tmp_path / "<i>run", settings)
    page = (dualtrain.train(recipe).dir / "report.html").read_text(encoding="utf-8")
    assert all(f"<th>{html.escape(name)}</th>" in page for name in names) and "<b>" not in page and "<i>" not in page
    assert set(re.findall(r'src="([^,]*),', page)) == {"data:image/svg+xml;base64", "data:image/jpeg;base64"}
    assert "<script" not in page and "href" not in page and "waiting for data" in page
    other = dualtrain.train(recipe, {"run.dir": tmp_path / "other", "train.lr": 0.25, "run.stop_at_step": 2})
    both = dualtrain.report([recipe.run.dir, other.dir], tmp_path / "both.html").read_text(encoding="utf-8")
    assert (
        "<td>train.lr</td><td>0.1</td><td>0.25</td>" in both and "train.epochs</td>" not in both and "stopped" in both
    )
    with pytest.raises(dualtrain.UserError, match="choose another name"):
        dualtrain.report(other.dir, tmp_path / "own.csv")


def test_advice_follows_from_the_measurements():
    assert advice({"seconds": {"training": 95, "waiting for data": 5, "validation": 10}}, {}, []) == []
    (sentence,) = advice({"seconds": {"training": 60, "waiting for data": 40}}, {}, [])
    assert "waited for data 40%" in sentence and "pack smaller" in sentence
    rows = [{"kind": "validation", "loss": loss} for loss in (1, 0.5, 0.75)]
    assert "50% above its lowest" in advice({"status": "finished"}, {}, rows)[0]


def test_tensorboard_holds_each_row_once_after_a_resume(recipe):
    dualtrain.train(recipe, {"run.stop_at_step": 3})
    run = dualtrain.train(recipe).dir
    (path,) = (run / "tensorboard").iterdir()
    data, losses = path.read_bytes(), []
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "train/loss"]
    assert losses == [(row["step"], pytest.approx(row["loss"])) for row in read_log(run)]
