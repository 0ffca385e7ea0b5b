"""All of `predict` after decoding, as one module of plain operators."""

from typing import Any

import torch
from torch import Tensor, nn

from dualtrain.data.inputs import FURTHEST_DEVIATIONS, Input
from dualtrain.inference.ensemble import Ensemble
from dualtrain.inference.exporting.blending import BlendedScores
from dualtrain.inference.exporting.resizing import Resizer
from dualtrain.inference.job import FLIPS
from dualtrain.loading.cropping import Cropping
from dualtrain.models.network import run_model
from dualtrain.tasks.exporting import mean_of
from dualtrain.tasks.vector import vector_task
from dualtrain.transforms.preprocessor import Preprocessor, normalised, stretched


class Portable(nn.Module):
    """A run, the mean of several runs or folds, or a saved blend."""

    def __init__(self, ensemble: Ensemble, bits: int) -> None:
        super().__init__()
        self._ensemble, runs, saved = ensemble, ensemble.runs, ensemble.saved
        self.models = nn.ModuleList(run.model() for run in runs)
        preprocessors = [Preprocessor.of(run.recipe, model) for run, model in zip(runs, self.models, strict=True)]
        self._resizers = []
        for run, preprocessor in zip(runs, preprocessors, strict=True):
            alike = tuple(Cropping.of(other.recipe) for other in runs if other.packing == run.packing)
            self._resizers.append(Resizer(preprocessor.cropping, run.packing.size, bits, alike))
        self.scalings = nn.Buffer(torch.tensor([each.scaling for each in preprocessors]))
        self.numbers = {each.column: each for run in runs for each in run.encoding.inputs if each.categories is None}
        self.category_columns: dict[str, list[str]] = {}
        for each in (each for run in ensemble.runs for each in run.encoding.inputs if each.categories is not None):
            known = self.category_columns.setdefault(each.column, [])
            known += [name for name in each.categories or () if name not in known]
        self.blend = BlendedScores(saved.blend) if saved else None
        self.scores: Any = vector_task(ensemble.task, "export").exported(
            ensemble.galleries(), ensemble.threshold(None), saved.blend.temperature if saved else 1
        )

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
        task, teams, results, made = self._ensemble.task, self._ensemble.teams, [], list[Tensor]()
        for place, (run, model) in enumerate(zip(self._ensemble.runs, self.models, strict=True)):
            if (first := self._resizers.index(self._resizers[place])) < place:  # As folds do, it shares their work.
                made.append(made[first])
            else:
                made.append(self._resizers[place](images.flatten(0, 1), sizes.flatten(0, 1).clamp(min=1).double()))
            resized = normalised(stretched(made[place], self.scalings[place]), self.scalings[place])
            columns = [self._encoded(each, numbers, categories) for each in run.encoding.inputs]
            inputs = torch.cat(columns, 1) if columns else resized
            flipped = [resized.flip(axes) if axes else resized for axes in FLIPS[self._ensemble.flips]]
            outputs = [run_model(model, each, sizes[..., 0] > 0, inputs, task.uses_gallery) for each in flipped]
            results.append(
                mean_of([each if task.uses_gallery else run.encoding.activate(each, task) for each in outputs])
            )
        if self.blend is not None:
            by_run = [
                [each for each, own in zip(results, teams, strict=True) if own == team] for team in sorted({*teams})
            ]
            results = [self.blend(list(map(mean_of, by_run)))]
        return self.scores(results)

    def _encoded(self, column: Input, numbers: Any, categories: Any) -> Tensor:
        """As `Input.encode`."""
        if column.categories is not None:
            cells = categories[:, list(self.category_columns).index(column.column), None]
            return (
                cells == torch.tensor(list(map(self.category_columns[column.column].index, column.categories)))
            ).float()
        values = (numbers[:, list(self.numbers).index(column.column)] - column.mean) / column.spread
        blank = values.isnan()
        return torch.stack(
            [torch.where(blank, 0, values.clamp(-FURTHEST_DEVIATIONS, FURTHEST_DEVIATIONS)), blank.float()], 1
        )
