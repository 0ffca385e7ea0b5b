"""From logits to a loss. Every loss is per sample and in fp32, so that no way of cutting the batch changes it."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.backends.protocol import Backend
from dualtrain.data.labels import Encoding
from dualtrain.data.targets import LabelSpace
from dualtrain.errors import UserError, suggest
from dualtrain.loading.augmenting import partner_shares, partners
from dualtrain.loading.batch import Batch
from dualtrain.plugins import require
from dualtrain.recipe.schema import ArcFace, Recipe
from dualtrain.recipe.task import Task

_FOR_CLASSES, _FOR_NUMBERS = ("auto", "cross_entropy", "focal"), ("auto", "mse", "l1", "huber")
BUILT_IN_LOSSES = _FOR_CLASSES + _FOR_NUMBERS


class Objective:
    def __init__(self, recipe: Recipe, encoding: Encoding, backend: Backend) -> None:
        self._task, self._targets, self._mixes = recipe.task, encoding.targets, recipe.augment.mixes
        self._smoothing, self._arcface = recipe.train.label_smoothing, recipe.model.arcface
        known = _FOR_NUMBERS if self._task.kind == "regression" else _FOR_CLASSES
        self._own = None
        if self._task.loss in BUILT_IN_LOSSES and self._task.loss not in known:
            raise UserError(f"task.loss {self._task.loss} does not suit {self._task.kind}: use {', '.join(known)}.")
        if self._task.loss not in known:
            self._own = require("loss", self._task.loss, "task.loss", known).function
        weights = class_weights(self._task, encoding.main)
        self._weights = None if weights is None else backend.constant(weights.tolist())
        if self._arcface is not None:
            self._margins = backend.constant(class_margins(self._arcface, encoding.main).tolist())

    def __call__(self, logits: Tensor, batch: Batch) -> Tensor:
        """The sum over samples, so that the caller can divide by the global batch."""
        losses = self._per_sample(logits, batch.targets)
        if self._mixes:
            share = partner_shares(batch)
            losses = losses * (1 - share) + self._per_sample(logits, partners(batch.targets)) * share
        return (losses * batch.weights).sum()

    def _per_sample(self, logits: Tensor, values: Tensor) -> Tensor:
        outputs = logits.split([target.outputs for target in self._targets], 1)
        truths = values.split([target.width for target in self._targets], 1)
        total = self._main(outputs[0], dense(self._targets[0], truths[0]))
        for each, target, output, truth in zip(
            self._task.auxiliary, self._targets[1:], outputs[1:], truths[1:], strict=True
        ):
            known = truth == truth
            losses = plain_losses(target.kind, output, dense(target, torch.where(known, truth, 0)))
            total = total + each.weight * _joined(target.kind, losses * known)
        return total

    def _main(self, logits: Tensor, truth: Tensor) -> Tensor:
        task = self._task
        if self._arcface is not None:
            logits = with_margin(logits / self._arcface.scale, truth, self._margins) * self._arcface.scale
        if task.kind == "regression" and self._own is None:
            distance = (logits - truth).abs()
            near = distance.clamp(max=1)
            by_name = {"l1": distance, "huber": near * (distance - near / 2)}
            return by_name.get(task.loss, (logits - truth).square()).mean(1)
        exclusive = task.kind in ("multiclass", "retrieval")
        if task.kind != "regression":
            truth = truth * (1 - self._smoothing) + self._smoothing / (truth.shape[1] if exclusive else 2)
        if self._own is not None:
            return self._by_plugin(logits, truth)
        if exclusive:
            return self._surprise(logits.log_softmax(1), truth, self._weights).sum(1)
        negative, positive = (None, self._weights)
        if self._weights is not None and task.kind == "binary":
            negative, positive = self._weights.split(1)
        yes, no = (
            self._surprise(F.logsigmoid(logits), truth, positive),
            self._surprise(F.logsigmoid(-logits), 1 - truth, negative),
        )
        return (yes + no).mean(1)

    def _surprise(self, log_chances: Tensor, truth: Tensor, weights: Tensor | None) -> Tensor:
        losses = -truth * log_chances
        if self._task.loss == "focal":  # The floor keeps the gradient finite for a gamma below 1.
            losses = losses * ((1 - log_chances.exp()).clamp(min=1e-12).log() * self._task.focal_gamma).exp()
        return losses if weights is None else losses * weights

    def _by_plugin(self, logits: Tensor, truth: Tensor) -> Tensor:
        assert self._own is not None
        if self._weights is not None:
            raise UserError("task.class_weights applies to the built-in losses only: weigh the classes in your own.")
        losses = self._own(logits, truth)
        if not isinstance(losses, Tensor) or losses.shape != logits.shape[:1]:
            raise UserError(f"task.loss {self._task.loss} must return one loss per sample, not their mean or sum.")
        if logits.requires_grad and not losses.requires_grad:
            raise UserError(
                f"task.loss {self._task.loss} gives no gradient. Don't detach the logits, or take their argmax."
            )
        return losses


def dense(target: LabelSpace, values: Tensor) -> Tensor:
    """One number for each output."""
    if not target.indexed:
        return values
    return (values == torch.arange(target.outputs, device=values.device).float()).float()


def plain_losses(kind: str, logits: Tensor, truth: Tensor) -> Tensor:
    """For each output."""
    if kind == "regression":
        return (logits - truth).square()
    if kind in ("multiclass", "retrieval"):
        return -truth * logits.log_softmax(1)
    return -truth * F.logsigmoid(logits) - (1 - truth) * F.logsigmoid(-logits)


def plain_loss(target: LabelSpace, logits: Tensor, values: Tensor) -> float:
    """The mean over samples, with no smoothing, weight or margin."""
    if target.indexed:  # Without a table of samples by classes.
        return F.cross_entropy(logits, values[:, 0].long()).item()
    return _joined(target.kind, plain_losses(target.kind, logits, values)).mean().item()


def _joined(kind: str, losses: Tensor) -> Tensor:
    return losses.sum(1) if kind in ("multiclass", "retrieval") else losses.mean(1)


def with_margin(cosines: Tensor, truth: Tensor, margins: Tensor) -> Tensor:
    """The true class's angle grows by its margin. Past 180 degrees the cosine goes on falling, by a constant."""
    own, margin = (cosines * truth).sum(1, keepdim=True), (margins * truth).sum(1, keepdim=True)
    sine = (1 - own.square()).clamp(min=1e-7).sqrt()
    widened = own * margin.cos() - sine * margin.sin()
    widened = torch.where(own > -margin.cos(), widened, own - (math.pi - margin).sin() * margin)
    return cosines + truth * (widened - own)


def class_margins(arcface: ArcFace, target: LabelSpace) -> np.ndarray:
    low, high = arcface.margin
    rarity = np.maximum(1, target.counts) ** -0.25
    return low + (high - low) * ((rarity - rarity.min()) / np.ptp(rarity) if np.ptp(rarity) else np.zeros_like(rarity))


def class_weights(task: Task, target: LabelSpace) -> np.ndarray | None:
    """For a multi-label task, those of each label's presence."""
    if task.class_weights is None:
        return None
    if task.class_weights == "balanced":
        counts = np.maximum(1, target.counts)
        if task.kind == "multilabel":
            return np.maximum(1, target.samples - counts) / counts
        return target.samples / (np.count_nonzero(target.counts) * counts)
    for name in task.class_weights.keys() - set(target.names):
        raise UserError(f"task.class_weights: there is no class {name}.{suggest(name, target.names)}")
    return np.array([task.class_weights.get(name, 1) for name in target.names])
