"""Searching the gallery with plain operators, as the last layer of an exported model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dualtrain.models import heads
from dualtrain.tasks.base import Gallery
from dualtrain.tasks.retrieval.matching import NEW, NONE, TOP, unit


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


class Matcher(nn.Module):
    """As `match`, followed by `with_new`."""

    output_names = ("scores", "matches", "features")

    def __init__(self, galleries: Sequence[Gallery], threshold: float) -> None:
        super().__init__()
        identities, holders = np.unique(
            np.concatenate([np.unique(each.identities) for each in galleries]), return_counts=True
        )
        self.known = nn.ModuleList(_Known(each, identities) for each in galleries)
        self.holders = nn.Buffer(torch.from_numpy(holders).float())
        self.identities = nn.Buffer(torch.tensor([*identities.tolist(), NEW, *[NONE] * TOP]))
        self.others = nn.Buffer(torch.tensor([threshold, *[-2.0] * TOP]))

    def forward(self, features: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        nearest = (
            torch.stack([known(each) for known, each in zip(self.known, features, strict=True)]).sum(0) / self.holders
        )
        similarities, places = torch.cat([nearest, self.others.expand(nearest.shape[0], -1)], 1).topk(TOP)
        return similarities, self.identities[places], torch.cat(features, 1)
