from functools import partial

import pytest

from dualtrain.backends.xla.launcher import XlaLauncher
from tests.support.families import compare_rungs

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("family", ["efficientnet", "resnet", "convnext", "vit"])
def test_recomputation_changes_no_gradient_and_no_buffer(family, monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "1")
    assert XlaLauncher("fp32").launch(partial(compare_rungs, family, ["block", "nested"])) == 4
