"""Masked-image pretraining, which needs no labels: the model fills in squares that were blanked out of its input.

The method is SimMIM's (Xie et al., 2022), with the blanks in the image itself, so that any timm backbone can do it.
See pretraining.yaml for how to train it.
"""

import torch.nn.functional as F
from torch import Tensor, nn

import dualtrain


class Head(nn.Module):
    """Each cell of the last feature map gives the pixels that lie under it."""

    def __init__(self, features: dualtrain.FeatureInfo) -> None:
        super().__init__()
        self.wanted, self.stride = [-1], features.strides[-1]
        self.norm = nn.GroupNorm(1, features.channels[-1])
        self.pixels = nn.Conv2d(features.channels[-1], features.image_channels * self.stride**2, 1)

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        cells = self.pixels(self.norm(feature_maps[0])).unflatten(1, (-1, self.stride, self.stride))
        drawn = cells.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)
        return F.pad(drawn, (0, images.shape[3] - drawn.shape[3], 0, images.shape[2] - drawn.shape[2]))


@dualtrain.register("task", "pretraining")
class MaskedImages(dualtrain.Task):
    class Options(dualtrain.Options):
        square: int = 32  # Its side, in the input's pixels.
        hidden_share: float = 0.6

    def head(self, features: dualtrain.FeatureInfo) -> nn.Module:
        return Head(features)

    def prepare(self, batch: dualtrain.MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        side, (height, width) = self.options.square, batch.images.shape[2:]
        squares = batch.random(1, -(-height // side), 1, -(-width // side), 1) < self.options.hidden_share
        hidden = squares.expand(-1, -1, -1, side, -1, side).flatten(4, 5).flatten(2, 3)[..., :height, :width]
        return batch.images * ~hidden, {"images": batch.images, "hidden": hidden}

    def loss(self, outputs: Tensor, targets: dict[str, Tensor]) -> Tensor:
        errors = (outputs - targets["images"]).abs().mean(1, keepdim=True) * targets["hidden"]
        return errors.sum((1, 2, 3)) / targets["hidden"].sum((1, 2, 3)).clamp(min=1)
