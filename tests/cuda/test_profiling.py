import json

import pytest
import torch

from dualtrain.training.profiling import profiled

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("graphed", [False, True])
def test_triton_kernels_are_counted_once_also_in_a_replayed_graph(tmp_path, graphed):
    compiled, x = torch.compile(lambda x: x.sin().cos()), torch.ones(2**22, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compiled(x)
    with profiled(tmp_path, print) as after_step:
        for _ in range(5):
            for _ in range(4):
                graph.replay() if graphed else compiled(x)
            torch.cuda.synchronize()
            after_step()
    times = json.loads((tmp_path / "profile.json").read_text())
    (kernel,) = times["kernels"]
    assert kernel["name"].startswith("triton_") and kernel["launches_per_step"] == 4
    assert times["seconds_per_step"]["compiled kernels"] == pytest.approx(kernel["seconds_per_step"])
    assert 0 < times["idle_share"] < 1
