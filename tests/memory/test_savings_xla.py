import pytest

from dualtrain.backends.targets import xla_traits
from tests.support.families import assert_same_pass, family_workload, one_pass

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("freeze", [0, 3])
@pytest.mark.parametrize("family", ["efficientnet", "resnet", "convnext", "vit"])
def test_recomputation_changes_no_gradient_and_no_buffer(family, freeze):
    from dualtrain.backends.xla import XlaBackend

    backend = XlaBackend(xla_traits("fp32"), None, bool)
    workload = family_workload(family, f"train.freeze={freeze}")
    plain = one_pass(workload, backend, None)
    for rung in ("block", "nested"):
        assert_same_pass(one_pass(workload, backend, rung), plain)
