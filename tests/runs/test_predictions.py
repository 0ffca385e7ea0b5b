import tracemalloc

import numpy as np

from dualtrain.data.targets import LabelSpace
from dualtrain.runs.predictions import Predictions, read_predictions, write_predictions


def test_the_table_has_id_prediction_and_a_score_per_class(tmp_path):
    write_predictions(
        tmp_path / "out.csv", Predictions(["a,b", "007"], ["1", "-1"], ["-1", "1"], np.array([[0.25, 0.75], [1, 1e-9]]))
    )
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["id,prediction,score_-1,score_1", '"a,b",1,0.25,0.75', "007,-1,1,1e-09"]


def test_text_that_a_spreadsheet_would_run_is_marked_with_a_warning(tmp_path, capsys):
    write_predictions(
        tmp_path / "out.csv", Predictions(["=1+1", "-x7Q"], ["@SUM(A1)", "b"], ["@SUM(A1)", "b"], np.eye(2))
    )
    assert (tmp_path / "out.csv").read_text().splitlines()[1:] == ["'=1+1,'@SUM(A1),1,0", "-x7Q,b,0,1"]
    assert "2 text(s)" in capsys.readouterr().err


def test_scores_are_read_as_numbers_and_a_blank_row_stays_blank(tmp_path):
    scores = np.random.default_rng(0).random((200, 500), np.float32)
    scores[7] = np.nan
    target = LabelSpace("multiclass", list(map(str, range(500))), indexed=True)
    write_predictions(tmp_path / "out.csv", Predictions.of(target, list(map(str, range(200))), scores))
    tracemalloc.start()
    table = read_predictions(tmp_path / "out.csv", np.float32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(table.scores, scores, equal_nan=True) and peak < 3 * scores.nbytes
    assert table.predictions[6:8] == [str(scores[6].argmax()), None]
