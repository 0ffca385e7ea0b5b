"""A single-stage detector without anchors, on any timm backbone. See boxes.yaml for how to train it.

Each cell of one feature map says how likely it is to be the centre of a box of each class, and how far that box's four
sides lie from it. The method is that of TTFNet (Liu et al., 2020), which builds on CenterNet (Zhou et al., 2019).
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dualtrain

Arrays = dict[str, np.ndarray]


class Head(nn.Module):
    """Adds the feature maps up at one stride. Gives [N, classes + 4, rows, columns]."""

    def __init__(self, features: dualtrain.FeatureInfo, classes: int, width: int, stride: int) -> None:
        super().__init__()
        self.wanted = [place for place, own in enumerate(features.strides) if own >= stride][-4:] or [-1]
        self.stride = stride
        self.laterals = nn.ModuleList(nn.Sequential(*block(features.channels[at], width, 1)) for at in self.wanted)
        self.tower = nn.Sequential(*block(width, width, 3), nn.SiLU(), *block(width, width, 3), nn.SiLU())
        self.last = nn.Conv2d(width, classes + 4, 1)
        self.last.bias.data = torch.tensor([-3.0] * classes + [1.0] * 4)  # Few cells are centres.

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        size = [-(-side // self.stride) for side in images.shape[2:]]
        pairs = zip(self.laterals, feature_maps, strict=True)
        return self.last(self.tower(sum(F.interpolate(layer(each), size, mode="bilinear") for layer, each in pairs)))


def block(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.GroupNorm(8, outputs)]


@dualtrain.register("task", "boxes")
class Detection(dualtrain.Task):
    class Options(dualtrain.Options):
        width: int = 64
        stride: int = 8  # Pixels of the input to a cell. 4 suits objects of under 16 px.
        least_confidence: float = 0.05

    targets = {"boxes": dualtrain.Boxes()}

    def head(self, features: dualtrain.FeatureInfo) -> nn.Module:
        return Head(features, len(self.names), self.options.width, self.options.stride)

    def decoded(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits [N, cells, classes], each cell's box [N, cells, 4], and each cell's centre [cells, 2]."""
        rows, columns = (torch.arange(side, device=outputs.device) + 0.5 for side in outputs.shape[2:])
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2).flatten(0, 1) * self.options.stride
        logits, sides = outputs.flatten(2).transpose(1, 2).split([len(self.names), 4], 2)
        before, after = (sides.clamp(max=8).exp() * self.options.stride).chunk(2, 2)
        return logits, torch.cat([centres - before, centres + after], 2), centres

    def loss(self, outputs: Tensor, targets: dict[str, Tensor]) -> Tensor:
        logits, found, centres = self.decoded(outputs)
        corners, classes = targets["boxes"][..., :4], targets["boxes"][..., 4:]
        low, high = corners.chunk(2, 2)
        # A bell round each box's centre, [N, boxes, cells], which is 1 in the nearest cell.
        spread = ((high - low) / 11).clamp(min=self.options.stride / 3)[:, :, None]
        distances = ((centres - (low + high)[:, :, None] / 2) / spread).square().sum(3)
        bells = ((distances.amin(2, keepdim=True) - distances) / 2).exp() * (classes >= 0)
        # Each cell learns the box whose bell is highest there.
        heights, owners = bells.max(1)
        learned = targets["boxes"].gather(1, owners[..., None].expand(-1, -1, 5))
        wanted = heights[..., None] * (learned[..., 4:] == torch.arange(len(self.names), device=outputs.device))
        chances = logits.sigmoid()
        of_centres = (1 - chances) ** 2 * F.logsigmoid(logits)
        of_others = (1 - wanted) ** 4 * chances**2 * F.logsigmoid(-logits)
        focal = -torch.where(wanted > 0.999, of_centres, of_others).sum((1, 2))
        weights = bells * (bells >= heights[:, None]) * (bells > 0.05)
        weights = (weights / weights.sum(2, keepdim=True).clamp(min=1e-6)).sum(1)  # Each box counts alike.
        misfit = (weights * (1 - generalised_iou(found, learned[..., :4]))).sum(1)
        return (focal + 5 * misfit) / (classes >= 0).sum((1, 2)).clamp(min=1)

    def predict(self, outputs: Tensor) -> dict[str, Tensor]:
        """A box for each cell and class. Only the peaks get a confidence, and dualtrain keeps the best of those."""
        heat, boxes = outputs[:, : len(self.names)].sigmoid(), self.decoded(outputs)[1]
        is_peak = (heat == F.max_pool2d(heat, 3, 1, 1)) & (heat >= self.options.least_confidence)
        confidences = (heat * is_peak).flatten(2)[..., None].unbind(1)
        rows = [torch.cat([boxes, torch.full_like(own, number), own], 2) for number, own in enumerate(confidences)]
        return {"boxes": torch.cat(rows, 1)}

    def matches(self, truth: Arrays, predicted: Arrays) -> Arrays:
        """Whether each predicted box, from the most confident down, finds a true one that no other has found."""
        true, found = truth["boxes"], predicted["boxes"]
        hits, free = np.zeros(found.shape[:2], bool), true[..., 4] >= 0
        for rank in range(found.shape[1]):
            overlaps = iou(torch.tensor(found[:, rank, None, :4]), torch.from_numpy(true[..., :4]))[0].numpy()
            overlaps = overlaps * free * (true[..., 4] == found[:, rank, None, 4])
            hits[:, rank] = overlaps.max(1) >= 0.5
            free[hits[:, rank], overlaps.argmax(1)[hits[:, rank]]] = False
        return {"hits": hits, "classes": found[..., 4], "confidences": found[..., 5], "true": true[..., 4]}

    def map50(self, matches: Arrays) -> float:
        """The mean over the classes of the precision at 101 levels of recall, as COCO has it."""
        means = []
        for number in np.unique(matches["true"][matches["true"] >= 0]):
            own = matches["classes"] == number
            hits = matches["hits"][own][np.argsort(-matches["confidences"][own], kind="stable")].cumsum()
            precisions = np.maximum.accumulate(np.append(hits / np.arange(1, len(hits) + 1), 0)[::-1])[::-1]
            means.append(precisions[np.searchsorted(hits / (matches["true"] == number).sum(), np.linspace(0, 1, 101))])
        return float(np.mean(means)) if means else np.nan

    metrics = {"map50": dualtrain.Metric(map50, per_sample=matches, is_share=True)}


def area(low: Tensor, high: Tensor) -> Tensor:
    sides = (high - low).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def iou(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The intersection over the union, and the union."""
    shared = area(one[..., :2].maximum(other[..., :2]), one[..., 2:].minimum(other[..., 2:]))
    union = (area(*one.chunk(2, -1)) + area(*other.chunk(2, -1)) - shared).clamp(min=1e-6)
    return shared / union, union


def generalised_iou(one: Tensor, other: Tensor) -> Tensor:
    overlap, union = iou(one, other)
    hull = area(one[..., :2].minimum(other[..., :2]), one[..., 2:].maximum(other[..., 2:])).clamp(min=1e-6)
    return overlap - (hull - union) / hull
