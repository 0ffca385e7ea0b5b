"""`VectorLoss`: what the losses of classification and regression share, such as plugins and blank labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from dualtrain.arguments import args_of
from dualtrain.errors import UserError
from dualtrain.plugins import bound, check_plugin
from dualtrain.recipe.task import BUILT_IN_LOSSES
from dualtrain.tasks.base import LABEL, LossOptions, Targets
from dualtrain.tasks.vector import VectorTask


class VectorLoss(ABC):
    """A `Loss` that is put together from a loss for each output."""

    names: ClassVar[tuple[str, ...]] = ("auto",)
    """What `task.loss` may be, beside a plugin's name."""

    def __init__(self, task: VectorTask, options: LossOptions) -> None:
        self.task, self.options, self.name = task, options, options.settings.loss
        self.plugin: Callable[[Tensor, Tensor], Tensor] | None = None
        if self.name in BUILT_IN_LOSSES and self.name not in self.names:
            raise UserError(f"task.loss {self.name} does not suit {task.kind}: use {', '.join(self.names)}.")
        if self.name not in self.names:
            check_plugin("loss", self.name, self.names)
            self.plugin = bound("loss", self.name)
        elif args_of(self.name):
            raise UserError(f"task.loss {self.name} is built in, and takes no args. Focal's is task.focal_gamma.")

    @abstractmethod
    def for_each_output(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[N, outputs], or [N]. No label is blank."""

    def of_sample(self, losses: Tensor) -> Tensor:
        """[N], from the losses of a sample's outputs."""
        return losses.mean(1)

    def __call__(self, logits: Tensor, targets: Targets) -> Tensor:
        labels = targets[LABEL]
        known = labels == labels if self.options.has_blanks else None
        losses = self.for_each_output(logits, labels if known is None else torch.where(known, labels, 0))
        if losses.dim() == 2:
            return self.of_sample(losses if known is None else losses * known)
        if known is not None and self.task.independent_outputs and self.task.outputs > 1:
            raise UserError(
                f"task.loss {self.name} must return one loss for each output, [N, {self.task.outputs}], so that "
                "those of blank labels can be left out."
            )
        return losses if known is None else losses * known[:, 0]

    def by_plugin(self, logits: Tensor, labels: Tensor) -> Tensor:
        assert self.plugin is not None
        if self.options.settings.class_weights is not None:
            raise UserError("task.class_weights applies to the built-in losses only: weigh the classes in your own.")
        losses = self.plugin(logits, labels)
        if not isinstance(losses, Tensor) or losses.shape not in (logits.shape[:1], logits.shape):
            raise UserError(f"task.loss {self.name} must return one loss per sample, not their mean or sum.")
        if logits.requires_grad and not losses.requires_grad:
            raise UserError(f"task.loss {self.name} gives no gradient. Don't detach the logits, or take their argmax.")
        return losses
