"""From a batch of integer pixels to logits, and from logits to a loss."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dualtrain.backends.protocol import DTYPES, Backend
from dualtrain.data.batch import Batch
from dualtrain.data.resample import resample
from dualtrain.models.heads import task_head
from dualtrain.models.int8 import int8_activations


def memory_format(backend: Backend) -> torch.memory_format:
    return torch.channels_last if backend.traits.channels_last else torch.contiguous_format


def place_model(model: nn.Module, backend: Backend) -> nn.Module:
    if backend.traits.channels_last:
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model.to(backend.device)


class Network(nn.Module):
    """Wraps a model that is already on the device. It adds no state of its own."""

    def __init__(self, model: nn.Module, frame: tuple[int, int], backend: Backend, int8: bool = False) -> None:
        super().__init__()
        self.model, self._frame, self._backend, self._int8 = model, frame, backend, int8
        config = getattr(model, "pretrained_cfg", {})
        mean, std = config.get("mean", [0.5] * 3), config.get("std", [0.5] * 3)
        self._normalisation = backend.constant([*mean, *std])

    def forward(self, batch: Batch) -> Tensor:
        images = self.images(batch)
        with self._backend.autocast(), int8_activations() if self._int8 else nullcontext():
            return run_model(self.model, images, batch.sizes[..., 0] > 0).float()

    def images(self, batch: Batch) -> Tensor:
        """The model's input."""
        if batch.sizes.shape[1] > 1:
            batch = _first_view_for_missing(batch)
        mean, std = self._normalisation.view(2, -1, 1, 1)
        images = resample(batch, self._frame, self._backend.traits.resample_dtype)
        images = (images - mean).div_(std)  # Grey widens to three channels here.
        # Autocast would narrow them for the first layer anyway; doing it here frees the wide copy.
        return images.to(DTYPES[self._backend.traits.precision], memory_format=memory_format(self._backend), copy=True)


def run_model(model: nn.Module, images: Tensor, present: Tensor) -> Tensor:
    """`present` is bool [N, views]."""
    head = task_head(model)
    if head is None:
        return model(images)
    # An unreadable sample has no view. Its blank first one keeps the pooling finite.
    return head(model(images), present | (torch.arange(present.shape[1], device=present.device) == 0))


def _first_view_for_missing(batch: Batch) -> Batch:
    """Pooling leaves them out, but blank images would shift BatchNorm's statistics."""
    present = batch.sizes[..., :1] > 0
    sizes, windows = (torch.where(present, part, part[:, :1]) for part in (batch.sizes, batch.windows))
    pixels = torch.where(present[..., None, None], batch.pixels, batch.pixels[:, :1])
    return batch._replace(pixels=pixels, sizes=sizes, windows=windows)


def summed_loss(logits: Tensor, batch: Batch, label_smoothing: float) -> Tensor:
    """The sum over samples, so that the caller can divide by the global batch."""
    losses = F.cross_entropy(logits, batch.targets, reduction="none", label_smoothing=label_smoothing)
    return (losses * batch.weights).sum()
