"""What follows the backbone when timm's own classifier is not enough."""

import torch
from torch import Tensor, nn

TASK_HEAD = "task_head"
"""The attribute of the timm model that holds it. The model's own classifier is then removed."""
_ATTENTION_WIDTH = 128


class TaskHead(nn.Module):
    def __init__(self, features: int, classes: int, view_pool: str) -> None:
        super().__init__()
        self._view_pool = view_pool
        if view_pool == "attention":
            # No last bias: a softmax ignores it.
            self.attention = nn.Sequential(
                nn.Linear(features, _ATTENTION_WIDTH), nn.Tanh(), nn.Linear(_ATTENTION_WIDTH, 1, bias=False)
            )
        self.classifier = nn.Linear(features, classes)

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        """`features` is [N * views, F], and `present` bool [N, views] with its first column true."""
        features, present = features.float().view(*present.shape, -1), present[..., None]
        if self._view_pool == "max":
            return self.classifier(torch.where(present, features, features[:, :1]).amax(1))
        weights = present.float()
        if self._view_pool == "attention":
            weights = torch.where(present, self.attention(features).float(), -1e30).softmax(1)
        return self.classifier((features * weights).sum(1) / weights.sum(1))


def task_head(model: nn.Module) -> TaskHead | None:
    return getattr(model, TASK_HEAD, None)
