"""The last layer of an exported model, for tasks whose scores are the mean of their models'."""

import torch
from torch import Tensor, nn


class MeanScores(nn.Module):
    output_names = ("scores",)

    def forward(self, activations: list[Tensor]) -> Tensor:
        return mean_of(activations)


class TemperedScores(MeanScores):
    """Probabilities at a temperature. `sizes` are the groups of classes that add up to 1, if there are any."""

    def __init__(self, temperature: float, sizes: list[int] | None) -> None:
        super().__init__()
        self._temperature, self._sizes = temperature, sizes

    def forward(self, activations: list[Tensor]) -> Tensor:
        scores = super().forward(activations)
        logits = scores.clamp(min=1e-30).log()
        if self._sizes is None:
            return ((logits - (1 - scores).clamp(min=3e-8).log()) / self._temperature).sigmoid()
        return torch.cat([each.softmax(1) for each in (logits / self._temperature).split(self._sizes, 1)], 1)


def mean_of(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)
