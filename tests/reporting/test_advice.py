import pytest

from dualtrain.backends.targets import cuda_traits
from dualtrain.reporting.advice import remedy_for_overflow


@pytest.mark.parametrize(
    ("requested", "capability", "start"),
    [
        ("auto", 7, "add hardware.precision=fp32, or start"),
        ("auto", 8, "add hardware.precision=fp32, or start"),
        ("fp16", 8, "add hardware.precision=fp32 (or bf16, on a GPU from compute capability 8), or start"),
        ("fp32", 7, "start a new run"),
    ],
)
def test_overflow_is_answered_with_a_wider_precision_that_the_card_has(requested, capability, start):
    assert remedy_for_overflow(cuda_traits(requested, capability).precision, requested).startswith(start)
