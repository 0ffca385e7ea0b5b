"""The parts of regression that need torch: its losses, and the last layer of an export."""

from torch import Tensor

from dualtrain.tasks.exporting import MeanScores
from dualtrain.tasks.vector_loss import VectorLoss


class RegressionLoss(VectorLoss):
    names = ("auto", "mse", "l1", "huber")

    def for_each_output(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.plugin is not None:
            return self.by_plugin(logits, labels)
        if self.name in ("auto", "mse"):
            return (logits - labels).square()
        distance = (logits - labels).abs()
        if self.name == "l1":
            return distance
        near = distance.clamp(max=1)
        return near * (distance - near / 2)


class MeanInUnits(MeanScores):
    def __init__(self, means: list[float], spreads: list[float]) -> None:
        super().__init__()
        self._means, self._spreads = means, spreads

    def forward(self, activations: list[Tensor]) -> Tensor:
        values = super().forward(activations)
        if any(abs(mean) > 100 * spread for mean, spread in zip(self._means, self._spreads, strict=True)):
            values = values.double()
        return values * values.new_tensor(self._spreads) + values.new_tensor(self._means)
