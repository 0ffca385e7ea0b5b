import json

import numpy as np
import pytest

from tests.support.layouts import run

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def seen():
    return json.loads(run("xla", "all", entry="tests.support.replays", replicas=1).stdout.splitlines()[-1])


def test_a_function_is_traced_ever_more_seldom_and_moves_its_state(seen):
    results, total, traces = seen["counted"]
    assert results == np.cumsum(2 * (np.arange(300) + 1)).tolist() and total == [300 * 299, 0, 600]
    assert traces == 9, "in calls 1, 2, 4, ... 256"


@pytest.mark.parametrize(("how", "later"), [("number", 10), ("branch", 7.39)])
def test_a_python_value_that_changes_is_noticed_and_then_followed(seen, how, later):
    results, said = seen[how]
    assert results == [6] * 3 + [later] * 6
    assert said.count("reads a Python value that has changed. Up to 1 calls before") == 1


def test_a_tensor_that_the_code_keeps_is_never_lost(seen):
    assert seen["tensor"][0] == list(range(2, 20, 2)) and "keeps tensors of its own" in seen["tensor"][1]
    assert seen["cache"] == [[6] * 9, ""]


def test_without_a_private_call_it_goes_on_lazily_and_says_so(seen):
    assert seen["missing"][0] == [2, 3] and "every step is traced anew" in seen["missing"][1]


def test_the_warning_names_an_operator_that_falls_back_to_the_cpu(seen):
    results, said = seen["fallback"]
    assert results == [0, 9, 18, 27] and "aten::_upsample_bicubic2d_aa" in said and "Python value" not in said


def test_a_vits_positions_are_resized_on_the_device_as_timm_does_on_the_cpu(seen):
    error, fallbacks = seen["positions"]
    assert error < 1e-4 and fallbacks == []
