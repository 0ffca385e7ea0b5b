"""The last layer of an exported model, for tasks whose scores are the mean of their models'."""

import torch
from torch import Tensor, nn


class MeanScores(nn.Module):
    output_names = ("scores",)

    def forward(self, activations: list[Tensor]) -> Tensor:
        return mean_of(activations)


def mean_of(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)
