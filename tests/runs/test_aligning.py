from dataclasses import replace

import numpy as np
import pytest

import dualtrain
from dualtrain.evaluation.cases import Cases
from dualtrain.runs.aligning import aligned
from dualtrain.runs.validated import Scored
from dualtrain.tasks.classification.yes_or_no import Binary

ROWS = np.arange(4)


@pytest.fixture
def one(recipe):
    blank = np.full(4, "", object)
    cases = Cases(np.array(list("abcd")), ROWS, (ROWS % 2.0)[:, None], blank, blank, 0 * ROWS)
    return Scored("one", recipe, Binary(["0", "1"]), cases, ROWS[:, None] / 4, np.ones(4, bool))


def test_rows_are_matched_by_id_and_one_that_any_run_could_not_read_is_left_out(one, capsys):
    other = replace(one, name="other", readable=ROWS != 1, scores=np.where(ROWS == 1, np.nan, ROWS / 8)[:, None])
    first, second = aligned([one, other.take(ROWS[::-1])])
    assert list(first.cases.ids) == list(second.cases.ids) == list("acd")
    assert (first.scores == 2 * second.scores).all()
    assert "1 unreadable sample(s), such as b" in capsys.readouterr().err


def test_runs_that_cannot_be_compared_are_refused(one):
    others = {
        "other has scores that are not finite": {"scores": one.scores * np.nan},
        "other tasks or classes": {"task": Binary(["no", "yes"])},
        "different labels for 2 sample.s., such as b": {"cases": replace(one.cases, truth=0 * one.cases.truth)},
    }
    for message, changes in others.items():
        with pytest.raises(dualtrain.UserError, match=message):
            aligned([one, replace(one, name="other", **changes)])


def test_another_pooling_is_told(one, capsys):
    aligned([one, replace(one, name="other", recipe=dualtrain.load_recipe(one.recipe, {"task.pool_by": "patient"}))])
    assert "All are pooled as the first is" in capsys.readouterr().err
