"""From logits to a loss. Every loss is per sample and in fp32, so that no way of cutting the batch changes it."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.arguments import args_of
from dualtrain.backends.protocol import Backend
from dualtrain.data.labels import Encoding
from dualtrain.data.targets import LabelSpace
from dualtrain.errors import UserError, suggest
from dualtrain.loading.batch import Batch
from dualtrain.plugins import bound, check_plugin
from dualtrain.recipe.schema import ArcFace, Recipe
from dualtrain.recipe.task import Task
from dualtrain.transforms.augment import partner_shares, partners

_FOR_CLASSES, _FOR_NUMBERS = ("auto", "cross_entropy", "focal"), ("auto", "mse", "l1", "huber")
BUILT_IN_LOSSES = _FOR_CLASSES + _FOR_NUMBERS
_EXCLUSIVE = ("multiclass", "retrieval", "multitarget")


class Objective:
    def __init__(self, recipe: Recipe, encoding: Encoding, backend: Backend) -> None:
        self._task, self._targets, self._mixes = recipe.task, encoding.targets, recipe.augment.mixes
        self._smoothing, self._arcface = recipe.train.label_smoothing, recipe.model.arcface
        known = _FOR_NUMBERS if self._task.kind == "regression" else _FOR_CLASSES
        self._own = None
        if self._task.loss in BUILT_IN_LOSSES and self._task.loss not in known:
            raise UserError(f"task.loss {self._task.loss} does not suit {self._task.kind}: use {', '.join(known)}.")
        if self._task.loss not in known:
            check_plugin("loss", self._task.loss, known)
            self._own = bound("loss", self._task.loss)
        elif args_of(self._task.loss):
            raise UserError(f"task.loss {self._task.loss} is built in, and takes no args. Focal's is task.focal_gamma.")
        self._masks, self._weighted = recipe.data.masks_labels, encoding.weighted
        if self._task.kind == "multitarget":
            self._even = backend.constant(encoding.main.even_chances.tolist())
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
        truths = values.split([target.width for target in self._targets] + [1] * self._weighted, 1)
        total = self._main(outputs[0], truths[0])
        for each, target, output, truth in zip(
            self._task.auxiliary, self._targets[1:], outputs[1:], truths[1:], strict=False
        ):
            total = total + each.weight * _known_losses(target, output, truth)
        return total * truths[-1][:, 0] if self._weighted else total

    def _main(self, logits: Tensor, values: Tensor) -> Tensor:
        target, known = self._targets[0], values == values if self._masks else None
        losses = self._for_each_output(
            logits, dense(target, values if known is None else torch.where(known, values, 0))
        )
        if losses.dim() == 2:
            return _joined(target, losses if known is None else losses * known)
        if known is not None and target.kind in ("multilabel", "regression") and target.outputs > 1:
            raise UserError(
                f"task.loss {self._task.loss} must return one loss for each output, [N, {target.outputs}], so that "
                "those of blank labels can be left out."
            )
        return losses if known is None else losses * known[:, 0]

    def _for_each_output(self, logits: Tensor, truth: Tensor) -> Tensor:
        """A plugin may give one for each sample instead."""
        task, target = self._task, self._targets[0]
        if self._arcface is not None:
            logits = with_margin(logits / self._arcface.scale, truth, self._margins) * self._arcface.scale
        if task.kind == "regression" and self._own is None:
            distance = (logits - truth).abs()
            near = distance.clamp(max=1)
            by_name = {"l1": distance, "huber": near * (distance - near / 2)}
            return by_name.get(task.loss, (logits - truth).square())
        if task.kind == "multitarget":
            truth = truth * (1 - self._smoothing) + self._smoothing * self._even
        elif task.kind != "regression":
            truth = truth * (1 - self._smoothing) + self._smoothing / (truth.shape[1] if task.kind in _EXCLUSIVE else 2)
        if self._own is not None and task.kind == "multitarget":
            own = [self._by_plugin(logits[:, at], truth[:, at]).view(len(truth), -1) for at, _ in target.parts]
            shared = [
                each.expand(-1, size) / (size / each.shape[1]) for each, size in zip(own, target.sizes, strict=True)
            ]
            return torch.cat(shared, 1)
        if self._own is not None:
            return self._by_plugin(logits, truth)
        if task.kind in _EXCLUSIVE:
            return self._surprise(log_chances(target, logits), truth, self._weights)
        negative, positive = (None, self._weights)
        if self._weights is not None and task.kind == "binary":
            negative, positive = self._weights.split(1)
        yes, no = (
            self._surprise(F.logsigmoid(logits), truth, positive),
            self._surprise(F.logsigmoid(-logits), 1 - truth, negative),
        )
        return yes + no

    def _surprise(self, logs: Tensor, truth: Tensor, weights: Tensor | None) -> Tensor:
        losses = -truth * logs
        if self._task.loss == "focal":  # The floor keeps the gradient finite for a gamma below 1.
            losses = losses * ((1 - logs.exp()).clamp(min=1e-12).log() * self._task.focal_gamma).exp()
        return losses if weights is None else losses * weights

    def _by_plugin(self, logits: Tensor, truth: Tensor) -> Tensor:
        assert self._own is not None
        if self._weights is not None:
            raise UserError("task.class_weights applies to the built-in losses only: weigh the classes in your own.")
        losses = self._own(logits, truth)
        if not isinstance(losses, Tensor) or losses.shape not in (logits.shape[:1], logits.shape):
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


def log_chances(target: LabelSpace, logits: Tensor) -> Tensor:
    """The log-probabilities of classes that exclude each other, within each target."""
    if target.kind != "multitarget":
        return logits.log_softmax(1)
    return torch.cat([each.log_softmax(1) for each in logits.split(target.sizes, 1)], 1)


def _known_losses(target: LabelSpace, logits: Tensor, values: Tensor) -> Tensor:
    """For each sample, with no smoothing, weight or margin. A blank label adds nothing."""
    known = values == values
    truth = dense(target, torch.where(known, values, 0))
    if target.kind == "regression":
        losses = (logits - truth).square()
    elif target.kind in _EXCLUSIVE:
        losses = -truth * log_chances(target, logits)
    else:
        losses = -truth * F.logsigmoid(logits) - (1 - truth) * F.logsigmoid(-logits)
    return _joined(target, losses * known)


def plain_loss(target: LabelSpace, logits: Tensor, values: Tensor) -> float:
    """The mean of those, over the samples that have a label."""
    if target.indexed:  # Without a table of samples by classes.
        return F.cross_entropy(logits, values[:, 0].nan_to_num(-1).long(), ignore_index=-1).item()
    return _known_losses(target, logits, values)[~values.isnan().all(1)].mean().item()


def _joined(target: LabelSpace, losses: Tensor) -> Tensor:
    if target.kind == "multitarget":
        return losses.sum(1) / len(target.sizes)
    return losses.sum(1) if target.kind in _EXCLUSIVE else losses.mean(1)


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
    """Each class's weight in the loss. For a multi-label task, that of each label's presence."""
    if task.class_weights is None:
        return None
    if task.class_weights == "balanced":
        counts = np.maximum(1, target.counts)
        if task.kind == "multilabel":
            return np.maximum(1, target.samples - counts) / counts
        if task.kind == "multitarget":
            return target.samples * target.even_chances / counts
        return target.samples / (np.count_nonzero(target.counts) * counts)
    for name in task.class_weights.keys() - set(target.names):
        raise UserError(f"task.class_weights: there is no class {name}.{suggest(name, target.names)}")
    return np.array([task.class_weights.get(name, 1) for name in target.names])
