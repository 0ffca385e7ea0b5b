import json

import pytest
import torch

from benchmarks.traffic.kernels import Counter
from benchmarks.traffic.passes import phase_model_of, plain_kernels
from dualtrain.backends.targets import named_target
from tests.support.layouts import run

T4 = named_target("t4", "auto")


def test_a_convolutions_bytes_and_arithmetic_are_those_counted_by_hand():
    x, layer = torch.ones(2, 4, 8, 8, requires_grad=True), torch.nn.Conv2d(4, 6, 3, padding=1, bias=False)
    upstream = torch.ones(2, 6, 8, 8)
    with Counter() as counter:
        torch.autograd.grad(layer(x), [x, layer.weight], upstream)
    expected = (4 * (512 + 768 + 216), 2 * 768 * 36)
    assert [(kernel.moved_bytes, kernel.matrix_flops) for kernel in counter.kernels] == [expected] * 3


def test_input_handling_grows_with_the_pixels():
    def cost(side):
        kernels = [
            kernel for kernel in plain_kernels(phase_model_of("test_resnet", side, 2), T4) if kernel.part == "input"
        ]
        assert not any(kernel.is_product for kernel in kernels)
        return sum(kernel.moved_bytes for kernel in kernels)

    assert cost(4096) / cost(1024) == pytest.approx(16, rel=0.01)


@pytest.mark.slow
def test_the_tuned_pass_moves_less_builds_for_a_t4_and_stays_within_its_plan(tmp_path):
    arguments = "test_efficientnet", "--chip", "sm_75", "--build", "--json"
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    figures = json.loads(run("python", *arguments, entry="benchmarks.traffic", env=variables, timeout=1200).stdout)
    assert figures["tuned_model_bytes"] < 0.7 * figures["plain_model_bytes"]
    assert figures["tuned_input_bytes"] < 0.15e9
    assert figures["built_kernels"] == figures["triton_kernels"] > 20
    assert 0.7 < figures["tuned_tensor_bytes"] / figures["planned_tensor_bytes"] <= 1
