"""All of `predict` after decoding, as one module of plain operators."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.data.inputs import FURTHEST_DEVIATIONS, Input
from dualtrain.evaluation.retrieval import NEW, NONE, TOP, Gallery, unit
from dualtrain.evaluation.scoring import to_scores
from dualtrain.inference.ensemble import Ensemble
from dualtrain.inference.exporting.framer import Framer
from dualtrain.inference.job import FLIPS
from dualtrain.loading.framing import Framing
from dualtrain.models import heads
from dualtrain.models.network import normalisation_of, run_model
from dualtrain.transforms.normalize import normalised, stretched


class Portable(nn.Module):
    """A run, or the mean of its folds."""

    def __init__(self, ensemble: Ensemble, bits: int) -> None:
        super().__init__()
        first, self._ensemble = ensemble.runs[0], ensemble
        self._framer = Framer(Framing.of(first.recipe), first.packing.size, bits)
        self.models = nn.ModuleList(run.model() for run in ensemble.runs)
        self.normalisation = nn.Buffer(torch.tensor(normalisation_of(self.models[0])))
        self.number_columns = [each.column for each in first.encoding.inputs if each.categories is None]
        self.category_columns: dict[str, list[str]] = {}
        for each in (each for run in ensemble.runs for each in run.encoding.inputs if each.categories is not None):
            known = self.category_columns.setdefault(each.column, [])
            known += [name for name in each.categories or () if name not in known]
        retrieves = ensemble.task.kind == "retrieval"
        self.matcher = _Matcher(ensemble.galleries(), ensemble.threshold(None)) if retrieves else None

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
        framed = self._framer(images.flatten(0, 1), sizes.flatten(0, 1).clamp(min=1).double())
        framed = normalised(stretched(framed, self.normalisation), self.normalisation)
        target, results = self._ensemble.target, []
        for run, model in zip(self._ensemble.runs, self.models, strict=True):
            columns = [self._encoded(each, numbers, categories) for each in run.encoding.inputs]
            inputs, retrieves = torch.cat(columns, 1) if columns else framed, self.matcher is not None
            flipped = [framed.flip(axes) if axes else framed for axes in FLIPS[self._ensemble.flips]]
            outputs = [run_model(model, each, sizes[..., 0] > 0, inputs, retrieves) for each in flipped]
            results.append(
                _mean([each if retrieves else to_scores(run.encoding.main, each, target) for each in outputs])
            )
        if self.matcher is not None:
            return *self.matcher(results), torch.cat(results, 1)
        scores = _mean(results)
        if target.kind != "regression":
            return scores
        if (np.abs(target.means) > 100 * np.array(target.spreads)).any():
            scores = scores.double()
        return scores * scores.new_tensor(target.spreads) + scores.new_tensor(target.means.tolist())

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


def _mean(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)


class _Known(nn.Module):
    def __init__(self, gallery: Gallery, identities: np.ndarray) -> None:
        super().__init__()
        self.features = nn.Buffer(torch.from_numpy(unit(gallery.features).T.copy()))
        self.places = nn.Buffer(torch.from_numpy(identities.searchsorted(gallery.identities)))
        self.holds = nn.Buffer(torch.from_numpy(np.isin(identities, gallery.identities)).float())

    def forward(self, queries: Tensor) -> Tensor:
        """Each identity is as near as its nearest image."""
        cosines = heads.unit(queries) @ self.features
        far = torch.full((queries.shape[0], len(self.holds)), -2.0)
        return far.scatter_reduce(1, self.places.expand_as(cosines), cosines, "amax") * self.holds


class _Matcher(nn.Module):
    """As `match`, followed by `with_new`."""

    def __init__(self, galleries: list[Gallery], threshold: float) -> None:
        super().__init__()
        identities, holders = np.unique(
            np.concatenate([np.unique(each.identities) for each in galleries]), return_counts=True
        )
        self.known = nn.ModuleList(_Known(each, identities) for each in galleries)
        self.holders = nn.Buffer(torch.from_numpy(holders).float())
        self.identities = nn.Buffer(torch.tensor([*identities.tolist(), NEW, *[NONE] * TOP]))
        self.others = nn.Buffer(torch.tensor([threshold, *[-2.0] * TOP]))

    def forward(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        nearest = (
            torch.stack([known(each) for known, each in zip(self.known, features, strict=True)]).sum(0) / self.holders
        )
        similarities, places = torch.cat([nearest, self.others.expand(nearest.shape[0], -1)], 1).topk(TOP)
        return similarities, self.identities[places]
