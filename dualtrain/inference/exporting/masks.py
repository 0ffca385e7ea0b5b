"""All that `predict` does for a mask after decoding, as one module of plain operators."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dualtrain.inference.ensemble import Ensemble
from dualtrain.inference.exporting.resizing import Resizer
from dualtrain.inference.job import FLIPS
from dualtrain.models.network import run_backbone
from dualtrain.tasks.exporting import mean_of
from dualtrain.tasks.segmentation.task import Segmentation
from dualtrain.tasks.segmentation.windows import window_stride, window_weights
from dualtrain.transforms.preprocessor import Preprocessor, normalised, stretched
from dualtrain.transforms.resample import centred


class PortableMasks(nn.Module):
    """From images [N, H, W, C] of any size to each class's probability, [N, H, W, classes]."""

    def __init__(self, ensemble: Ensemble, bits: int) -> None:
        super().__init__()
        assert isinstance(ensemble.task, Segmentation)
        self._task, self._flips, self._bits, runs = ensemble.task, FLIPS[ensemble.flips], bits, ensemble.runs
        self.models = nn.ModuleList(run.model() for run in runs)
        preprocessors = [Preprocessor.of(run.recipe, model) for run, model in zip(runs, self.models, strict=True)]
        self._cropping = preprocessors[0].cropping
        self._resizer = Resizer(
            self._cropping, runs[0].packing.size, bits, tuple(each.cropping for each in preprocessors)
        )
        self.scalings = nn.Buffer(torch.tensor([each.scaling for each in preprocessors]))
        self.weights = nn.Buffer(window_weights(self._cropping.size))
        self.numbers, self.category_columns = dict[str, Any](), dict[str, list[str]]()
        self.scores = SimpleNamespace(output_names=["scores"])

    def forward(self, images: Tensor) -> Tensor:
        return (self._by_windows if self._cropping.fit == "tile" else self._whole)(images).permute(0, 2, 3, 1)

    def _probabilities(self, images: Tensor) -> Tensor:
        outputs = []
        for model, scaling in zip(self.models, self.scalings.unbind(), strict=True):
            inputs = normalised(stretched(images, scaling), scaling)
            for axes in self._flips:
                output = self._task.probabilities(run_backbone(model, inputs.flip(axes) if axes else inputs))
                outputs.append(output.flip(axes) if axes else output)
        return mean_of(outputs)

    def _whole(self, images: Tensor) -> Tensor:
        sizes = torch.stack([torch.ones(images.shape[0], dtype=torch.int64) * side for side in images.shape[1:3]], 1)
        output = self._probabilities(self._resizer(images, sizes.double()))
        window = centred(sizes[:1].float(), self._cropping.size, self._cropping.fit)[0]
        for axis in (1, 0):
            side = self._cropping.size[axis]
            places = (torch.arange(images.shape[1 + axis]) + 0.5 - window[axis]) / window[axis + 2] * side - 0.5
            output = (1 - (places.clamp(0, side - 1)[:, None] - torch.arange(side)).abs()).relu() @ output.transpose(
                2, 3
            )
        return output

    def _by_windows(self, images: Tensor) -> Tensor:
        """All windows pass through the model as one batch."""
        (count, height, width, channels), (down, across) = images.shape, self._cropping.size
        pixels = F.pad(images.permute(0, 3, 1, 2).float() / (2**self._bits - 1), (0, across, 0, down))
        rows, columns = _window_pixels(height, down), _window_pixels(width, across)
        windows = pixels.index_select(2, rows.flatten()).index_select(3, columns.flatten())
        windows = windows.view(count, channels, -1, down, columns.shape[0], across).permute(0, 2, 4, 1, 3, 5)
        output = self._probabilities(windows.reshape(-1, channels, down, across)) * self.weights
        output = torch.cat([output, self.weights.expand(output.shape[0], 1, -1, -1)], 1)
        output = output.view(count, -1, columns.shape[0], output.shape[1], down, across).permute(0, 3, 1, 4, 2, 5)
        sums = output.flatten(4).flatten(2, 3)
        for side, places in ((width, columns), (height, rows)):
            sums = (torch.arange(side)[:, None] == places.flatten()).float() @ sums.transpose(2, 3)
        return sums[:, :-1] / sums[:, -1:]


def _window_pixels(side: Any, window: int) -> Tensor:
    """[windows, window]: as `window_starts`, for a side whose length is not known yet."""
    last = (torch.ones((), dtype=torch.int64) * side - window).clamp(min=0)
    count: Any = ((last + window_stride(window) - 1) // window_stride(window) + 1).item()
    torch._check(count >= 1)
    return torch.minimum(torch.arange(count) * window_stride(window), last)[:, None] + torch.arange(window)
