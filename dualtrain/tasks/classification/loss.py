"""Cross-entropy and the focal loss, with label smoothing, class weights and ArcFace's margin."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dualtrain.recipe.schema import ArcFace
from dualtrain.tasks.base import LossOptions
from dualtrain.tasks.classification.base import Classification
from dualtrain.tasks.vector_loss import VectorLoss


class _CrossEntropy(VectorLoss):
    names = ("auto", "cross_entropy", "focal")

    def __init__(self, task: Classification, options: LossOptions) -> None:
        super().__init__(task, options)
        weights = task.class_weights(options.settings)
        self.weights = None if weights is None else options.constant(weights.tolist())

    def smoothed(self, labels: Tensor, classes: int) -> Tensor:
        smoothing = self.options.label_smoothing
        return labels * (1 - smoothing) + smoothing / classes if smoothing else labels

    def cross_entropy(self, log_probabilities: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        losses = -labels * log_probabilities
        if self.name == "focal":  # The floor keeps the gradient finite for a gamma below 1.
            misses = (1 - log_probabilities.exp()).clamp(min=1e-12)
            losses = losses * (misses.log() * self.options.settings.focal_gamma).exp()
        return losses if weights is None else losses * weights


class SoftmaxLoss(_CrossEntropy):
    """For classes that exclude each other. A label is a class's place, or a share for each class."""

    def __init__(self, task: Classification, options: LossOptions) -> None:
        super().__init__(task, options)
        if options.arcface is not None:
            self._margins = options.constant(class_margins(options.arcface, task.counts).tolist())

    def for_each_output(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.shape[1] == 1:
            labels = one_hot(labels, logits.shape[1])
        if (arcface := self.options.arcface) is not None:
            logits = with_margin(logits / arcface.scale, labels, self._margins) * arcface.scale
        labels = self.smoothed(labels, labels.shape[1])
        if self.plugin is not None:
            return self.by_plugin(logits, labels)
        return self.cross_entropy(logits.log_softmax(1), labels, self.weights)

    def of_sample(self, losses: Tensor) -> Tensor:
        return losses.sum(1)


class MultitargetLoss(_CrossEntropy):
    """The mean of each column's softmax loss."""

    def __init__(self, task: Classification, options: LossOptions) -> None:
        super().__init__(task, options)
        self._sizes = [len(each.names) for _, each in task.subtasks.values()]
        self._even = options.constant(task.even_chances.tolist())

    def for_each_output(self, logits: Tensor, labels: Tensor) -> Tensor:
        if smoothing := self.options.label_smoothing:
            labels = labels * (1 - smoothing) + smoothing * self._even
        columns = logits.split(self._sizes, 1)
        if self.plugin is None:
            return self.cross_entropy(torch.cat([each.log_softmax(1) for each in columns], 1), labels, self.weights)
        own = [
            self.by_plugin(*pair).view(len(labels), -1)
            for pair in zip(columns, labels.split(self._sizes, 1), strict=True)
        ]
        # A loss for each sample is shared among its column's outputs.
        shared = [each.expand(-1, size) / (size / each.shape[1]) for each, size in zip(own, self._sizes, strict=True)]
        return torch.cat(shared, 1)

    def of_sample(self, losses: Tensor) -> Tensor:
        return losses.sum(1) / len(self._sizes)


class SigmoidLoss(_CrossEntropy):
    """For outputs that each say yes or no."""

    def for_each_output(self, logits: Tensor, labels: Tensor) -> Tensor:
        labels = self.smoothed(labels, 2)
        if self.plugin is not None:
            return self.by_plugin(logits, labels)
        negative, positive = None, self.weights
        if self.weights is not None and not self.task.independent_outputs:  # A binary task weighs both its classes.
            negative, positive = self.weights.split(1)
        yes = self.cross_entropy(F.logsigmoid(logits), labels, positive)
        return yes + self.cross_entropy(F.logsigmoid(-logits), 1 - labels, negative)


def one_hot(places: Tensor, classes: int) -> Tensor:
    """From [N, 1] to [N, classes]."""
    return (places == torch.arange(classes, device=places.device).float()).float()


def with_margin(cosines: Tensor, truth: Tensor, margins: Tensor) -> Tensor:
    """The true class's angle grows by its margin. Past 180 degrees the cosine goes on falling, by a constant."""
    own, margin = (cosines * truth).sum(1, keepdim=True), (margins * truth).sum(1, keepdim=True)
    sine = (1 - own.square()).clamp(min=1e-7).sqrt()
    widened = own * margin.cos() - sine * margin.sin()
    widened = torch.where(own > -margin.cos(), widened, own - (math.pi - margin).sin() * margin)
    return cosines + truth * (widened - own)


def class_margins(arcface: ArcFace, counts: list[float]) -> np.ndarray:
    """The rarest class gets the largest margin."""
    low, high = arcface.margin
    rarity = np.maximum(1, counts) ** -0.25
    return low + (high - low) * ((rarity - rarity.min()) / np.ptp(rarity) if np.ptp(rarity) else np.zeros_like(rarity))
