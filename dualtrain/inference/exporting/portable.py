"""All of `predict` after decoding, as one module of plain operators."""

from typing import Any

import torch
from torch import Tensor, nn

from dualtrain.data.inputs import FURTHEST_DEVIATIONS, Input
from dualtrain.inference.ensemble import Ensemble
from dualtrain.inference.exporting.resizing import Resizer
from dualtrain.inference.job import FLIPS
from dualtrain.models.network import run_model
from dualtrain.tasks.exporting import mean_of
from dualtrain.tasks.vector import vector_task
from dualtrain.transforms.preprocessor import Preprocessor, normalised, stretched


class Portable(nn.Module):
    """A run, or the mean of its folds."""

    def __init__(self, ensemble: Ensemble, bits: int) -> None:
        super().__init__()
        first, self._ensemble = ensemble.runs[0], ensemble
        self.models = nn.ModuleList(run.model() for run in ensemble.runs)
        preprocessor = Preprocessor.of(first.recipe, self.models[0])
        self._resizer = Resizer(preprocessor.cropping, first.packing.size, bits)
        self.scaling = nn.Buffer(torch.tensor(preprocessor.scaling))
        self.number_columns = [each.column for each in first.encoding.inputs if each.categories is None]
        self.category_columns: dict[str, list[str]] = {}
        for each in (each for run in ensemble.runs for each in run.encoding.inputs if each.categories is not None):
            known = self.category_columns.setdefault(each.column, [])
            known += [name for name in each.categories or () if name not in known]
        self.scores: Any = vector_task(ensemble.task, "export").exported(ensemble.galleries(), ensemble.threshold(None))

    def forward(
        self,
        images: Tensor,
        sizes: Tensor | None = None,
        numbers: Tensor | None = None,
        categories: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        if sizes is None:
            images = images[:, None]
            sizes = torch.stack(
                [torch.ones(images.shape[:2], dtype=torch.int64) * side for side in images.shape[2:4]], 2
            )
        resized = self._resizer(images.flatten(0, 1), sizes.flatten(0, 1).clamp(min=1).double())
        resized = normalised(stretched(resized, self.scaling), self.scaling)
        task, results = self._ensemble.task, []
        for run, model in zip(self._ensemble.runs, self.models, strict=True):
            columns = [self._encoded(each, numbers, categories) for each in run.encoding.inputs]
            inputs = torch.cat(columns, 1) if columns else resized
            flipped = [resized.flip(axes) if axes else resized for axes in FLIPS[self._ensemble.flips]]
            outputs = [run_model(model, each, sizes[..., 0] > 0, inputs, task.uses_gallery) for each in flipped]
            results.append(
                mean_of([each if task.uses_gallery else run.encoding.activate(each, task) for each in outputs])
            )
        return self.scores(results)

    def _encoded(self, column: Input, numbers: Any, categories: Any) -> Tensor:
        """As `Input.encode`."""
        if column.categories is not None:
            cells = categories[:, list(self.category_columns).index(column.column), None]
            return (
                cells == torch.tensor(list(map(self.category_columns[column.column].index, column.categories)))
            ).float()
        values = (numbers[:, self.number_columns.index(column.column)] - column.mean) / column.spread
        blank = values.isnan()
        return torch.stack(
            [torch.where(blank, 0, values.clamp(-FURTHEST_DEVIATIONS, FURTHEST_DEVIATIONS)), blank.float()], 1
        )
