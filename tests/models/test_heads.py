import pytest
import torch

from dualtrain.models.heads import TaskHead


@pytest.mark.parametrize("pool", ["mean", "max", "attention"])
def test_pooling_equals_a_loop_over_the_views_that_are_present(pool):
    torch.manual_seed(0)
    head, features, counts = TaskHead(5, 2, pool), torch.randn(3, 4, 5), [1, 4, 2]
    expected = []
    for views, count in zip(features, counts, strict=True):
        views = views[:count]
        if pool == "attention":
            expected.append(head.attention(views)[:, 0].softmax(0) @ views)
        else:
            expected.append(views.mean(0) if pool == "mean" else views.amax(0))
    present = torch.arange(4) < torch.tensor(counts)[:, None]
    torch.testing.assert_close(head(features.flatten(0, 1), present), head.classifier(torch.stack(expected)))
