import pytest
import torch

from dualtrain.models.heads import GeM, TaskHead
from dualtrain.recipe.schema import Model
from tests.support.tiny import encoding_of


@pytest.mark.parametrize("pool", ["mean", "max", "attention", "gated_attention"])
def test_pooling_equals_a_loop_over_the_views_that_are_present(pool):
    torch.manual_seed(0)
    head, features, counts = (
        TaskHead(5, Model(name="x", view_pool=pool), encoding_of(2)),
        torch.randn(3, 4, 5),
        [1, 4, 2],
    )
    expected = []
    for views, count in zip(features, counts, strict=True):
        views = views[:count]
        if pool == "attention":
            expected.append(head.attention(views)[:, 0].softmax(0) @ views)
        elif pool == "gated_attention":
            gated = head.attention.content(views).tanh() * head.attention.gate(views).sigmoid()
            expected.append((gated @ head.attention.logit.weight[0]).softmax(0) @ views)
        else:
            expected.append(views.mean(0) if pool == "mean" else views.amax(0))
    present = torch.arange(4) < torch.tensor(counts)[:, None]
    torch.testing.assert_close(head.features(features.flatten(0, 1), present, None), torch.stack(expected))


def test_gem_is_the_mean_of_cubes_and_finite_at_0_and_1000_in_half_precision():
    gem, cells = GeM(), torch.rand(2, 3, 9, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(gem(cells), cells.pow(3).mean(2).pow(1 / 3))
    for value in (0, 1000):
        extreme = torch.full((2, 3, 9), value, dtype=torch.float16, requires_grad=True)
        pooled = gem(extreme)
        pooled.sum().backward()
        assert pooled.dtype == torch.float32 and (pooled - value).abs().max() < 1e-2
        assert extreme.grad.isfinite().all() and gem.power.grad.isfinite().all()
