import csv
import tracemalloc

import numpy as np
import pyarrow as pa

from dualtrain.data.tables.table import read_table
from dualtrain.recipe.task import TaskSection
from dualtrain.runs.predictions import read_predictions, write_predictions, write_table
from dualtrain.tasks.classification.exclusive import Multiclass
from dualtrain.tasks.predictions import Predictions


def test_the_table_has_id_prediction_and_a_score_per_class(tmp_path):
    write_predictions(
        tmp_path / "out.csv", Predictions(["a,b", "007"], ["1", "-1"], ["-1", "1"], np.array([[0.25, 0.75], [1, 1e-9]]))
    )
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["id,prediction,score_-1,score_1", '"a,b",1,0.25,0.75', "007,-1,1,1e-09"]


TEXTS = ["=1+1", "-x7Q", "+A1+1", "-ve", "@SUM(A1)", "'-ve", "''=x", "\uff1d1"]
PLAIN = ["-1", "+2.5e-3", "-1.5 -2", "'quoted'", "a-b"]


def test_text_stays_text_in_a_spreadsheet_and_our_readers_get_it_back(tmp_path):
    names = TEXTS + PLAIN
    write_predictions(path := tmp_path / "out.csv", Predictions(names, names, names, np.eye(len(names))))
    with path.open(newline="", encoding="utf-8") as file:
        assert [row[1] for row in csv.reader(file)][1:] == [f"'{text}" for text in TEXTS] + PLAIN
    ours = read_predictions(path)
    assert ours.ids == ours.predictions == ours.names == read_table(path).columns["prediction"] == names


def test_a_submissions_ids_change_only_if_they_would_call_something(tmp_path):
    write_table(tmp_path / "out.csv", pa.table({"-id": ["-x7Q", "=f(1)"], "y": ["-ve", "a"]}), "predictions", True)
    assert (tmp_path / "out.csv").read_text().splitlines() == ["'-id,y", "-x7Q,'-ve", "'=f(1),a"]


def test_scores_are_read_as_numbers_and_a_blank_row_stays_blank(tmp_path):
    scores = np.random.default_rng(0).random((200, 500), np.float32)
    scores[7] = np.nan
    target = Multiclass(list(map(str, range(500))), indexed=True)
    write_predictions(tmp_path / "out.csv", target.predictions(TaskSection(), list(map(str, range(200))), scores, 0.5))
    tracemalloc.start()
    table = read_predictions(tmp_path / "out.csv", np.float32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(table.scores, scores, equal_nan=True) and peak < 3 * scores.nbytes
    assert table.predictions[6:8] == [str(scores[6].argmax()), None]
