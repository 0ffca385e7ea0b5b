"""A saved `Blend` as plain operators."""

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.evaluation.blending import Blend, rank_curve


class BlendedScores(nn.Module):
    """From each run's scores to the blend's, before its temperature."""

    def __init__(self, blend: Blend) -> None:
        super().__init__()
        self._weights = blend.weights.tolist()
        self.ranks, self.chances = nn.ModuleList(), None
        if blend.quantiles is not None:
            self.ranks.extend(_Curves(list(map(rank_curve, labels))) for labels in blend.quantiles)
            scales = np.tensordot(blend.weights, blend.quantiles, 1)
            self.chances = _Curves([(np.linspace(0, 1, len(scale)), scale) for scale in scales])

    def forward(self, tables: list[Tensor]) -> Tensor:
        terms = [rank(table) for rank, table in zip(self.ranks, tables, strict=False)] or tables
        mean = torch.stack([term * weight for term, weight in zip(terms, self._weights, strict=True)]).sum(0)
        if self.chances is None:
            return mean
        chances = self.chances(mean).float()
        return torch.cat([1 - chances, chances], 1) if chances.shape[1] < tables[0].shape[1] else chances


class _Curves(nn.Module):
    """`np.interp` for each of a table's last columns, as a sum of ramps."""

    def __init__(self, curves: list[tuple[np.ndarray, np.ndarray]]) -> None:
        super().__init__()
        size = max(len(x) for x, _ in curves)
        x, y = (np.stack([np.pad(each[at], (0, size - len(each[at])), "edge") for each in curves]) for at in (0, 1))
        self.starts, self.first = nn.Buffer(torch.tensor(x[:, :-1])), nn.Buffer(torch.tensor(y[:, 0]))
        self.widths = nn.Buffer(torch.tensor(np.where(np.diff(x) > 0, np.diff(x), 1)))
        self.rises = nn.Buffer(torch.tensor(np.diff(y)))

    def forward(self, table: Tensor) -> Tensor:
        values = table[:, -len(self.first) :, None].double()
        return self.first + (((values - self.starts) / self.widths).clamp(0, 1) * self.rises).sum(2)
