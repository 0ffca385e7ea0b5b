"""Cross-entropy and the Dice loss, for each sample. Padding and ignored pixels add to neither."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.errors import UserError
from dualtrain.tasks.base import LossOptions, Targets

_NAMES = ("auto", "cross_entropy", "dice")
"""`auto` is the sum of the other two."""


class MaskLoss:
    def __init__(self, overlapping: bool, scored: list[int], classes: int, options: LossOptions) -> None:
        self._overlapping, self._name = overlapping, options.settings.loss
        if self._name not in _NAMES:
            raise UserError(f"task.loss {self._name} does not suit segmentation: use {', '.join(_NAMES)}.")
        self._smoothing = options.settings.dice_smoothing
        self._class_shares = options.constant([(at in scored) / len(scored) for at in range(classes)])

    def __call__(self, logits: Tensor, targets: Targets) -> Tensor:
        shares = targets["mask"]
        if self._overlapping:
            truth, known = shares[:, :, 1], shares.sum(2)
            surprise = -(truth * F.logsigmoid(logits) + shares[:, :, 0] * F.logsigmoid(-logits))
            chances = logits.sigmoid()
        else:
            truth, known, logs = shares[:, 0], shares.sum(2), logits.log_softmax(1)
            surprise, chances = -truth * logs, logs.exp()
        losses = []
        if self._name != "dice":
            losses.append(surprise.sum((1, 2, 3)) / known.sum((1, 2, 3)).clamp(min=1))
        if self._name != "cross_entropy":
            right, total = (chances * truth).sum((2, 3)), (chances * known + truth).sum((2, 3))
            smoothing = (self._smoothing * known.sum((2, 3))).clamp(min=1)
            dice = (2 * right + smoothing) / (total + smoothing)
            losses.append(((1 - dice) * self._class_shares).sum(1))
        return torch.stack(losses).sum(0)
