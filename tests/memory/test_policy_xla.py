import os
import re
from functools import partial

import pytest
import torch

from tests.support.families import compare_strategies
from tests.support.on_xla import on_xla

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("family", ["efficientnet", "resnet", "convnext", "vit"])
def test_recomputation_changes_no_gradient_and_no_buffer(family):
    # Simplifying the random generators' graphs would take most of the time.
    flags = f"{os.environ['XLA_FLAGS']} --xla_disable_hlo_passes=simplification"
    assert on_xla(partial(compare_strategies, family, ["block", "nested"]), {"XLA_FLAGS": flags}) == 4


def _backward_graph(backend):
    import torch_xla

    x = backend.constant([1, 2, 3]).requires_grad_()
    backend.recompute(lambda x: x.exp().sin(), x).sum().backward()
    return torch_xla._XLAC._get_xla_tensors_hlo([x.grad]), x.grad.cpu()


def test_a_recomputation_takes_its_input_from_behind_a_barrier():
    """Or the compiler would merge it with the first pass, and keep all that it was meant to free."""
    graph, gradient = on_xla(_backward_graph)
    operations = dict(re.findall(r"(%[\w.-]+) = .*? ([\w-]+\(.*)", graph))

    def origin(name):
        """The first operation on the way back that is no mere selection or copy."""
        operation = operations[name]
        passes_on = operation.startswith(("get-tuple-element(", "copy(", "reshape(", "convert("))
        return origin(re.search(r"%[\w.-]+", operation)[0]) if passes_on else operation.partition("(")[0]

    inputs = [re.search(r"%[\w.-]+", each)[0] for each in operations.values() if each.startswith("exponential(")]
    assert [origin(name) for name in inputs] == ["opt-barrier"]
    x = torch.tensor([1.0, 2, 3])
    assert torch.allclose(gradient, x.exp().cos() * x.exp(), rtol=1e-4)
