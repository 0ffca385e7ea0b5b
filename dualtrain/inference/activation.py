"""Where a trained run looks: its classifier, applied to each position of its last feature map."""

import hashlib
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.targets import cpu_traits
from dualtrain.errors import UserError
from dualtrain.images.codecs import pack_pixels
from dualtrain.inference.region_masks import segmented_region
from dualtrain.inference.trained import TrainedRun
from dualtrain.models.heads import needs_task_head
from dualtrain.packing.regions.maps import Region, bounds
from dualtrain.reporting.heat import laid_over
from dualtrain.system.addresses import absolute
from dualtrain.tasks.vector import vector_task

_MAP_SIDE = 256
_SHARE_OF_PEAK = 0.5


class ActivationMaps:
    """Finds a region of interest in a run's class activation map, or in the mask that it predicts.

    It runs on the CPU in fp32, so that a region does not depend on the machine's accelerator.
    """

    def __init__(self, address: str, sha256: str | None) -> None:
        """`sha256` is that of the weights which the run must hold, if they are known."""
        self.address = absolute(address)
        try:
            self._run = run = TrainedRun(address)
        except UserError as error:
            raise UserError(f"--roi-run, which finds the regions: {error}") from None
        self.sha256 = hashlib.sha256(run.weights_file.read_bytes()).hexdigest()
        if sha256 not in (None, self.sha256):
            raise UserError(f"{address} is not the run that chose the training regions. Name that with --roi-run.")
        if run.packing.roi is not None or run.recipe.data.views is not None:
            raise UserError(f"--roi-run {address} was trained on regions or views. Use a run on whole images.")
        if needs_task_head(run.recipe.model, run.encoding, 1):
            raise UserError(f"--roi-run {address} has GeM, an embedding, ArcFace or extra inputs. Use a plain head.")
        self._backend = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)
        self._network = run.network(self._backend)
        try:
            self(0, np.zeros((8, 8), np.uint8))
        except (RuntimeError, AttributeError, TypeError, ValueError) as error:
            raise UserError(
                f"--roi-run: {run.recipe.model.name} has no activation map ({error}). Use a convolutional model."
            ) from None

    def __call__(self, index: int, pixels: np.ndarray) -> Region | None:
        if self._run.recipe.task.has_masks:
            return segmented_region(self._run, self._network, self._backend, pixels)
        batch = self._network.preprocessor.batch_of(pack_pixels(pixels, self._run.packing), self._backend.staging)
        with torch.no_grad():
            logits = self._local_logits(self._network.images(batch))
        # Evidence for any class over the others, beyond what the image shows everywhere. No label enters.
        task = vector_task(self._run.encoding.main, "--roi-run")
        logits = task.contrast(logits[..., : task.outputs])
        saliency = (logits - logits.flatten(0, 1).median(0).values).amax(2).clamp(min=0).numpy()
        window = batch.windows[0, 0].numpy() / np.tile(batch.sizes[0, 0].numpy(), 2)
        interest = laid_over(saliency, window, (_MAP_SIDE, _MAP_SIDE))
        if not interest.max() > 0:
            return None
        shapes, _ = ndimage.label(interest >= _SHARE_OF_PEAK * interest.max())
        return Region(bounds(shapes == shapes.flat[interest.argmax()], pixels.shape), interest)

    def _local_logits(self, images: Tensor) -> Tensor:
        """[rows, columns, classes]. Each position goes through the head as an image of its own."""
        model: Any = self._network.model
        features = model.forward_features(images)[0]
        if features.dim() == 2:  # Tokens, after a class token or several.
            prefix = getattr(model, "num_prefix_tokens", 0)
            grid, cells = model.patch_embed.grid_size, features[prefix:, None].expand(-1, prefix + 1, -1)
        elif getattr(model, "output_fmt", "NCHW") == "NHWC":
            grid, cells = features.shape[:2], features.flatten(0, 1)[:, None, None]
        else:
            grid, cells = features.shape[1:], features.flatten(1).T[:, :, None, None]
        return model.forward_head(cells).view(*grid, -1)
